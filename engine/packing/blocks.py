"""Packed attention on any device, in any precision and with dropout: the sequences gathered into padded blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.packing.dropout import keep_mask
from engine.packing.transfer import to_device

import numpy as np
import torch
from torch import Tensor

LONGEST_UNFUSED = 1024  # keys; unfused attention keeps a weight for each pair of a query and a key
_ALIGNMENT = 16  # CUDA's masked kernel would pad any other width itself, in a graph of its own


class Span(NamedTuple):
    """One sequence within a packed row. Sequences with a shared prefix start with the same indices."""

    key_index: np.ndarray  # of each of its tokens in the row
    query_positions: np.ndarray  # the positions in the sequence whose output is computed

    @property
    def query_index(self) -> np.ndarray:
        """Where those are in the row."""
        return self.key_index[self.query_positions]


def is_faster_unfused(device: torch.device, dtype: torch.dtype) -> bool:
    """In bf16, the backward pass of the CPU's fused kernel takes several times as long as plain matrix products."""
    return device.type == "cpu" and dtype == torch.bfloat16


def _pad(rows: Sequence[np.ndarray], multiple: int = 1) -> np.ndarray:
    """Padding repeats a row's last entry, so that no query is left with nothing to attend to."""
    width = -(-max(map(len, rows)) // multiple) * multiple
    out = np.empty((len(rows), width), dtype=np.int64)
    for at, row in enumerate(rows):
        out[at, : len(row)] = row
        out[at, len(row) :] = row[-1]
    return out


def _group(spans: Sequence[Span], slack: int) -> list[list[Span]]:
    """Longest first, into groups that each waste at most `slack` pairs of a query and a key on padding."""
    groups: list[list[Span]] = []
    real_pairs = height = width = 0
    for span in sorted(spans, key=lambda span: (-len(span.query_positions), -len(span.key_index))):
        keys, queries = map(len, span)
        real_pairs += queries * keys
        width = max(width, keys)
        if not groups or (len(groups[-1]) + 1) * height * width > real_pairs + slack:
            groups.append([])
            height = queries
            width = keys
            real_pairs = height * width
        groups[-1].append(span)
    return groups


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], 1)


def _unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, scale: float | None) -> Tensor:
    k, v = (_repeat_heads(states, q.shape[1]) for states in (k, v))
    scores = (q * (scale or q.shape[-1] ** -0.5)) @ k.mT
    if mask is not None:
        scores.add_(mask)
    weights = scores.softmax(-1)
    if dropout:
        return (weights * keep_mask(weights, dropout)) @ (v / (1 - dropout))
    return weights @ v


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float, scale: float | None
) -> Tensor:
    if not q.is_cpu:  # with a mask, only the CPU's kernel takes grouped heads
        k, v = (_repeat_heads(states, q.shape[1]) for states in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=q.is_cpu
    )


class Block:
    """Sequences that go through the kernel together, padded on the right to one number of queries and one of keys."""

    def __init__(self, spans: Sequence[Span], causal: bool, device: torch.device) -> None:
        lengths = np.array([len(span.key_index) for span in spans])
        positions = _pad([span.query_positions for span in spans])
        self.spans = spans
        self.causal = causal
        self.key_index = _pad([span.key_index for span in spans])  # [sequences, keys]
        self.query_index = np.take_along_axis(self.key_index, positions, 1)  # [sequences, queries]
        self.width = int(lengths.max())
        self.is_padded = bool(lengths.min() < self.width)
        self.is_square = all(len(span.key_index) == len(span.query_positions) for span in spans)
        self.positions, self.lengths = to_device([positions, lengths], device)
        self.masks: dict[int | None, Tensor] = {}  # by window

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        if not self.causal and not window and not self.is_padded:
            return None
        if window not in self.masks:
            keys = torch.arange(self.width, device=self.positions.device)
            distance = self.positions[:, :, None] - keys
            seen = distance >= 0 if self.causal else keys < self.lengths[:, None, None]
            if window:
                seen = seen & (distance.abs() < window)
            self.masks[window] = torch.where(seen, 0.0, -torch.inf).to(dtype)[:, None]
        return self.masks[window]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        """Attention over this block's [1, sequences × padded length, heads, size] inputs."""
        q, k, v = (states.view(len(self.spans), -1, *states.shape[2:]).transpose(1, 2) for states in (q, k, v))
        if window and window >= self.width:
            window = None
        has_no_kernel = dropout and q.is_cpu
        if has_no_kernel or (is_faster_unfused(q.device, q.dtype) and self.width <= LONGEST_UNFUSED):
            out = _unfused(q, k, v, self._mask(window, q.dtype), dropout, scale)
        else:
            # Right padding is out of a causal query's sight, so the fastest kernels can go without a mask.
            implicit = self.causal and self.is_square and not window
            mask = None if implicit else self._mask(window, q.dtype)
            out = _fused(q, k, v, mask, implicit, dropout, scale)
        return out.transpose(1, 2).reshape(1, -1, out.shape[1], out.shape[3])


class Blocks:
    """A row's sequences in as many blocks as it takes to waste little on padding."""

    def __init__(self, spans: Sequence[Span], tokens: int, causal: bool, device: torch.device) -> None:
        # Padding saves a call, which costs a GPU far more than a CPU.
        slack = 1 << 18 if device.type == "cuda" else 1 << 12
        self.blocks = [Block(group, causal, device) for group in _group(spans, slack)]
        self.query_counts = [block.query_index.size for block in self.blocks]
        self.key_counts = [block.key_index.size for block in self.blocks]
        queries = np.concatenate([block.query_index.ravel() for block in self.blocks])
        keys = np.concatenate([block.key_index.ravel() for block in self.blocks])
        slots = np.zeros(tokens, dtype=np.int64)  # for each token of the row, which of the outputs is its own
        start = 0
        for block in self.blocks:
            for span in block.spans:
                slots[span.query_index] = start + np.arange(len(span.query_positions))
                start += block.query_index.shape[1]
        self.queries, self.keys, self.slots = to_device([queries, keys, slots], device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        """As `packed_attention`. The output of a token that is no query means nothing."""
        query = query.transpose(1, 2).index_select(1, self.queries)
        key = key.transpose(1, 2).index_select(1, self.keys)
        value = value.transpose(1, 2).index_select(1, self.keys)
        if len(self.blocks) == 1:
            return self.blocks[0].attend(query, key, value, scale, window, dropout).index_select(1, self.slots)
        parts = query.split(self.query_counts, 1), key.split(self.key_counts, 1), value.split(self.key_counts, 1)
        outputs = [
            block.attend(q, k, v, scale, window, dropout) for block, q, k, v in zip(self.blocks, *parts, strict=True)
        ]
        return torch.cat(outputs, 1).index_select(1, self.slots)


def _fill_rows(spans: Sequence[Span]) -> list[list[Span]]:
    """Rows as wide as the longest sequence, each with as many sequences as fit: less than half is padding."""
    width = max(len(span.key_index) for span in spans)
    rows: list[list[Span]] = []
    room = 0
    for span in sorted(spans, key=lambda span: -len(span.key_index)):
        if len(span.key_index) > room:
            rows.append([])
            room = width
        rows[-1].append(span)
        room -= len(span.key_index)
    return rows


class SingleBlock(NamedTuple):
    """All sequences in one block, several to a row, so that a compiled layer makes one call whatever their lengths."""

    queries: Tensor  # [rows, queries]: indices into the packed row
    keys: Tensor  # [rows, keys]
    query_columns: Tensor  # [rows, queries]: where each query's own key is in its row
    mask: Tensor  # [rows, 1, queries, keys], additive
    slots: Tensor  # for each token of the packed row, which of the outputs is its own

    @classmethod
    def of(
        cls, spans: Sequence[Span], tokens: int, causal: bool, device: torch.device, dtype: torch.dtype
    ) -> "SingleBlock":
        """The block for these sequences."""
        rows = _fill_rows(spans)
        if len(rows) == 1:  # torch compiles anew for a size of 1
            rows.append(rows[0])
        keys, columns, starts, ends = [], [], [], []
        for row in rows:
            bounds = np.cumsum([0, *(len(span.key_index) for span in row)])
            counts = [len(span.query_positions) for span in row]
            keys.append(np.concatenate([span.key_index for span in row]))
            starts.append(np.repeat(bounds[:-1], counts))
            ends.append(np.repeat(bounds[1:], counts))
            columns.append(starts[-1] + np.concatenate([span.query_positions for span in row]))
        key_index, own, start, end = (_pad(each, _ALIGNMENT) for each in (keys, columns, starts, ends))
        query_index = np.take_along_axis(key_index, own, 1)
        slots = np.zeros(tokens, dtype=np.int64)
        for at, row_columns in enumerate(columns):
            slots[query_index[at, : len(row_columns)]] = at * own.shape[1] + np.arange(len(row_columns))

        arrays = [query_index, key_index, own, slots, start, own + 1 if causal else end]
        # Each gets a storage of its own: as views of one buffer, their offsets would be compiled into the graph.
        query_ids, key_ids, query_columns, own_slots, first, last = (t.clone() for t in to_device(arrays, device))
        column = torch.arange(key_index.shape[1], device=device)
        seen = (column >= first[..., None]) & (column < last[..., None])
        return cls(query_ids, key_ids, query_columns, torch.where(seen[:, None], 0.0, -torch.inf).to(dtype), own_slots)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        """As `packed_attention`."""

        def gather(states: Tensor, index: Tensor) -> Tensor:
            return states[0].transpose(0, 1)[index].transpose(1, 2)

        mask = self.mask
        if window:
            distance = self.query_columns[:, None, :, None] - torch.arange(mask.shape[-1], device=mask.device)
            mask = mask.masked_fill(distance.abs() >= window, -torch.inf)
        q, k, v = gather(query, self.queries), gather(key, self.keys), gather(value, self.keys)
        out = _fused(q, k, v, mask, False, dropout, scale)
        return out.transpose(1, 2).flatten(0, 1)[self.slots][None]
