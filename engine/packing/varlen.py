"""Packed attention through flash attention's variable-length kernel: one call a layer, with no mask and no padding.

The kernel takes queries and keys end to end, each with their own offsets, and aligns a sequence's last query with
its last key. So a sequence whose prefix was computed by another brings all its keys, and only its own queries.
"""

from collections.abc import Sequence
from typing import NamedTuple

from engine.packing.blocks import Span
from engine.packing.transfer import to_device

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

_UNLIMITED = -1


def can_run(device: torch.device, dtype: torch.dtype, head_size: int, dropout: float) -> bool:
    """Whether the kernel can train such heads: in half precision, on Ampere or later."""
    if device.type != "cuda" or head_size % 8:
        return False
    sample = torch.empty(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
    return can_use_flash_attention(SDPAParams(sample, sample, sample, None, dropout, False, True))


class _Side(NamedTuple):
    """The queries or the keys of all sequences, end to end."""

    order: Tensor | None  # indices into the packed row; None where that is already in this order
    offsets: Tensor
    longest: Tensor  # empty. Its length is that of the longest sequence, which a compiled graph takes as a symbol

    @classmethod
    def of(cls, indices: Sequence[np.ndarray], tokens: int, device: torch.device, gather: bool = False) -> "_Side":
        lengths = [len(own) for own in indices]
        (offsets,) = to_device([np.cumsum([0, *lengths], dtype=np.int32)], device)
        longest = torch.empty(max(*lengths, 2), 0, device=device)  # at 1 the kernel takes a shortcut for generation
        joined = np.concatenate(indices)
        is_in_order = not gather and np.array_equal(joined, np.arange(tokens))
        return cls(None if is_in_order else to_device([joined], device)[0], offsets, longest)

    def take(self, states: Tensor) -> Tensor:
        """From [1, heads, tokens, size] to the kernel's [tokens, heads, size]."""
        row = states.squeeze(0).transpose(0, 1)
        # A view would keep all that it is a view of, such as a joint projection, until the backward pass.
        return row.contiguous() if self.order is None else row.index_select(0, self.order)


class Ragged(NamedTuple):
    """A row's sequences as the kernel takes them."""

    queries: _Side
    keys: _Side
    causal: bool

    @classmethod
    def of(
        cls, spans: Sequence[Span], tokens: int, causal: bool, device: torch.device, gather_keys: bool = False
    ) -> "Ragged":
        """With `gather_keys`, keys are indexed even in a row with no shared prefix, so that all rows run alike."""
        # Queries must run to the end of their sequence, so all from the first wanted one on are computed.
        queries = _Side.of([span.key_index[span.query_positions[0] :] for span in spans], tokens, device)
        return cls(queries, _Side.of([span.key_index for span in spans], tokens, device, gather_keys), causal)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        """As `packed_attention`. The output of a token that is no query means nothing."""
        reach = window - 1 if window else _UNLIMITED
        # The operator under `varlen_attn`, which offers no dropout and may choose cuDNN instead.
        out = torch.ops.aten._flash_attention_forward(
            self.queries.take(query),
            self.keys.take(key),
            self.keys.take(value),
            self.queries.offsets,
            self.keys.offsets,
            self.queries.longest.shape[0],
            self.keys.longest.shape[0],
            dropout,
            self.causal and not window,
            False,
            scale=scale,
            window_size_left=reach,
            window_size_right=0 if self.causal else reach,
        )[0]
        if self.queries.order is not None:
            out = out.new_zeros(query.shape[2], *out.shape[1:]).index_copy_(0, self.queries.order, out)
        return out.unsqueeze(0)
