"""Any layer's hidden states, sequence by sequence, for a loss of one's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.packing.transfer import to_device

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def layer_states(engine: nn.Module, layer: int = -1) -> Iterator[list[Tensor]]:
    """Gives a list, to which each call within the block adds that layer's output for each of its sequences.

    They are [tokens, width] each, in the call's order, whether its rows are packed or padded. A loss may use them at
    any ZeRO stage.
    """
    model = next(module for module in engine.modules() if isinstance(module, PreTrainedModel)).base_model
    text = model.get_decoder() if hasattr(model.config, "vision_config") else model
    layers = [module for module in text.modules() if isinstance(module, GradientCheckpointingLayer)]
    states: list[Tensor] = []
    inputs: dict[str, Any] = {}

    def note_inputs(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        inputs.clear()
        inputs.update(kwargs)

    def split(_: nn.Module, args: tuple, output: Tensor | tuple[Tensor, ...]) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        if "layout" in inputs:
            indices = to_device([span.key_index for span in inputs["layout"].sequences], hidden.device)
            states.extend(hidden[0].index_select(0, index) for index in indices)
        elif inputs.get("attention_mask") is not None:
            states.extend(row[mask.bool()] for row, mask in zip(hidden, inputs["attention_mask"], strict=True))
        else:
            states.extend(hidden)

    # This hook comes after ZeRO-3's own, so the gradient of what it keeps goes through that, and is reduced.
    with model.register_forward_pre_hook(note_inputs, with_kwargs=True), layers[layer].register_forward_hook(split):
        yield states
