"""Sequences to model inputs: one row with no padding and no repeated prefix, or padded rows where that can't be.

A packed model returns hidden states only for the positions that are read, as [positions, 1, width]. So its own
pooler and head work unchanged, and its last layer skips the rest.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine import log
from engine.packing import attention
from engine.packing.transfer import to_device

import numpy as np
import torch
from torch import Tensor, nn


class Family(NamedTuple):
    layers: str  # the list of layers, from the backbone
    causal: bool
    per_token: tuple[str, ...]  # parts of a layer that no other position depends on once it is the last


_BERT = Family("encoder.layer", False, ("attention.self.query", "attention.output", "intermediate", "output"))
_LLAMA = Family("layers", True, ("self_attn.q_proj", "self_attn.o_proj", "mlp"))
# Each is held to the padded path's scores and gradients by the tests. Any other model is padded.
FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "electra"), _BERT),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "qwen2_vl_text"), _LLAMA),
    "modernbert": Family("layers", False, ("attn.Wo", "mlp")),
}


@dataclass(frozen=True)
class Tokens:
    """One sequence."""

    ids: np.ndarray
    read: np.ndarray  # the positions whose output is wanted
    types: np.ndarray | None = None
    positions: np.ndarray | None = None  # [axes, length], where they aren't 0, 1, 2, …


def first_position(config: Any) -> int:
    """The RoBERTa family counts positions from after its padding id."""
    return config.pad_token_id + 1 if re.search("roberta|camembert|mpnet", config.model_type) else 0


def shared_prefix(a: np.ndarray, b: np.ndarray) -> int:
    differs = np.flatnonzero(a[: len(b)] != b[: len(a)])
    return int(differs[0]) if len(differs) else min(len(a), len(b))


class Packer:
    """Lays sequences out for one model."""

    def __init__(self, config: Any, fast: bool, device: torch.device) -> None:
        self.config, self.device = config.get_text_config(), device
        family = FAMILIES.get(self.config.model_type) if fast else None
        rope = (getattr(self.config, "rope_parameters", None) or {}).get("rope_type")
        flipped = getattr(self.config, "is_decoder", False) and family and not family.causal
        flipped = flipped or getattr(self.config, "use_bidirectional_attention", False)
        custom = getattr(config, "auto_map", None) or rope in ("dynamic", "longrope")  # these follow the row's length
        self.family = None if flipped or custom else family
        self.mean_pooled = getattr(self.config, "classifier_pooling", None) == "mean"
        if fast and not self.family:
            log.warn_once(f"{self.config.model_type} has no padding-free path, so batches are sorted and padded")

    def _skips(self, sequences: Sequence[Tokens]) -> list[int]:
        """How many of each sequence's first tokens the one before has already computed."""
        if not (self.family and self.family.causal):
            return [0] * len(sequences)
        return [0] + [shared_prefix(a.ids, b.ids) for a, b in zip(sequences, sequences[1:], strict=False)]

    def _saved(self, sequences: Sequence[Tokens]) -> list[int]:
        """What each sequence's shared prefix saves of the budget. Attention still copies its keys and values."""
        return [skip - skip // 12 for skip in self._skips(sequences)]

    def shape(self, sequences: Sequence[Tokens]) -> tuple[int, int]:
        """What they cost together; see sampler.split."""
        lengths = [len(sequence.ids) for sequence in sequences]
        return (sum(lengths) - sum(self._saved(sequences)), 1) if self.family else (len(lengths), max(lengths))

    def bounds(self, sequences: Sequence[Tokens], budget: int) -> list[tuple[int, int]]:
        """Cut a list of sequences into stretches that each fit the budget, or hold one sequence."""
        starts, used, width = [0], 0, 0
        for at, (sequence, saved) in enumerate(zip(sequences, self._saved(sequences), strict=True)):
            length = len(sequence.ids)
            width = max(width, length)
            used = used + length - saved if self.family else (at + 1 - starts[-1]) * width
            if used > budget and at > starts[-1]:
                starts.append(at)
                used = width = length
        return list(zip(starts, [*starts[1:], len(sequences)], strict=True))

    def tensor(self, array: Any) -> Tensor:
        return to_device([np.asarray(array)], self.device)[0]

    def collate(self, sequences: Sequence[Tokens]) -> tuple[dict[str, Any], tuple[Tensor, Tensor]]:
        """The model's inputs, and the index into its hidden states of the positions that are read, in order."""
        first, rows = first_position(self.config), np.arange(sum(len(s.read) for s in sequences))
        arrays = {"input_ids": [sequence.ids for sequence in sequences]}
        if sequences[0].types is not None:
            arrays["token_type_ids"] = [np.asarray(sequence.types) for sequence in sequences]
        if self.family or sequences[0].positions is not None:
            arrays["position_ids"] = [
                first + np.arange(len(s.ids)) if s.positions is None else s.positions for s in sequences
            ]
        inputs: dict[str, Any] = {"use_cache": False} if getattr(self.config, "use_cache", False) else {}
        if not self.family:
            arrays["attention_mask"] = [np.ones_like(sequence.ids) for sequence in sequences]
            for name, values in arrays.items():
                filling = (getattr(self.config, "pad_token_id", None) or 0) * (name == "input_ids")
                inputs[name] = self.tensor(pad(values, filling))
            owners = np.repeat(np.arange(len(sequences)), [len(sequence.read) for sequence in sequences])
            return inputs, (self.tensor(owners), self.tensor(np.concatenate([s.read for s in sequences])))

        skips, spans, used, path = self._skips(sequences), [], 0, np.arange(0)
        for sequence, skip in zip(sequences, skips, strict=True):
            path = np.concatenate([path[:skip], used + np.arange(len(sequence.ids) - skip)])
            spans.append((path, np.arange(skip, len(path))))
            used += len(path) - skip
        for name, values in arrays.items():
            row = np.concatenate([value[..., skip:] for value, skip in zip(values, skips, strict=True)], axis=-1)
            inputs[name] = self.tensor(row).unsqueeze(-2)
        inputs["layout"] = attention.Layout(spans, used, self.family.causal, self.device)
        if self.mean_pooled:
            inputs["tail"] = self.tensor(np.repeat(rows, [len(path) for path, _ in spans])), len(rows)
        else:
            read = np.concatenate([path[sequence.read] for (path, _), sequence in zip(spans, sequences, strict=True)])
            wanted = np.zeros(used, dtype=bool)
            wanted[read] = True
            narrow = [(path, asking[wanted[path[asking]]]) for path, asking in spans]
            last = attention.Layout(narrow, used, self.family.causal, self.device)
            inputs["tail"] = last, self.tensor(np.flatnonzero(wanted)), self.tensor(read)
        return inputs, (self.tensor(rows), self.tensor(rows * 0))

    def install(self, model: Any) -> None:
        """Switch a transformers model, with its adapter in place, to packed inputs."""
        if not self.family:
            return
        backbone = model.get_decoder() if self.family.causal else model.base_model
        backbone.config._attn_implementation = attention.NAME
        last, tail = backbone.get_submodule(self.family.layers)[-1], list[Any]()

        # These hooks run again when a checkpointed layer is recomputed, and find the same arguments then.
        def enter(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            tail[:] = [*kwargs["tail"], args[0].shape[1]]
            return args, kwargs if self.mean_pooled else kwargs | {"layout": tail[0]}

        def mean(_: nn.Module, args: Any, hidden: Tensor) -> Tensor:
            share = nn.functional.one_hot(tail[0], tail[1]).T.float()
            return (share @ hidden[0].float() / share.sum(1, keepdim=True)).to(hidden.dtype)[:, None]

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(x.index_select(1, tail[1]) for x in args)

        def widen(_: nn.Module, args: Any, out: Tensor) -> Tensor:
            return out.new_zeros(1, tail[-1], out.shape[-1]).index_copy_(1, tail[1], out)

        last.register_forward_pre_hook(enter, with_kwargs=True)
        if self.mean_pooled:
            backbone.final_norm.register_forward_hook(mean)
            return
        for part in map(last.get_submodule, self.family.per_token):
            part.register_forward_pre_hook(narrow)
            part.register_forward_hook(widen)
        last.register_forward_hook(lambda _, args, hidden: hidden.squeeze(0).index_select(0, tail[2])[:, None])


def pad(rows: Sequence[Any], filling: int) -> np.ndarray:
    """Right-pad along the last axis, and stack along a new one before it."""
    width = max(np.shape(row)[-1] for row in rows)
    fill = functools.partial(np.pad, constant_values=filling)
    return np.stack([fill(r, [(0, 0)] * (np.ndim(r) - 1) + [(0, width - np.shape(r)[-1])]) for r in rows], axis=-2)
