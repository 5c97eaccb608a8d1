"""Fetching and loading models, adapters, what trains, and tokenising."""

from engine.models.loading import Inference, load, partitioned, pretrained, seeded
from engine.models.parts import active, base, heads, last_layer, towers
from engine.models.prepare import ready
from engine.models.quantize import is_quantized
from engine.models.saved import SavedModel, open_checkpoint
from engine.models.source import Source, fetch

__all__ = [
    "Inference",
    "SavedModel",
    "Source",
    "active",
    "base",
    "fetch",
    "heads",
    "is_quantized",
    "last_layer",
    "load",
    "open_checkpoint",
    "partitioned",
    "pretrained",
    "ready",
    "seeded",
    "towers",
]
