"""Packed attention through flash attention's variable-length kernel: one call a layer, with no mask and no padding.

The kernel takes queries and keys end to end, each with their own offsets, and aligns a sequence's last query with
its last key. So a sequence whose prefix was computed by another brings all its keys, and only its own queries.
"""

import inspect
from collections.abc import Sequence
from typing import Any

from engine.packing.transfer import to_device

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn

# The kernel has always taken fewer key heads than query heads; since torch 2.13 it must be told.
_MUST_BE_TOLD = "enable_gqa" in inspect.signature(varlen_attn).parameters
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if _MUST_BE_TOLD else {}
_UNLIMITED = -1


def can_run(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel takes these [1, heads, tokens, size] inputs: half precision, on Ampere or later."""
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))


class _Side:
    """The queries or the keys of all sequences, end to end."""

    def __init__(self, places: Sequence[np.ndarray], tokens: int, device: torch.device) -> None:
        lengths = [len(own) for own in places]
        (self.offsets,) = to_device([np.cumsum([0, *lengths], dtype=np.int32)], device)
        # An upper bound. At 1 the kernel takes a shortcut that is meant for generation.
        self.longest = max(*lengths, 2)
        joined = np.concatenate(places)
        is_whole_row = np.array_equal(joined, np.arange(tokens))
        self.places = None if is_whole_row else to_device([joined], device)[0]

    def take(self, row: Tensor) -> Tensor:
        # A view would keep all that it is a view of, such as a joint projection, until the backward pass.
        return row.contiguous() if self.places is None else row.index_select(0, self.places)


class Ragged:
    """A row's sequences as the kernel takes them. `spans` are as in `attention.Layout`."""

    def __init__(
        self, spans: Sequence[tuple[np.ndarray, np.ndarray]], tokens: int, causal: bool, device: torch.device
    ) -> None:
        self.causal = causal
        # Queries must run to the end of their sequence, so all ask from the first that does.
        self.queries = _Side([path[asking[0] :] for path, asking in spans], tokens, device)
        self.keys = _Side([path for path, _ in spans], tokens, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None) -> Tensor:
        """Attention over [tokens, heads, size] inputs. The output of a token that does not ask means nothing."""
        reach = window - 1 if window else _UNLIMITED
        out = varlen_attn(
            self.queries.take(query),
            self.keys.take(key),
            self.keys.take(value),
            self.queries.offsets,
            self.keys.offsets,
            self.queries.longest,
            self.keys.longest,
            scale=scale,
            window_size=(reach, 0 if self.causal else reach),
            **_GROUPED_HEADS,
        )
        assert isinstance(out, Tensor)
        if self.queries.places is None:
            return out
        return out.new_zeros(query.shape).index_copy_(0, self.queries.places, out)
