"""The steps of a run, each as this rank's micro-batches."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, runtime_checkable

from engine import log, zero
from engine.batches.pieces import (
    Dealt,
    Encoder,
    EstimatesPrefixes,
    MicroBatch,
    Share,
    T,
    align,
    encode,
    estimate_prefixes,
    examples_of_rank,
    prefetched,
)
from engine.distributed import World, seed_everything
from engine.errors import UserError
from engine.sampler import Sampler, mega_batches
from engine.schedule import Plan

import numpy as np
import torch
from deepspeed import DeepSpeedEngine

_MIN_BUDGET = 16


@dataclass(frozen=True)
class Step(Generic[T]):
    """One update's work on this rank."""

    number: int  # counted from 1
    lr_factor: float
    micro_batches: list[MicroBatch[T]]
    scale: float  # for a rank's summed loss, so that DeepSpeed's mean over ranks is the mega-batch's mean
    counts: Mapping[str, int]  # over all ranks
    weight: float = 1.0  # the loss's denominator: the total weight of all ranks' pieces
    joined: Sequence[object] = ()  # what `join` made of the mega-batch, on every rank


@dataclass
class _MegaBatch:
    number: int
    epoch: int
    indices: list[int]
    examples: dict[int, object]  # those that this rank has read, by their position
    costs: np.ndarray  # until the ranks have summed theirs, zero for the examples that this one has not read
    prefixes: np.ndarray  # likewise
    joined: Sequence[object]


@runtime_checkable
class CutsToBudget(Protocol):
    """An encoder that cuts long examples into pieces of at most `budget` tokens. `repeat_smaller` lowers that."""

    budget: int


class Steps(Generic[T]):
    """The steps after `start`, up to `end` or the plan's last. Iterating is collective.

    `read(index, epoch)` gives an example, and must be a pure function of the two. The global generators are seeded anew
    for each step, so the seed and the step are the whole random state.

    `join` is for a loss that relates a step's examples to each other. Every rank then reads them all, and what `join`
    makes of them, such as their distinct texts, is dealt and encoded instead. It too must be pure.
    """

    def __init__(
        self,
        sampler: Sampler,
        plan: Plan,
        read: Callable[[int, int], object],
        encoder: Encoder[T],
        world: World,
        *,
        budget: int | None,
        seed: int,
        start: int = 0,
        end: int | None = None,
        join: Callable[[list[Any]], Sequence[object]] | None = None,
    ) -> None:
        if budget is None:
            raise UserError("there is no token budget: give --micro-tokens, or call config.resolve first")
        self.sampler = sampler
        self.plan = plan
        self.read = read
        self.join = join
        self.encoder = encoder
        self.world = world
        self.budget = budget
        self.seed = seed
        self.start = start
        self.end = plan.total_steps if end is None else end
        self._retry = False
        if plan.batch_size < world.size and not join:
            idle = world.size - plan.batch_size
            log.warn(f"{idle} of the {world.size} ranks get no example: --batch-size {world.size} would use them all")

    def _read_and_cost(self, numbered: tuple[int, list[int]]) -> _MegaBatch:
        """Each rank reads only every `world.size`th example, and estimates its cost."""
        number, indices = numbered
        epoch = (number - 1) // len(self.sampler)
        joined = self.join([self.read(index, epoch) for index in indices]) if self.join else ()
        count = len(joined or indices)
        positions = range(self.world.rank, count, self.world.size)
        examples = {
            position: joined[position] if joined else self.read(indices[position], epoch) for position in positions
        }
        costs = np.zeros(count)
        costs[positions] = [self.encoder.cost(example) for example in examples.values()]
        prefixes = np.zeros((count, 2))
        prefixes[positions] = estimate_prefixes(self.encoder, examples.values())
        return _MegaBatch(number, epoch, indices, examples, costs, prefixes, joined)

    def _reduce_costs(self, batch: _MegaBatch) -> _MegaBatch:
        checksum = zlib.crc32(np.asarray(batch.indices, dtype=np.int64).tobytes())
        if not self.world.agree(checksum):
            raise UserError(f"the ranks drew different examples for step {batch.number}: give the sampler a fixed seed")
        self.world.reduce(torch.from_numpy(batch.costs))
        if isinstance(self.encoder, EstimatesPrefixes):
            self.world.reduce(torch.from_numpy(batch.prefixes))
        return batch

    def _deal(self, batch: _MegaBatch) -> tuple[_MegaBatch, Dealt]:
        def example_at(position: int) -> object:
            if batch.joined:
                return batch.joined[position]
            return (
                batch.examples[position]
                if position in batch.examples
                else self.read(batch.indices[position], batch.epoch)
            )

        return batch, examples_of_rank(example_at, batch.costs.tolist(), self.encoder, self.world, batch.prefixes)

    def _encode(self, work: tuple[_MegaBatch, Dealt]) -> tuple[_MegaBatch, Share]:
        batch, dealt = work
        return batch, encode(dealt, self.encoder)

    def _step(self, batch: _MegaBatch, share: Share) -> Step[T]:
        micro_batches = align(share, self.budget, self.world)
        own_counts: Counter[str] = Counter()
        for _, piece in share:
            own_counts.update(piece.counts)
        own_weight = sum(piece.weight for _, piece in share)
        # One all-reduce for the weight and the counts.
        totals = self.world.total({"weight": own_weight} | {f"count/{name}": n for name, n in own_counts.items()})
        weight = totals.pop("weight")
        counts = Counter({name.removeprefix("count/"): int(count) for name, count in totals.items() if count})
        scale = self.world.size / weight if weight else 0.0
        seed_everything(self.seed, batch.number, self.world.rank)
        return Step(batch.number, self.plan.lr_factor(batch.number), micro_batches, scale, counts, weight, batch.joined)

    def _after(self, done: int) -> Iterator[Step[T]]:
        # Reading, tokenising and encoding run ahead on a thread each. The collectives stay on this one.
        numbered = enumerate(mega_batches(self.sampler, done, self.end), done + 1)
        costed = map(self._reduce_costs, prefetched(self._read_and_cost, numbered))
        for batch, share in prefetched(self._encode, prefetched(self._deal, costed)):
            yield self._step(batch, share)

    def __iter__(self) -> Iterator[Step[T]]:
        done = self.start
        while done < self.end:
            for step in self._after(done):
                yield step
                if self._retry:
                    self._retry = False
                    break
                done = step.number

    def repeat_smaller(self, engine: DeepSpeedEngine, error: torch.OutOfMemoryError) -> None:
        """After running out of memory: drop the step's gradients, and give it again with half the token budget.

        The gradients come out the same. With several ranks the others are inside a collective, so `error` is raised.
        """
        half = self.budget // 2
        if half < _MIN_BUDGET:
            raise error
        if self.world.size > 1:
            error.add_note(f"run the same command with --micro-tokens {half}")
            raise error
        log.warn(f"out of memory at {self.budget} tokens a micro-batch: going on with --micro-tokens {half}")
        zero.drop_gradients(engine)
        self.budget = half
        if isinstance(self.encoder, CutsToBudget):
            self.encoder.budget = half
        self._retry = True
