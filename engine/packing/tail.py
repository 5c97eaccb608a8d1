"""The end of a packed model, which returns only what is read, as [positions, 1, width].

Its own pooler and head then work unchanged. All that a call needs is in its `tail` argument.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.packing.attention import Layout
from engine.packing.blocks import Span

import numpy as np
from torch import Tensor, nn
from transformers.utils import ModelOutput


@dataclass(frozen=True)
class ReadPositions:
    """For a model whose last layer can skip the positions that nobody reads."""

    row: Layout
    is_wanted: np.ndarray  # for each token of the row
    wanted: Tensor  # the indices in the row that are read, each once
    read: Tensor  # the same, in the order and as often as the sequences read them

    @functools.cached_property
    def layout(self) -> Layout:
        """The row with only the wanted tokens as queries."""
        row = self.row
        spans = [Span(span.key_index, span.query_positions[self.is_wanted[span.query_index]]) for span in row.sequences]
        return Layout(spans, row.tokens, row.causal, row.device, row.varlen)

    def select(self, hidden: Tensor) -> Tensor:
        """From [1, tokens, width] to [positions, 1, width]."""
        return hidden.squeeze(0).index_select(0, self.read)[:, None]


@dataclass(frozen=True)
class MeanOfEach:
    """For a model that reads the mean of each sequence."""

    owners: Tensor  # for each token of the row, the number of its sequence
    sequences: int

    def select(self, hidden: Tensor) -> Tensor:
        """From [1, tokens, width] to [sequences, 1, width]."""
        belongs = nn.functional.one_hot(self.owners, self.sequences).T.float()
        means = belongs @ hidden[0].float() / belongs.sum(1, keepdim=True)
        return means.to(hidden.dtype)[:, None]


def _select(_: nn.Module, args: tuple, kwargs: dict[str, Any], output: ModelOutput) -> ModelOutput:
    if "tail" not in kwargs:  # an ordinary call
        return output
    return replace(output, last_hidden_state=kwargs["tail"].select(output.last_hidden_state))


def _select_last(holder: nn.Module, _: tuple) -> None:
    for key in [key for key, hook in holder._forward_hooks.items() if hook is _select]:
        holder._forward_hooks[key] = holder._forward_hooks.pop(key)


def select_output_of(holder: nn.Module) -> None:
    """Have the module that holds the layers return only what is read, once any other hook has seen every position."""
    holder.register_forward_hook(_select, with_kwargs=True)
    holder.register_forward_pre_hook(_select_last)


def with_part(module: nn.Module, path: str, part: Callable[..., Any]) -> nn.Module:
    """A shallow copy of `module` that has `part` at `path`, and shares all else. `module` stays as it is."""
    name, _, rest = path.partition(".")
    inner: Any = with_part(module.get_submodule(name), rest, part) if rest else part
    twin = copy.copy(module)
    twin._modules = module._modules | {name: inner}
    return twin


def _on_wanted(part: nn.Module, wanted: Tensor, *states: Tensor) -> Tensor:
    out = part(*(each.index_select(1, wanted) for each in states))
    return out.new_zeros(1, states[0].shape[1], out.shape[-1]).index_copy_(1, wanted, out)


def skipping_unread(layer: nn.Module, per_token: Sequence[str], wanted: Tensor) -> nn.Module:
    """A copy of the last layer for one call, whose `per_token` parts compute only the `wanted` tokens."""
    twin = layer
    for path in per_token:
        twin = with_part(twin, path, functools.partial(_on_wanted, layer.get_submodule(path), wanted))
    return twin
