"""Mega-batches, and their dealing to ranks and micro-batches. Pure: it knows nothing of torch.distributed.

A mega-batch is one optimizer step's examples over all ranks.
"""

import heapq
import itertools
from collections import defaultdict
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
        """Spread the rows that are not text-only: every batch gets one before any gets a second."""
        batch, slot = np.divmod(np.arange(self.n), self.batch_size)
        size = np.minimum(self.batch_size, self.n - batch * self.batch_size)
        scattered = batch * _GOLDEN_RATIO % 1  # so that a last, partial round is spread over the whole epoch
        slots = np.lexsort((scattered, slot / size))
        order[slots] = order[np.argsort(is_text_only[order], kind="stable")]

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


def saving(shared: float) -> float:
    """The cost saved by reusing a prefix of `shared` tokens. Attention still copies its keys and values."""
    return shared * 11 / 12


def shared_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the common prefix of two arrays of token ids."""
    differs = np.flatnonzero(a[: len(b)] != b[: len(a)])
    return int(differs[0]) if len(differs) else min(len(a), len(b))


def _interleaved(costs: np.ndarray, keys: np.ndarray) -> list[int]:
    """Most costly first within each prefix key, with the keys interleaved in proportion to their frequency.

    The first examples go to idle ranks, so each prefix gets a share of the ranks that matches its frequency.
    """
    by_key = np.lexsort((-costs, keys))
    _, starts, counts = np.unique(keys[by_key], return_index=True, return_counts=True)
    turns = np.empty(len(costs))
    turns[by_key] = (np.arange(len(costs)) - starts.repeat(counts)) / counts.repeat(counts)
    return np.lexsort((-costs, turns)).tolist()


_Load = tuple[float, int, int]  # (cost, examples, rank)


def _least_loaded(heap: list[_Load], loads: list[_Load]) -> _Load:
    """Loads only grow, so a stale entry need not be updated until it reaches the top of the heap."""
    while (current := loads[heap[0][2]]) is not heap[0]:
        heapq.heapreplace(heap, current)
    return current


def deal(costs: Sequence[float], ranks: int, prefixes: np.ndarray | None = None) -> list[list[int]]:
    """Each rank's indices into `costs`, balanced greedily: the most costly example goes to the least loaded rank.

    `prefixes` has a row of (key, cost) for each example. An example costs less on a rank that already has its prefix.
    """
    own_costs = np.array(costs, np.float64)
    keys = savings = np.zeros(len(costs))
    if prefixes is not None and ranks > 1:
        if (prefixes == prefixes[:1]).all():  # every rank computes it once, so it favours none
            own_costs -= saving(prefixes[0, 1])
        else:
            keys, savings = prefixes[:, 0], prefixes[:, 1] * saving(1)
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads: list[_Load] = [(0.0, 0, rank) for rank in range(ranks)]
    all_ranks = list(loads)
    holders: dict[float, list[_Load]] = defaultdict(list)  # by key, a heap of the ranks that have the prefix
    order = _interleaved(own_costs, keys)
    for index, cost, key, saved in zip(order, *(x[order].tolist() for x in (own_costs, keys, savings)), strict=True):
        load, count, rank = _least_loaded(all_ranks, loads)
        holder = _least_loaded(holders[key], loads) if saved and holders[key] else None
        if holder and holder[0] - saved <= load:
            load, count, rank = holder
            cost -= saved
        elif saved:
            heapq.heappush(holders[key], loads[rank])
        loads[rank] = (load + cost, count + 1, rank)
        shares[rank].append(index)
    return shares


@dataclass
class _Bin:
    width: int
    rows: float = 0
    saved: float = 0  # by the prefix that its last member shares with the item being placed
    members: list[int] = field(default_factory=list)

    def fits(self, rows: int, width: int, budget: int) -> bool:
        would_be_mostly_padding = self.width > 1.5 * width + 8
        return (self.rows + rows - self.saved) * self.width <= budget and not would_be_mostly_padding


def split(
    shapes: Sequence[tuple[int, int]], budget: int, at_least: int = 0, prefixes: Sequence[np.ndarray] | None = None
) -> list[list[int]]:
    """Bin-pack the indices of `shapes` into micro-batches of at most `budget` tokens, padding included.

    A shape is (rows, width), and a micro-batch costs its rows times its greatest width; what needs no padding has
    the shape (tokens, 1). A shape over the budget goes alone. To reach `at_least` micro-batches the fullest are
    halved, and those that are still missing are empty.

    With `prefixes`, each item's leading token ids, the shapes are (tokens, 1) and a micro-batch pays for a shared
    prefix once. Each item then follows the one with which it shares most.
    """
    if prefixes is None:
        order = sorted(range(len(shapes)), key=lambda index: shapes[index][::-1], reverse=True)  # widest first
    else:
        order = sorted(range(len(shapes)), key=lambda index: prefixes[index].tobytes())
    bins: list[_Bin] = []
    previous = np.arange(0)
    for index in order:
        rows, width = shapes[index]
        candidates = bins
        if prefixes is not None:
            saved = saving(shared_prefix(previous, prefixes[index]))
            previous = prefixes[index]
            for one in bins:  # in sorted order, two items share the minimum over the adjacent pairs between them
                one.saved = min(one.saved, saved)
            candidates = sorted(bins, key=lambda one: -one.saved)
        chosen = next((one for one in candidates if one.fits(rows, width, budget)), None)
        if chosen is None:
            chosen = _Bin(width)
            bins.append(chosen)
        chosen.members.append(index)
        chosen.rows += rows - chosen.saved
        chosen.saved = saving(len(previous))

    calls = [one.members for one in bins]
    while len(calls) < at_least:
        fullest = max(calls, key=len, default=[])
        # Alternate items give halves of equal cost. Items that share a prefix are neighbours, and stay together.
        half = slice(1, None, 2) if prefixes is None else slice((len(fullest) + 1) // 2, None)
        calls.append(fullest[half])
        del fullest[half]
    return calls
