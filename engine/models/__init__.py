"""Fetching and loading models, adapters, what trains, and tokenising."""

from engine.models.loading import load, partitioned, pretrained, seeded
from engine.models.parts import active, base, heads, last_layer, towers
from engine.models.prepare import ready
from engine.models.quantize import is_quantized
from engine.models.source import Source, fetch

__all__ = [
    "Source",
    "active",
    "base",
    "fetch",
    "heads",
    "is_quantized",
    "last_layer",
    "load",
    "partitioned",
    "pretrained",
    "ready",
    "seeded",
    "towers",
]
