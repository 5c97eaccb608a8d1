"""Mega-batches, and their dealing to ranks and micro-batches. Pure: it knows nothing of torch.distributed.

A mega-batch is one optimizer step's examples over all ranks.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from engine.schedule import steps_per_epoch

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN_RATIO = 0.6180339887


class Sampler(Protocol):
    """Any source of mega-batches. It must be a pure function of its settings and the epoch."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iteration gives."""

    def __len__(self) -> int:
        """The steps of an epoch."""

    def __iter__(self) -> Iterator[list[int]]:
        """The indices of each step's examples."""


class MegaBatchSampler:
    """Yields the indices of each optimizer step's examples, over all ranks. A short last batch stays last.

    With `is_text_only`, the other rows are spread evenly: no mega-batch lacks one while there are enough.
    """

    def __init__(self, n: int, batch_size: int, seed: int = 0, is_text_only: ArrayLike | None = None) -> None:
        if n < 0 or batch_size < 1:
            raise ValueError(f"need n >= 0 and batch_size >= 1, got {n} and {batch_size}")
        self.n = n
        self.batch_size = batch_size
        self.seed = seed
        self.epoch = 0
        self.is_text_only = None if is_text_only is None else np.asarray(is_text_only, dtype=bool)
        if self.is_text_only is not None and self.is_text_only.shape != (n,):
            raise ValueError(f"is_text_only needs one flag for each of the {n} rows")

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iteration gives."""
        self.epoch = epoch

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """An epoch's `n` indices: here each row once. Override it to sample in another way, using `rng` alone."""
        return rng.permutation(self.n)

    def _spread(self, order: np.ndarray, is_text_only: np.ndarray) -> None:
        """Seat the rows that are not text-only: every batch's first seat is filled before any second one."""
        batch, seat = np.divmod(np.arange(self.n), self.batch_size)
        size = np.minimum(self.batch_size, self.n - batch * self.batch_size)
        scattered = batch * _GOLDEN_RATIO % 1  # so that a part-filled round of seats covers the whole epoch
        seats = np.lexsort((scattered, seat / size))
        order[seats] = order[np.argsort(is_text_only[order], kind="stable")]

    def __len__(self) -> int:
        return steps_per_epoch(self.n, self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = self.draw(np.random.default_rng([self.seed, self.epoch]))
        if self.is_text_only is not None and 0 < self.is_text_only.sum() < self.n:
            self._spread(order, self.is_text_only)
        for start in range(0, self.n, self.batch_size):
            yield order[start : start + self.batch_size].tolist()


def mega_batches(sampler: Sampler, start: int, end: int) -> Iterator[list[int]]:
    """The mega-batches of the steps after `start`, up to and including step `end`, over as many epochs as it takes."""

    def from_epoch(first: int) -> Iterator[list[int]]:
        for epoch in itertools.count(first):
            sampler.set_epoch(epoch)
            count = 0
            for batch in sampler:
                count += 1
                yield batch
            if count != len(sampler):
                raise ValueError(f"the sampler gave {count} steps in epoch {epoch}, and its len is {len(sampler)}")

    epoch, done_in_epoch = divmod(start, len(sampler))
    return itertools.islice(from_epoch(epoch), done_in_epoch, done_in_epoch + max(0, end - start))


def share(rows: Sequence[int], rank: int, ranks: int) -> tuple[list[int], float]:
    """A rank's rows of a mega-batch, and the factor that turns their summed loss into the mega-batch's mean.

    Every rank must go through forward and backward, so one that would have no row gets filler, with a factor of 0.
    """
    own = list(rows[rank::ranks])
    return (own, ranks / len(rows)) if own else ([rows[0]], 0.0)


def deal(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Share out positions in `costs`, dearest first to the idlest rank, so that the ranks finish together."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    idlest_first = [(0.0, 0, rank) for rank in range(ranks)]  # a heap of (load, examples, rank)
    for index in np.argsort(np.negative(costs), kind="stable").tolist():
        load, count, rank = idlest_first[0]
        shares[rank].append(index)
        heapq.heapreplace(idlest_first, (load + costs[index], count + 1, rank))
    return shares


@dataclass
class _Bin:
    width: int
    rows: int = 0
    members: list[int] = field(default_factory=list)

    def takes(self, rows: int, width: int, budget: int) -> bool:
        would_be_mostly_padding = self.width > 1.5 * width + 8
        return (self.rows + rows) * self.width <= budget and not would_be_mostly_padding


def split(shapes: Sequence[tuple[int, int]], budget: int, at_least: int = 0) -> list[list[int]]:
    """Group positions in `shapes` into micro-batches of at most `budget` tokens, padding included.

    A shape is (rows, width), and a micro-batch costs its rows times its greatest width; what needs no padding has
    the shape (tokens, 1). A shape over the budget goes alone. To reach `at_least` micro-batches the fullest are
    halved, and those that are still missing are empty.
    """
    bins: list[_Bin] = []
    widest_first = sorted(enumerate(shapes), key=lambda item: item[1][::-1], reverse=True)
    for index, (rows, width) in widest_first:
        home = next((one for one in bins if one.takes(rows, width, budget)), None)
        if home is None:
            home = _Bin(width)
            bins.append(home)
        home.members.append(index)
        home.rows += rows
    calls = [one.members for one in bins]
    while len(calls) < at_least:
        fullest = max(calls, key=len, default=[])
        calls.append(fullest[1::2])
        del fullest[1::2]
    return calls
