"""What `engine.zero` had."""

from engine.released.zero_optimizer import KINDS, optimizer_shards
from engine.released.zero_weights import fetch_by_layer

__all__ = ["KINDS", "fetch_by_layer", "optimizer_shards"]
