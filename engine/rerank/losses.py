"""Ranking losses over ragged groups.

Each takes flat scores, flat labels and the groups' offsets (group g is offsets[g]:offsets[g + 1]), and returns one
value for each group. The distillation losses take a teacher's scores in the place of the labels.

The offsets stay on the host, so no loss waits for the device.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.packing.transfer import to_device
from engine.retrieval.reading import HAS_GRADES, HAS_NEGATIVE, HAS_PAIR, HAS_POSITIVE, HAS_TEACHER

import torch
from torch import Tensor
from torch.nn import functional as F

Offsets = Sequence[int]
_FAR = 1e9  # stands for infinity, whose gradients would be NaN
_BITS = 1 / math.log(2)  # RankNet and LambdaLoss are stated in base 2


def _table(scores: Tensor, labels: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor, Tensor]:
    """Scores and labels with a row for each group, padded with -_FAR, and which cells are real."""
    bounds = torch.as_tensor(offsets).cpu()
    starts = bounds[:-1, None]
    ends = bounds[1:, None]
    places = starts + torch.arange(int((ends - starts).max()))
    places[places >= ends] = -1
    (places,) = to_device([places.numpy()], scores.device)
    padding = places < 0

    def rows(values: Tensor) -> Tensor:
        return values.float()[places].masked_fill(padding, -_FAR)

    return rows(scores), rows(labels), ~padding


def _mean(values: Tensor, where: Tensor) -> Tensor:
    """Each group's mean over the cells in `where`; 0 for a group with none."""
    total = torch.where(where, values, 0).flatten(1).sum(1)
    return total / where.flatten(1).sum(1).clamp(min=1)


def _gaps(values: Tensor) -> Tensor:
    """[group, i, j] is the value of candidate i less that of candidate j."""
    return values[:, :, None] - values[:, None, :]


def _ordered_pairs(labels: Tensor, real: Tensor) -> Tensor:
    """[group, i, j] says whether candidate i should rank above candidate j."""
    return (_gaps(labels) > 0) & real[:, None, :]


def _discount(rank: Tensor) -> Tensor:
    """DCG's weight of a rank, counted from 1."""
    return 1 / (rank + 1).log2()


def softmax(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """Each positive against the group's negatives, so that positives don't compete with each other."""
    scores, labels, _ = _table(scores, labels, offsets)
    positive = labels > 0
    negatives = scores.masked_fill(positive, -_FAR).logsumexp(1, keepdim=True)
    return _mean(F.softplus(negatives - scores), positive)


def bce(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """Pointwise, on labels between 0 and 1."""
    scores, labels, real = _table(scores, labels, offsets)
    return _mean(F.binary_cross_entropy_with_logits(scores, labels * real, reduction="none"), real)


def ranknet(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """A logistic loss on each pair of candidates whose labels differ."""
    scores, labels, real = _table(scores, labels, offsets)
    return _BITS * _mean(F.softplus(-_gaps(scores)), _ordered_pairs(labels, real))


def lambdaloss(scores: Tensor, labels: Tensor, offsets: Offsets, mu: float = 10.0) -> Tensor:
    """RankNet's pairs, weighted by what they mean for nDCG: NDCG-Loss2++ of Wang et al., 2018."""
    scores, labels, real = _table(scores, labels, offsets)
    top = labels.amax(1, keepdim=True)
    gain = (labels.clamp(min=0) - top).exp2() - (-top).exp2()  # 2^label - 1, scaled so that no grade overflows
    best_ranks = torch.arange(1, labels.shape[1] + 1, device=labels.device)
    best_dcg = (gain.sort(1, descending=True).values * _discount(best_ranks)).sum(1, keepdim=True)
    gain_gaps = _gaps(gain / best_dcg.clamp(min=1e-10)).abs()

    rank = scores.argsort(dim=1, descending=True, stable=True).argsort(1) + 1.0
    distance = _gaps(rank).abs().clamp(min=1)
    by_distance = _discount(distance) - _discount(distance + 1)
    by_rank = _gaps(_discount(rank)).abs()

    weight = (mu * by_distance + by_rank) * gain_gaps
    return _BITS * _mean(weight * F.softplus(-_gaps(scores)), _ordered_pairs(labels, real))


def listnet(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """The cross-entropy between the softmax of the labels and that of the scores."""
    scores, labels, _ = _table(scores, labels, offsets)
    return -(labels.softmax(1) * scores.log_softmax(1)).sum(1)


def listmle(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """The likelihood of the order of the labels; equal labels keep their order."""
    scores, labels, real = _table(scores, labels, offsets)
    best_first = scores.gather(1, labels.argsort(dim=1, descending=True, stable=True))
    from_here_on = best_first.flip(1).logcumsumexp(1).flip(1)
    return torch.where(real, from_here_on - best_first, 0).sum(1)


def mse(scores: Tensor, teacher: Tensor, offsets: Offsets) -> Tensor:
    """Pointwise, the squared distance to the teacher's score."""
    scores, teacher, real = _table(scores, teacher, offsets)
    return _mean((scores - teacher) ** 2, real)


def margin_mse(scores: Tensor, teacher: Tensor, offsets: Offsets) -> Tensor:
    """The squared error of the margins between a group's first candidate and each of the others."""
    scores, teacher, real = _table(scores, teacher, offsets)
    error = scores - teacher
    return _mean((error[:, :1] - error[:, 1:]) ** 2, real[:, 1:])


def kl(scores: Tensor, teacher: Tensor, offsets: Offsets, temperature: float = 1.0) -> Tensor:
    """KL(teacher ‖ model) of the softmaxes, times the temperature squared so that the gradients keep their size."""
    scores, teacher, _ = _table(scores / temperature, teacher / temperature, offsets)
    log_ratio = teacher.log_softmax(1) - scores.log_softmax(1)
    return (teacher.softmax(1) * log_ratio).sum(1) * temperature**2


class Loss(NamedTuple):
    """What `--loss NAME` stands for."""

    function: Callable[[Tensor, Tensor, Offsets], Tensor]
    needs: int  # what a training row must have, as the tags of `reading`
    pointwise: bool = False  # then a step's mean is over its pairs, not its groups


LOSSES = {
    "softmax": Loss(softmax, HAS_POSITIVE | HAS_NEGATIVE),
    "bce": Loss(bce, 0, pointwise=True),
    "ranknet": Loss(ranknet, HAS_GRADES),
    "lambdaloss": Loss(lambdaloss, HAS_GRADES),
    "listnet": Loss(listnet, HAS_GRADES),
    "listmle": Loss(listmle, HAS_GRADES),
    "mse": Loss(mse, HAS_TEACHER, pointwise=True),
    "margin-mse": Loss(margin_mse, HAS_TEACHER | HAS_PAIR),
    "kl": Loss(kl, HAS_TEACHER | HAS_PAIR),
}
