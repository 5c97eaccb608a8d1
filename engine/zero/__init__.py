"""The only code that touches DeepSpeed's private attributes."""

from engine.zero.optimizer import KINDS, adopt, counters, optimizer_shards, outcome, publish_masters, set_counters
from engine.zero.weights import (
    Shard,
    fetch_by_layer,
    gather_without_copies,
    shape,
    skip_compiled_ops,
    weight_shards,
    whole,
)

__all__ = [
    "KINDS",
    "Shard",
    "adopt",
    "counters",
    "fetch_by_layer",
    "gather_without_copies",
    "optimizer_shards",
    "outcome",
    "publish_masters",
    "set_counters",
    "shape",
    "skip_compiled_ops",
    "weight_shards",
    "whole",
]
