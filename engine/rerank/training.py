"""A step's micro-batches with their labels, so that a listwise loss is exact even for a group that was split."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.batches import MicroBatch, Step
from engine.rerank.inputs import SPLIT

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    labels: Tensor  # flat, over whole groups
    teacher: Tensor  # zeros where there is none
    offsets: list[int]
    weights: Tensor  # one for each group; 0 for filler
    source: MicroBatch

    def complete(self, scores: Tensor) -> Tensor:
        """The scores of whole groups: this call's, and for a split group the other parts' from the first pass."""
        if all(piece.data.known is None for piece in self.source.pieces):
            return scores
        whole = []
        for piece, live in _by_piece(self.source, scores):
            known = piece.data.known
            if known is not None:
                # Each of the parts reports its share of the group's loss, but owes its own scores' whole gradient.
                live = live.detach() + (live - live.detach()) * len(known)
            whole += [
                live if start == piece.data.start else known[start] for start in sorted(known or [piece.data.start])
            ]
        return torch.cat(whole)


def _by_piece(batch: MicroBatch, scores: Tensor) -> Any:
    return zip(batch.pieces, scores.split([piece.data.size for piece in batch.pieces]), strict=True)


def micro_batches(engine: Any, step: Step) -> Iterator[Batch]:
    """Groups over the token budget are first scored without a graph, under the dropout that they will train with."""
    scorer, tensor = engine.module, engine.module.builder.packer.tensor
    seeds = torch.randint(1 << 62, (len(step.micro_batches),)).tolist()
    for batch, seed in zip(step.micro_batches, seeds, strict=True):
        if SPLIT in batch.needs:
            inputs = scorer.collate(batch)
            torch.manual_seed(seed)
            with torch.no_grad():
                for piece, scores in _by_piece(batch, engine(**inputs)):
                    if piece.weight and piece.data.known is not None:
                        piece.data.known[piece.data.start] = scores
    for batch, seed in zip(step.micro_batches, seeds, strict=True):
        # Filler that is part of a split group has no other parts to wait for.
        parts = [piece.data for piece in batch.pieces]
        lengths = [part.size if part.known == {} else len(part.labels) for part in parts]
        labels = [part.labels[:length] for part, length in zip(parts, lengths, strict=True)]
        teacher = [(part.teacher or [0.0] * length)[:length] for part, length in zip(parts, lengths, strict=True)]
        flat = (tensor(np.concatenate(values, dtype=np.float32)) for values in (labels, teacher))
        weights = tensor(np.array([piece.weight for piece in batch.pieces], dtype=np.float32))
        ready = Batch(scorer.collate(batch), *flat, np.cumsum([0, *lengths]).tolist(), weights, batch)  # type: ignore[call-arg,arg-type]
        torch.manual_seed(seed)
        yield ready
