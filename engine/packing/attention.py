"""Attention within one row of packed tokens, at a cost that follows the sequences' lengths and not the row's.

Every other layer sees only real tokens. Here, sequences of like length are gathered into small padded blocks.
"""

from dataclasses import dataclass, field
from typing import Any

from engine.packing.dropout import keep_mask

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

NAME = "zeroloop_packed"
Span = tuple[np.ndarray, np.ndarray]  # a sequence's tokens as places in the row, and the positions among them that ask


@dataclass
class _Block:
    asking: Tensor  # [n, queries]: each query's position within its sequence
    lengths: Tensor  # [n]
    width: int
    padded: bool
    square: bool  # every position asks
    masks: dict[Any, Tensor] = field(default_factory=dict)

    def mask(self, causal: bool, window: int | None, dtype: torch.dtype) -> Tensor | None:
        if not causal and not window and not self.padded:
            return None
        if window not in self.masks:
            keys = torch.arange(self.width, device=self.asking.device)
            distance = self.asking[:, :, None] - keys
            seen = distance >= 0 if causal else keys < self.lengths[:, None, None]
            if window:
                seen = seen & (distance.abs() < window)
            self.masks[window] = torch.where(seen, 0.0, -torch.inf).to(dtype)[:, None]
        return self.masks[window]


def _pad(rows: list[np.ndarray]) -> np.ndarray:
    """Padding repeats a row's last entry, so that no query is left with nothing to attend to."""
    out = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for at, row in enumerate(rows):
        out[at, : len(row)], out[at, len(row) :] = row, row[-1]
    return out


class Layout:
    """Which tokens attend to which, in blocks."""

    def __init__(self, spans: list[Span], tokens: int, causal: bool, device: torch.device) -> None:
        # Padding that a block may carry: it saves a call, which costs a GPU far more than a CPU.
        slack = 1 << (18 if device.type == "cuda" else 12)
        groups: list[list[Span]] = []
        real = height = width = 0
        for path, asking in sorted((s for s in spans if len(s[1])), key=lambda s: (-len(s[1]), -len(s[0]))):
            real, width = real + len(asking) * len(path), max(width, len(path))
            if not groups or (len(groups[-1]) + 1) * height * width > real + slack:
                groups.append([])
                real, height, width = len(asking) * len(path), len(asking), len(path)
            groups[-1].append((path, asking))
        self.causal, self.blocks = causal, []
        queries, keys, slots, used = [], [], np.zeros(tokens, dtype=np.int64), 0
        for group in groups:
            paths, positions = _pad([path for path, _ in group]), _pad([asking for _, asking in group])
            lengths = np.array([len(path) for path, _ in group])
            keys.append(paths.ravel())
            queries.append(np.take_along_axis(paths, positions, 1).ravel())
            for path, asking in group:
                slots[path[asking]] = used + np.arange(len(asking))
                used += positions.shape[1]
            square = all(len(path) == len(asking) for path, asking in group)
            moved = (torch.from_numpy(array).to(device, non_blocking=True) for array in (positions, lengths))
            self.blocks.append(_Block(*moved, paths.shape[1], bool(lengths.min() < lengths.max()), square))  # type: ignore[call-arg,arg-type]
        indices = (np.concatenate(queries), np.concatenate(keys), slots)
        self.queries, self.keys, self.slots = (torch.from_numpy(i).to(device, non_blocking=True) for i in indices)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, p: float, scale: float) -> Tensor:
    if (repeats := q.shape[1] // k.shape[1]) > 1 and (
        p or not q.is_cpu
    ):  # only the CPU's kernel takes groups and a mask
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    if p and q.is_cpu:  # torch has no fused kernel for this case, and draws its masks slowly
        weights = (q * scale) @ k.mT
        weights = (weights if mask is None else weights.add_(mask)).softmax(-1)
        return (weights * keep_mask(weights, p)) @ (v / (1 - p))
    grouped = q.shape[1] != k.shape[1]
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, p, causal, scale=scale, enable_gqa=grouped)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface, for [1, heads, tokens, size] inputs."""

    def blocks(states: Tensor, index: Tensor, sizes: list[int]) -> list[Tensor]:
        parts = states.squeeze(0).transpose(0, 1).index_select(0, index).split(sizes)
        return [p.unflatten(0, (len(b.lengths), -1)).transpose(1, 2) for p, b in zip(parts, layout.blocks, strict=True)]

    queries = blocks(query, layout.queries, [block.asking.numel() for block in layout.blocks])
    keys, values = (blocks(x, layout.keys, [len(b.lengths) * b.width for b in layout.blocks]) for x in (key, value))
    outputs = []
    for block, q, k, v in zip(layout.blocks, queries, keys, values, strict=True):
        window = sliding_window if sliding_window and sliding_window < block.width else None
        # Right padding is out of a causal query's sight, so the fastest kernels can go without a mask.
        implicit = layout.causal and block.square and not window and not (dropout and q.is_cpu)
        mask = None if implicit else block.mask(layout.causal, window, q.dtype)
        out = _attend(q, k, v, mask, implicit, dropout, scaling or q.shape[-1] ** -0.5)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.slots).unsqueeze(0), None


AttentionInterface.register(NAME, packed_attention)
