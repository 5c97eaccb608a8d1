"""A step's micro-batches with their labels, so that a listwise loss is exact even for a group that was split.

A group over the token budget is split into parts, which go through the model in different calls. A first pass scores
them all without a graph. Each part's call then puts its own live scores among the others' from that pass.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.batches import MicroBatch, Piece, Step, repeatable
from engine.packing.transfer import to_device
from engine.rerank.inputs import SPLIT, Candidates

import numpy as np
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One call of the model, and what a loss needs beside its scores."""

    inputs: dict[str, Any]  # the scorer's arguments
    labels: Tensor  # flat, over whole groups
    teacher: Tensor  # likewise; zeros where there is none
    offsets: list[int]  # group g is offsets[g]:offsets[g + 1]
    weights: Tensor  # one for each group; 0 for filler
    source: MicroBatch[Candidates]

    def complete(self, scores: Tensor) -> Tensor:
        """The scores of whole groups: this call's, and for a split group the other parts' from the first pass."""
        if all(piece.data.known is None for piece in self.source.pieces):
            return scores
        return torch.cat([_whole_group(piece.data, own) for piece, own in by_piece(self.source, scores)])


def by_piece(batch: MicroBatch[Candidates], scores: Tensor) -> Iterator[tuple[Piece[Candidates], Tensor]]:
    """Each piece of a call with its own slice of the call's scores."""
    sizes = [piece.data.size for piece in batch.pieces]
    return zip(batch.pieces, scores.split(sizes), strict=True)


def _whole_group(part: Candidates, live: Tensor) -> Tensor:
    if not part.known:
        return live
    # The group's loss is divided among its parts, so scale up to give each score its full gradient.
    live = live.detach() + (live - live.detach()) * len(part.known)
    by_start = part.known | {part.start: live}
    return torch.cat([by_start[start] for start in sorted(by_start)])


def note_split_groups(batch: MicroBatch[Candidates], scores: Tensor) -> None:
    """Keep a first pass's scores where the other parts of their groups will find them."""
    for piece, own in by_piece(batch, scores):
        part = piece.data
        if piece.weight and part.known is not None:
            part.known[part.start] = own


def labelled(engine: DeepSpeedEngine, batch: MicroBatch[Candidates], inputs: dict[str, Any]) -> Batch:
    """The scorer's `inputs`, with the labels and weights of the pieces."""
    labels: list[float] = []
    teacher: list[float] = []
    lengths = []
    for piece in batch.pieces:
        part = piece.data
        stands_alone = part.known == {}  # filler that is part of a split group has no other parts to wait for
        length = part.size if stands_alone else len(part.labels)
        labels += part.labels[:length]
        teacher += part.teacher[:length] if part.teacher else [0.0] * length
        lengths.append(length)
    weights = [piece.weight for piece in batch.pieces]

    arrays = [np.array(values, np.float32) for values in (labels, teacher, weights)]
    label_tensor, teacher_tensor, weight_tensor = to_device(arrays, engine.device)
    return Batch(
        inputs=inputs,
        labels=label_tensor,
        teacher=teacher_tensor,
        offsets=list(itertools.accumulate(lengths, initial=0)),
        weights=weight_tensor,
        source=batch,
    )


def micro_batches(engine: DeepSpeedEngine, step: Step[Candidates]) -> Iterator[Batch]:
    """Collective. This rank's calls of a step. Each has a seed of its own, which its first pass has too."""
    collate = engine.module.collate
    calls = repeatable(step.micro_batches)
    for call in calls:
        if SPLIT in call.batch.needs:
            note_split_groups(call.batch, call.without_graph(lambda batch: engine(**collate(batch))))
    for call in calls:
        ready = labelled(engine, call.batch, collate(call.batch))
        call.rewind()
        yield ready
