"""Attention within one row of packed tokens, at a cost that follows the sequences' lengths and not the row's.

Flash attention's variable-length kernel (varlen.py) computes it wherever that can run, and padded blocks (blocks.py)
everywhere else. A call with no `layout` is an ordinary one, and gets transformers' own attention.
"""

import functools
from typing import Any

from engine.packing.blocks import Blocks, SingleBlock, Span
from engine.packing.varlen import Ragged

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "zeroloop_packed"


class Layout:
    """Which of a row's `tokens` attend to which. What a kernel needs is built at first use, and serves every layer."""

    def __init__(self, spans: list[Span], tokens: int, causal: bool, device: torch.device, varlen: bool) -> None:
        self.sequences = spans
        self.spans = [span for span in spans if len(span.query_positions)]
        self.tokens = tokens
        self.causal = causal
        self.device = device
        self.varlen = varlen
        self._traceable: Ragged | SingleBlock | None = None

    @functools.cached_property
    def eager(self) -> Ragged | Blocks:
        """The cheapest form for this row."""
        if self.varlen:
            return Ragged.of(self.spans, self.tokens, self.causal, self.device)
        return Blocks(self.spans, self.tokens, self.causal, self.device)

    def traceable(self, dtype: torch.dtype) -> Ragged | SingleBlock:
        """The form for a compiled layer: tensors only, and the same operations for every row."""
        if self._traceable is None:
            if self.varlen:  # only a causal model shares prefixes
                self._traceable = Ragged.of(self.spans, self.tokens, self.causal, self.device, gather_keys=self.causal)
            else:
                self._traceable = SingleBlock.of(self.spans, self.tokens, self.causal, self.device, dtype)
        return self._traceable


def _one_query(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """A step of decoding. The heads that share a key head go as its queries, so the cache is not copied for each."""
    rows, heads, _, size = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, size)
    out = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
    return out.reshape(rows, 1, heads, -1)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout | Ragged | SingleBlock | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] inputs give [1, tokens, heads, size].

    With a `sliding_window`, a query sees only the keys that are fewer than that many positions away.
    """
    if layout is None and query.shape[2] == 1 and not dropout:
        return _one_query(query, key, value, attention_mask, scaling), None
    if layout is None:
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **more
        )
    kernel = layout.eager if isinstance(layout, Layout) else layout

    return kernel.attend(query, key, value, scaling, sliding_window, dropout), None


def _mask(*args: Any, q_length: int, allow_is_causal_skip: bool = True, **more: Any) -> Tensor | None:
    """transformers' own. To learn whether it may skip the mask it would wait for the device at each decoded token."""
    return sdpa_mask(*args, q_length=q_length, allow_is_causal_skip=allow_is_causal_skip and q_length > 1, **more)


AttentionInterface.register(NAME, packed_attention)
AttentionMaskInterface.register(NAME, _mask)
