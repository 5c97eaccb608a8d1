"""Whole tensors out of a sharded model, and back. It works on any DeepSpeed engine, with nothing else of ours."""

from engine.state.adapter import adapter_parameters, gather_adapter, gather_trained, model_shards, shipped_model
from engine.state.copies import Snapshot, snapshot
from engine.state.shards import buckets, check_fit, gather, scatter

__all__ = [
    "Snapshot",
    "adapter_parameters",
    "buckets",
    "check_fit",
    "gather",
    "gather_adapter",
    "gather_trained",
    "model_shards",
    "scatter",
    "shipped_model",
    "snapshot",
]
