"""The end of a packed model: hooks by which it computes and returns only what is read, as [positions, 1, width].

Its own pooler and head then work unchanged.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from engine.packing.attention import Layout

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class ReadPositions:
    """For a model whose last layer can skip the positions that nobody reads."""

    layout: Layout  # in which only the wanted places ask
    wanted: Tensor  # the places in the row that are read, each once
    read: Tensor  # the same, in the order and as often as the sequences read them
    tokens: int  # in the row


@dataclass(frozen=True)
class MeanOfEach:
    """For a model that reads the mean of each sequence."""

    owners: Tensor  # for each place in the row, the number of its sequence
    sequences: int


# The `tail` argument of the call that this thread is in. The last layer gets it, and the parts of that layer don't.
_reading: ContextVar[ReadPositions] = ContextVar("reading")
_pooling: ContextVar[MeanOfEach] = ContextVar("pooling")


def skip_unread(last_layer: nn.Module, per_token: tuple[str, ...]) -> list[RemovableHandle]:
    """Hook a model whose calls pass `tail=ReadPositions(…)`. `per_token` names the parts that may skip."""
    modules = [last_layer.get_submodule(name) for name in per_token]
    hooks = [last_layer.register_forward_pre_hook(_begin_reading, with_kwargs=True)]
    for module in modules:
        hooks.append(module.register_forward_pre_hook(_narrow))
        hooks.append(module.register_forward_hook(_widen))
    hooks.append(last_layer.register_forward_hook(_select_read))
    return hooks


def pool_means(last_layer: nn.Module, final_norm: nn.Module) -> list[RemovableHandle]:
    """Hook a model whose calls pass `tail=MeanOfEach(…)`."""
    return [
        last_layer.register_forward_pre_hook(_begin_pooling, with_kwargs=True),
        final_norm.register_forward_hook(_means),
    ]


def _begin_reading(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    # This runs again when a checkpointed layer is recomputed, and finds the same arguments then.
    _reading.set(kwargs["tail"])
    return args, kwargs | {"layout": kwargs["tail"].layout}


def _narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(states.index_select(1, _reading.get().wanted) for states in args)


def _widen(_: nn.Module, args: tuple, states: Tensor) -> Tensor:
    tail = _reading.get()
    return states.new_zeros(1, tail.tokens, states.shape[-1]).index_copy_(1, tail.wanted, states)


def _select_read(_: nn.Module, args: tuple, hidden: Tensor) -> Tensor:
    return hidden.squeeze(0).index_select(0, _reading.get().read)[:, None]


def _begin_pooling(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    _pooling.set(kwargs["tail"])


def _means(_: nn.Module, args: tuple, hidden: Tensor) -> Tensor:
    tail = _pooling.get()
    belongs = nn.functional.one_hot(tail.owners, tail.sequences).T.float()
    means = belongs @ hidden[0].float() / belongs.sum(1, keepdim=True)
    return means.to(hidden.dtype)[:, None]
