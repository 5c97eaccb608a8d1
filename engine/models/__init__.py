"""Fetching and loading models, adapters, what trains, and tokenising."""

from engine.models.loading import Source, active, base, fetch, heads, last_layer, load, partitioned, ready, replaced

__all__ = ["Source", "active", "base", "fetch", "heads", "last_layer", "load", "partitioned", "ready", "replaced"]
