"""What `engine.batches` had."""

from collections.abc import Callable, Iterator
from typing import Any

from engine.batches import Encoder, Step, Steps
from engine.config import Options
from engine.distributed import World
from engine.sampler import MegaBatchSampler
from engine.schedule import Plan

from numpy.typing import ArrayLike

__all__ = ["steps"]


def steps(
    plan: Plan,
    read: Callable[[int, int], object],
    encoder: Encoder[Any],
    cfg: Options,
    world: World,
    start: int = 0,
    is_text_only: ArrayLike | None = None,
) -> Iterator[Step[Any]]:
    """`Steps` over the usual sampler."""
    sampler = MegaBatchSampler(plan.n, plan.batch_size, cfg.seed, is_text_only)
    yield from Steps(sampler, plan, read, encoder, world, budget=cfg.micro_tokens, seed=cfg.seed, start=start)
