"""Ranking losses over ragged groups.

Each takes flat scores, flat labels and the groups' offsets (group g is offsets[g]:offsets[g + 1]), and returns one
value for each group. The distillation losses take a teacher's scores in the place of the labels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.rerank.reading import HAS_GRADES, HAS_NEGATIVE, HAS_PAIR, HAS_POSITIVE, HAS_TEACHER

import torch
from torch import Tensor
from torch.nn import functional as F

Offsets = Sequence[int]
_FAR = 1e9  # stands for infinity, whose gradients would be NaN
_BITS = 1.4426950408889634  # RankNet and LambdaLoss are stated in base 2


def _table(scores: Tensor, labels: Tensor, offsets: Offsets) -> tuple[Tensor, Tensor, Tensor]:
    """Scores and labels with a row for each group, padded with -_FAR, and which cells are real."""
    bounds = torch.as_tensor(offsets).cpu()
    index = bounds[:-1, None] + torch.arange(int(bounds.diff().max()))
    real, index = (x.to(scores.device, non_blocking=True) for x in (index < bounds[1:, None], index))
    index = index * real
    return scores.float()[index].masked_fill(~real, -_FAR), labels.float()[index].masked_fill(~real, -_FAR), real


def _mean(values: Tensor, where: Tensor) -> Tensor:
    return torch.where(where, values, 0).flatten(1).sum(1) / where.flatten(1).sum(1).clamp(min=1)


def _gaps(values: Tensor) -> Tensor:
    return values[:, :, None] - values[:, None, :]


def softmax(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """Each positive against the group's negatives, so that positives don't compete with each other."""
    s, y, _ = _table(scores, labels, offsets)
    return _mean(F.softplus(s.masked_fill(y > 0, -_FAR).logsumexp(1, keepdim=True) - s), y > 0)


def bce(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """Pointwise, on labels between 0 and 1."""
    s, y, real = _table(scores, labels, offsets)
    return _mean(F.binary_cross_entropy_with_logits(s, y * real, reduction="none"), real)


def ranknet(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    s, y, real = _table(scores, labels, offsets)
    return _BITS * _mean(F.softplus(-_gaps(s)), (_gaps(y) > 0) & real[:, None, :])


def lambdaloss(scores: Tensor, labels: Tensor, offsets: Offsets, mu: float = 10.0) -> Tensor:
    """NDCG-Loss2++ of Wang et al., 2018."""
    s, y, real = _table(scores, labels, offsets)
    top = y.amax(1, keepdim=True)
    gain = 2 ** (y.clamp(min=0) - top) - 2**-top  # 2^y - 1, scaled so that no grade overflows
    rank = s.argsort(dim=1, descending=True, stable=True).argsort(1) + 1.0
    ideal = gain.sort(1, descending=True).values / torch.arange(2, y.shape[1] + 2, device=y.device).log2()
    distance = _gaps(rank).abs().clamp(min=1)
    discount = mu * (1 / (distance + 1).log2() - 1 / (distance + 2).log2()) + _gaps(1 / (rank + 1).log2()).abs()
    weight = discount * _gaps(gain / ideal.sum(1, keepdim=True).clamp(min=1e-10)).abs()
    return _BITS * _mean(weight * F.softplus(-_gaps(s)), (_gaps(y) > 0) & real[:, None, :])


def listnet(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    s, y, _ = _table(scores, labels, offsets)
    return -(y.softmax(1) * s.log_softmax(1)).sum(1)


def listmle(scores: Tensor, labels: Tensor, offsets: Offsets) -> Tensor:
    """The likelihood of the order of the labels; equal labels keep their order."""
    s, y, real = _table(scores, labels, offsets)
    s = s.gather(1, y.argsort(dim=1, descending=True, stable=True))
    return torch.where(real, s.flip(1).logcumsumexp(1).flip(1) - s, 0).sum(1)


def mse(scores: Tensor, teacher: Tensor, offsets: Offsets) -> Tensor:
    s, t, real = _table(scores, teacher, offsets)
    return _mean((s - t) ** 2, real)


def margin_mse(scores: Tensor, teacher: Tensor, offsets: Offsets) -> Tensor:
    """The margins between a group's first candidate and each of the others."""
    s, t, real = _table(scores, teacher, offsets)
    return _mean(((s - t)[:, :1] - (s - t)[:, 1:]) ** 2, real[:, 1:])


def kl(scores: Tensor, teacher: Tensor, offsets: Offsets, temperature: float = 1.0) -> Tensor:
    s, t, _ = _table(scores / temperature, teacher / temperature, offsets)
    return (t.softmax(1) * (t.log_softmax(1) - s.log_softmax(1))).sum(1) * temperature**2


class Loss(NamedTuple):
    function: Callable[[Tensor, Tensor, Offsets], Tensor]
    needs: int  # of a row, as reading's tags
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
