"""A step that scores every pair, and back-propagates only a sample of them.

Most pairs are easy, and the loss hardly depends on their scores. So all are first scored with no graph, and the loss's
gradient at each score is stochastically rounded to a multiple of a step size, the grain. Only the pairs where it is not
zero go through the model again. The step's gradient is an unbiased estimate of the exact one; the logged loss is exact.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.batches import MicroBatch, Piece, Step
from engine.batches.pieces import Owned, align
from engine.distributed import World
from engine.packing.transfer import to_device
from engine.rerank import training
from engine.rerank.inputs import SPLIT, Candidates
from engine.rerank.training import Batch
from engine.rerank.vision.base import key, locate

import numpy as np
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

GRAIN = 1.0  # times the root mean square of the mega-batch's gradients; rounding adds at most GRAIN² / 4 of their power
_RNG_STREAM = 0x5BA25E  # keeps these apart from the other draws of a seed and a step


class _Scored(NamedTuple):
    owner: int  # the example's place in the mega-batch; -1 for filler
    piece: Piece[Candidates]
    scores: Tensor


@dataclass(frozen=True)
class _Sample(Batch):
    """A call on some of the chosen pairs. Its labels are those of all this rank's groups."""

    known: Tensor  # every score of this rank, from the first pass
    places: Tensor  # of this call's scores among those
    factors: Tensor  # what their gradients are multiplied by

    def complete(self, scores: Tensor) -> Tensor:
        """The first pass's scores, through which the gradient reaches this call's."""
        carrier = (scores - scores.detach()) * self.factors
        return super().complete(self.known.index_add(0, self.places, carrier))


def rounded(gradients: np.ndarray, grain: float, draw: float) -> np.ndarray:
    """One example's gradients as multiples of `grain`. Over a `draw` that is uniform in [0, 1), each keeps its mean.

    It is their running sum that is rounded. So where they add up to zero, as under any loss that compares
    candidates, they still do, and what the pairs have in common cancels as it does in the exact gradient.
    """
    return grain * np.diff(np.floor(np.cumsum(gradients) / grain + draw), prepend=0)


def _score_all(engine: DeepSpeedEngine, step: Step[Candidates]) -> list[_Scored]:
    """This rank's pieces, in an order that does not depend on how they were packed."""
    scored = []
    for batch in step.micro_batches:
        with torch.no_grad():
            scores = engine(**engine.module.collate(batch))
        training.note_split_groups(batch, scores)
        for owner, (piece, own) in zip(batch.owners, training.by_piece(batch, scores), strict=True):
            scored.append(_Scored(-1 if owner is None else owner, piece, own))
    return sorted(scored, key=lambda one: (one.owner, one.piece.data.listed, one.piece.data.start))


def _factors(gradients: np.ndarray, owners: np.ndarray, rng: np.random.Generator, world: World) -> np.ndarray:
    """Collective. For each score, its rounded gradient over its exact one."""
    sums = world.total({"squared gradients": float(gradients @ gradients), "scores": int((owners >= 0).sum())})
    grain = GRAIN * math.sqrt(sums["squared gradients"] / sums["scores"])
    if not 0 < grain < math.inf:  # the exact step shows what is wrong
        return np.ones(len(gradients))
    draws = rng.random(owners.max() + 1)
    kept = np.zeros(len(gradients))
    for owner in np.unique(owners[owners >= 0]):
        own = owners == owner
        kept[own] = rounded(gradients[own], grain, draws[owner])
    return np.divide(kept, gradients, out=np.zeros(len(kept)), where=kept != 0)


def _only(piece: Piece[Candidates], chosen: np.ndarray, engine: DeepSpeedEngine) -> Piece[Candidates]:
    """The piece with just those of its pairs."""
    sequences = [piece.data.sequences[at] for at in chosen]
    ids = np.concatenate([sequence.ids for sequence in sequences])
    keys, _ = locate(ids[ids < 0])
    pictures = [picture for picture in piece.data.pictures if key(picture) in keys]
    part = replace(piece.data, sequences=sequences, pictures=pictures)
    shape = engine.module.builder.packer.shape(sequences)
    return replace(piece, data=part, shape=shape, needs=piece.needs - {SPLIT})


def _choose(
    scored: list[_Scored], factors: np.ndarray, engine: DeepSpeedEngine
) -> Iterator[tuple[Piece[Candidates], np.ndarray]]:
    """The pieces of the second pass, each with its scores' places. There is at least one, as every rank has to call."""
    wanted = factors != 0
    if not wanted.any():
        wanted[0] = True
    starts = itertools.accumulate((len(one.scores) for one in scored), initial=0)
    for one, start in zip(scored, starts, strict=False):
        chosen = np.flatnonzero(wanted[start : start + len(one.scores)])
        if not len(chosen):
            continue
        if one.piece.data.listed:  # one sequence gives all its scores
            yield one.piece, start + np.arange(len(one.scores))
        else:
            yield _only(one.piece, chosen, engine), start + chosen


def micro_batches(
    engine: DeepSpeedEngine, step: Step[Candidates], loss: Callable[[Tensor, Batch], Tensor], seed: int, world: World
) -> Iterator[Batch]:
    """Collective. As `training.micro_batches`, for a model with no dropout. `loss` gives one value for each group.

    Which pairs are chosen depends on their gradients, the seed and the step, and not on the layout.
    """
    scorer = engine.module
    scored = _score_all(engine, step)
    known = torch.cat([one.scores for one in scored])
    whole = training.labelled(engine, MicroBatch([one.piece for one in scored], frozenset(), []), inputs={})

    leaf = known.detach().requires_grad_()
    (gradients,) = torch.autograd.grad((loss(whole.complete(leaf), whole) * whole.weights).sum(), leaf)
    owners = np.repeat([one.owner for one in scored], [len(one.scores) for one in scored])
    rng = np.random.default_rng([seed, step.number, _RNG_STREAM])
    factors = _factors(gradients.cpu().double().numpy(), owners, rng, world)

    chosen = list(_choose(scored, factors, engine))
    places_of = {id(piece.data): places for piece, places in chosen}
    calls = align([Owned(0, piece) for piece, _ in chosen], scorer.builder.budget, world)
    for call in calls:
        places = np.concatenate([places_of[id(piece.data)] for piece in call.pieces])
        is_filler = call.owners[0] is None
        # The loss is divided among the calls, so scale up to give each score its full gradient.
        scales = np.zeros(len(places)) if is_filler else factors[places] * len(calls)
        live_places, live_factors = to_device([places, scales.astype(np.float32)], engine.device)
        share = replace(whole, inputs=scorer.collate(call), weights=whole.weights / len(calls))
        yield _Sample(**vars(share), known=known, places=live_places, factors=live_factors)
