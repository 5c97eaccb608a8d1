"""Attention within one row of packed tokens, at a cost that follows the sequences' lengths and not the row's.

There are two ways to compute it: flash attention's variable-length kernel (varlen.py) wherever that can run, and
small padded blocks (blocks.py) everywhere else.
"""

import functools

from engine.packing import varlen as flash
from engine.packing.blocks import Blocks

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "zeroloop_packed"

# One sequence: its path, which is its tokens' places in the row, and the positions along the path that ask, which
# are those whose output is wanted. Sequences with a shared prefix have the same places at the start of their paths.
Span = tuple[np.ndarray, np.ndarray]


def has_varlen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the variable-length kernel runs on this device in this precision."""
    sample = torch.empty(1, 1, 8, 64, dtype=dtype, device=device)
    return flash.can_run(sample, sample, sample)


class Layout:
    """Which of a row's `tokens` attend to which. With `varlen` off, the variable-length kernel is never used.

    What each way needs is made at its first use, and then serves every layer.
    """

    def __init__(self, spans: list[Span], tokens: int, causal: bool, device: torch.device, varlen: bool = True) -> None:
        self.spans = [(path, asking) for path, asking in spans if len(asking)]
        self.tokens = tokens
        self.causal = causal
        self.device = device
        self.varlen = varlen

    @functools.cached_property
    def ragged(self) -> flash.Ragged:
        """The sequences end to end, for the variable-length kernel."""
        return flash.Ragged(self.spans, self.tokens, self.causal, self.device)

    @functools.cached_property
    def padded(self) -> Blocks:
        """The sequences in padded blocks."""
        return Blocks(self.spans, self.tokens, self.causal, self.device)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] inputs give [1, tokens, heads, size].

    With a `sliding_window`, a query sees only the keys that are fewer than that many positions away.
    """
    scale = scaling or query.shape[-1] ** -0.5
    rows = [states.squeeze(0).transpose(0, 1) for states in (query, key, value)]
    if layout.varlen and not dropout and flash.can_run(query, key, value):
        out = layout.ragged.attend(*rows, scale=scale, window=sliding_window)
    else:
        out = layout.padded.attend(*rows, scale=scale, window=sliding_window, dropout=dropout)
    return out.unsqueeze(0), None


# Its work follows each row's own layout, so a compiled layer would have to be compiled again for every row.
AttentionInterface.register(NAME, torch.compiler.disable(packed_attention))
