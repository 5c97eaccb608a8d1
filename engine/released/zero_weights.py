"""What `engine.zero.weights` had."""

from engine.zero.weights import fetch_as_one

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

__all__ = ["fetch_by_layer"]


def fetch_by_layer(module: nn.Module) -> None:
    """Have ZeRO-3 fetch each layer in one collective."""
    is_fused = isinstance(module, BaseTunerLayer) and hasattr(module, "fused")
    if is_fused or isinstance(module, GradientCheckpointingLayer):
        fetch_as_one(module)
    else:
        for child in module.children():
            fetch_by_layer(child)
