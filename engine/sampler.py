"""Mega-batches, and their dealing to ranks and micro-batches. Pure: it knows nothing of torch.distributed."""

from collections.abc import Iterator, Sequence

from engine.schedule import steps_per_epoch

import numpy as np
from numpy.typing import ArrayLike


class MegaBatchSampler:
    """Yields the indices of each optimizer step's examples, over all ranks. A short last batch stays last.

    With `is_text_only`, the other rows are spread evenly: no mega-batch lacks one while there are enough.
    """

    def __init__(self, n: int, batch_size: int, seed: int = 0, is_text_only: ArrayLike | None = None) -> None:
        if n < 0 or batch_size < 1:
            raise ValueError(f"need n >= 0 and batch_size >= 1, got {n} and {batch_size}")
        self.n, self.batch_size, self.seed, self.epoch = n, batch_size, seed, 0
        self.is_text_only = None if is_text_only is None else np.asarray(is_text_only, dtype=bool)
        if self.is_text_only is not None and self.is_text_only.shape != (n,):
            raise ValueError(f"is_text_only needs one flag for each of the {n} rows")

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return steps_per_epoch(self.n, self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.n)
        if self.is_text_only is not None and 0 < self.is_text_only.sum() < self.n:
            batch, seat = np.divmod(np.arange(self.n), self.batch_size)
            size = np.minimum(self.batch_size, self.n - batch * self.batch_size)
            # Every batch's first seat is filled before any second one. Multiples of the golden ratio
            # scatter a part-filled round over the whole epoch.
            seats = np.lexsort((batch * 0.6180339887 % 1, seat / size))
            order[seats] = order[np.argsort(self.is_text_only[order], kind="stable")]
        for start in range(0, self.n, self.batch_size):
            yield order[start : start + self.batch_size].tolist()


def deal(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Share out positions in `costs`, dearest first to the idlest rank, so that the ranks finish together."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        rank = min(range(ranks), key=lambda r: (loads[r], len(shares[r])))
        shares[rank].append(index)
        loads[rank] += costs[index]
    return shares


def split(shapes: Sequence[tuple[int, int]], budget: int, at_least: int = 0) -> list[list[int]]:
    """Group positions in `shapes` into micro-batches of at most `budget` tokens, padding included.

    A shape is (rows, width), and a micro-batch costs its rows times its greatest width; what needs no padding has
    the shape (tokens, 1). A shape over the budget goes alone. To reach `at_least` micro-batches the fullest are
    halved, and those that are still missing are empty.
    """
    bins: list[list[int]] = []
    rows: list[int] = []
    for index in sorted(range(len(shapes)), key=lambda i: (-shapes[i][1], -shapes[i][0])):
        height, width = shapes[index]
        for at, members in enumerate(bins):
            widest = shapes[members[0]][1]
            if (rows[at] + height) * widest <= budget and widest <= 1.5 * width + 8:  # else mostly padding
                members.append(index)
                rows[at] += height
                break
        else:
            bins.append([index])
            rows.append(height)
    while len(bins) < at_least:
        fullest = max(bins, key=len, default=[])
        bins.append(fullest[1::2])
        del fullest[1::2]
    return bins
