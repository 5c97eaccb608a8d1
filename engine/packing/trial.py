"""The start-up check: a model's packed call against its ordinary one, forward and backward, before DeepSpeed has it.

One layer of each kind runs alone. Rounding then has no depth to grow in, rows can be longer than the attention's
window, and a token that is wrongly seen or missed shows as a gradient where there should be none.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from engine import zero
from engine.batches.prediction import keeping_modes

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

# Of the norm, over all tokens. Several times what rounding does to one layer of a real model.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.06}
_TOKEN_TOLERANCE = 0.6  # of one token's gradient, which is off by 1 if only one side sees the token


class Result(NamedTuple):
    """What a call gave."""

    states: Tensor  # [positions that are read, width]
    gradient: Tensor  # [tokens, width], of the layer's input


def longest_row(config: PreTrainedConfig) -> int:
    """Tokens: well past the attention's window, if the model has one that a sequence can outgrow."""
    window = getattr(config, "sliding_window", None) or 0
    length = window + window // 4 + 12
    return length if length < getattr(config, "max_position_embeddings", 0) else 12


def layers_to_try(config: PreTrainedConfig, layers: Sequence[nn.Module]) -> list[nn.Module]:
    """The first layer of each kind of attention, and the last layer."""
    kinds = list(getattr(config, "layer_types", None) or [None])[: len(layers)]
    return [layers[at] for at in sorted({*map(kinds.index, kinds), len(layers) - 1})]


def _has_dropout(model: nn.Module) -> bool:
    rates = (value for part in model.modules() for name, value in vars(part).items() if name == "p" or "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


@contextmanager
def _skipped(layer: nn.Module) -> Iterator[None]:
    own_forward = vars(layer).get("forward")
    layer.forward = lambda hidden, *_, **__: hidden
    try:
        yield
    finally:
        del layer.forward
        if own_forward:
            layer.forward = own_forward


@contextmanager
def alone(layer: nn.Module, layers: Sequence[nn.Module], backbone: nn.Module, model: nn.Module) -> Iterator[None]:
    """Collective. Within the block the other layers do nothing, no dropout is drawn, and what runs is gathered."""
    others = [other for other in layers if other is not layer]
    idle = {id(parameter) for other in others for parameter in other.parameters()}
    with ExitStack() as undo, keeping_modes(model), torch.enable_grad():
        model.train(not _has_dropout(model))  # where it can be, the graph that is checked is the one that trains
        for other in others:
            undo.enter_context(_skipped(other))
        undo.enter_context(zero.whole(p for p in backbone.parameters() if id(p) not in idle))
        yield


@contextmanager
def input_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Gives the hidden states that `layer` gets within the block, as leaves of the graph."""
    leaves: list[Tensor] = []

    def make_leaf(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        leaves.append(args[0].detach().clone().requires_grad_())
        return leaves[-1], *args[1:]

    with layer.register_forward_pre_hook(make_leaf):
        yield leaves


def backward(states: Tensor, leaf: Tensor) -> Result:
    """Back-propagate a fixed random direction."""
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states)
    (gradient,) = torch.autograd.grad(states, leaf, direction)
    return Result(states.detach().float(), gradient.float())


def cause(error: Exception) -> str:
    """An error in one line."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def disagreement(model: PreTrainedModel, found: Result, expected: Result) -> str | None:
    """How two results differ by more than rounding; None if they don't."""
    # 8-bit layers round their inputs too, in a way that depends on the whole batch.
    rounds_like = torch.bfloat16 if getattr(model, "is_loaded_in_8bit", False) else model.dtype
    for name, ours, theirs in zip(("output", "gradient"), found, expected, strict=True):
        if ours.shape != theirs.shape:
            return f"its {name} has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}"
        error = float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))
        if not error <= _TOLERANCE.get(rounds_like, _TOLERANCE[torch.float32]):
            return f"its {name} is off by {error:.1%}"
    sizes = torch.maximum(found.gradient.norm(dim=1), expected.gradient.norm(dim=1))
    floor = sizes[sizes > 0].median() / 100  # far smaller gradients are lost to rounding
    if ((found.gradient - expected.gradient).norm(dim=1) > _TOKEN_TOLERANCE * sizes.clamp(min=floor)).any():
        return "its attention sees other tokens"
    return None
