"""The engine's own work for a step as the ranks grow: rank 0 of a job that torch's fake process group simulates.

It counts drawing, dealing, aligning the calls, logging and the check for a stop. No model runs and no byte travels.
"""

import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common
from engine import distributed, log, schedule
from engine.batches import Piece, Steps
from engine.distributed import StopRequests, World
from engine.sampler import MegaBatchSampler

import numpy as np
import torch
import torch.distributed as dist
import tyro
from torch.testing._internal.distributed.fake_pg import FakeStore

_LENGTHS = np.random.default_rng(0).integers(50, 2000, 1 << 20)  # tokens of each example


@dataclass(frozen=True)
class Config:
    """The sizes to simulate."""

    ranks: tuple[int, ...] = (8, 128, 1024)
    examples_a_rank: int = 16
    steps: int = 30


class _Lengths:
    """An encoder whose examples are their own lengths. One in eight needs an optional path, as a picture does."""

    def cost(self, example: int) -> float:
        return example

    def encode(self, example: int) -> list[Piece[None]]:
        needs = frozenset({"pictures"} if example % 8 == 0 else ())
        return [Piece(None, (example, 1), needs=needs, counts={"tokens": example})]


class _WithOthersCosts(World):
    """A fake all-reduce adds nothing, so the costs that the other ranks would have weighed are made up."""

    def reduce(self, numbers: torch.Tensor, how: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> torch.Tensor:
        if numbers.ndim == 1 and len(numbers) >= self.size:
            numbers.copy_(torch.from_numpy(_LENGTHS[: len(numbers)]))
        return super().reduce(numbers, how)


def simulate(ranks: int, cfg: Config) -> dict[str, float]:
    """A step's milliseconds, on the clock and of the processor over all threads."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    world = _WithOthersCosts(**vars(distributed.current()))
    plan = schedule.Plan(len(_LENGTHS), ranks * cfg.examples_a_rank, cfg.steps + 3)
    sampler = MegaBatchSampler(plan.n, plan.batch_size)
    steps = Steps(sampler, plan, lambda index, epoch: int(_LENGTHS[index]), _Lengths(), world, budget=4096, seed=0)
    marks = []
    with (
        tempfile.TemporaryDirectory() as folder,
        log.Metrics(log.History(Path(folder), plan.total_steps), world) as metrics,
        StopRequests(world, None) as stop,
    ):
        for step in steps:
            for _ in step.micro_batches:
                metrics.add(loss=torch.ones(()))
            metrics.log(step.number, step.counts, lr=step.lr_factor)
            stop.check()
            marks.append(np.array([time.perf_counter(), time.process_time()]))
    # The last two steps have no later one to prepare.
    clock, processor = 1e3 * (marks[cfg.steps] - marks[0]) / cfg.steps
    return {"ranks": ranks, "examples a step": plan.batch_size, "ms a step": clock, "CPU ms a step": processor}


def main(cfg: Config) -> None:
    """Each size in a fresh process."""
    common.report("many_ranks", [common.run(simulate, ranks, cfg, join=False) for ranks in cfg.ranks])


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
