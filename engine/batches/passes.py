"""GradCache: two passes over a step's micro-batches, for a loss that needs the outputs of several at once.

The first pass keeps no graph, and so no activations. The loss is taken over its outputs. The second pass makes each
call again with a graph, and back-propagates through that one call alone. The gradient is exact if both passes give the
same outputs, so each call has a seed of its own, from which both draw their dropout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from engine.batches.pieces import MicroBatch, R, T
from engine.distributed import seed_torch

import torch


@dataclass(frozen=True)
class Call(Generic[T]):
    """A micro-batch that gives the same output each time that it goes through the model. Under ZeRO-3 that is
    collective: all ranks make as many calls in each pass."""

    batch: MicroBatch[T]
    seed: int

    def without_graph(self, forward: Callable[[MicroBatch[T]], R]) -> R:
        """The first pass: what `forward` gives, under the dropout that the call will train with."""
        self.rewind()
        with torch.no_grad():  # not inference_mode, after which a ZeRO-3 step raises
            return forward(self.batch)

    def with_graph(self, forward: Callable[[MicroBatch[T]], R]) -> R:
        """The second pass: the same again, to be back-propagated."""
        self.rewind()
        return forward(self.batch)

    def rewind(self) -> None:
        """Reset torch's generators to this call's seed, for a loop that calls the model itself."""
        seed_torch(self.seed)


def repeatable(micro_batches: Sequence[MicroBatch[T]]) -> list[Call[T]]:
    """A call for each micro-batch. The seeds come from torch's generator, which `Steps` seeds for each step."""
    seeds = torch.randint(1 << 62, (len(micro_batches),), device="cpu").tolist()
    return [Call(batch, seed) for batch, seed in zip(micro_batches, seeds, strict=True)]
