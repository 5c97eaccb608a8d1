"""Running a model over a whole set, with each example computed once, on one rank."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeVar

from engine import log
from engine.batches.pieces import (
    Dealt,
    Encoder,
    MicroBatch,
    R,
    Share,
    T,
    align,
    encode,
    estimate_prefixes,
    examples_of_rank,
    prefetched,
)
from engine.distributed import World

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

E = TypeVar("E")
_CALLS_PER_CHUNK = 8  # roughly, on each rank; a stop is checked for between chunks


class _Chunk(NamedTuple):
    examples: list[object]
    costs: list[float]


def _chunks(examples: Sequence[object], encoder: Encoder[T], budget: int, ranks: int) -> Iterator[_Chunk]:
    chunk = _Chunk([], [])
    cost = 0.0
    for index in range(len(examples)):
        chunk.examples.append(examples[index])
        chunk.costs.append(encoder.cost(chunk.examples[-1]))
        cost += chunk.costs[-1]
        if cost >= _CALLS_PER_CHUNK * budget * ranks and len(chunk.examples) >= ranks:
            yield chunk
            chunk = _Chunk([], [])
            cost = 0.0
    if chunk.examples:
        yield chunk


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Restore each module's train or eval mode after the block, so that a frozen teacher stays in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, was_training in modes:  # parents first, since `train` sets their children too
            if module.training != was_training:
                module.train(was_training)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no graph, and no cuDNN attention, which plans anew for each shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with keeping_modes(model), sdpa_kernel(kernels), torch.no_grad():  # after inference_mode a ZeRO-3 step raises
        model.eval()
        yield


def predict_shares(
    model: nn.Module,
    examples: Sequence[E],
    encoder: Encoder[T],
    forward: Callable[[MicroBatch[T]], Iterable[R]],
    budget: int,
    world: World,
    check: Callable[[], None] = lambda: None,
    label: str = "evaluating",
) -> Generator[tuple[list[E], list[tuple[int, R]]], None, None]:
    """Collective. `predict` for results that stay on their rank.

    It yields each chunk of examples, with this rank's (position in the chunk, result) pairs.
    """

    def dealt(chunk: _Chunk) -> tuple[list, Dealt]:
        prefixes = estimate_prefixes(encoder, chunk.examples)
        return chunk.examples, examples_of_rank(chunk.examples.__getitem__, chunk.costs, encoder, world, prefixes)

    def encoded(work: tuple[list, Dealt]) -> tuple[list, Share]:
        return work[0], encode(work[1], encoder)

    def compute(share: Share) -> list[tuple[int, R]]:
        """This rank's results with their owners, in the order in which the pieces were made."""
        results = {}
        with evaluating(model):
            for batch in align(share, budget, world):
                for piece, result in zip(batch.pieces, forward(batch), strict=True):
                    results[id(piece)] = result
        return [(owner, results[id(piece)]) for owner, piece in share if owner is not None]

    with closing(log.Progress(label, len(examples))) as progress:
        for chunk, share in prefetched(encoded, prefetched(dealt, _chunks(examples, encoder, budget, world.size))):
            check()
            own = compute(share)
            progress.advance(len(chunk))
            yield chunk, own


def predict(
    model: nn.Module,
    examples: Sequence[E],
    encoder: Encoder[T],
    forward: Callable[[MicroBatch[T]], Iterable[R]],
    budget: int,
    world: World,
    check: Callable[[], None] = lambda: None,
) -> Iterator[tuple[E, list[R]]]:
    """Collective. Each example with the results of its pieces, in order and on every rank.

    `forward` gives one result for each piece of a micro-batch. `check` is called between chunks, and may stop.
    """
    with closing(predict_shares(model, examples, encoder, forward, budget, world, check)) as shares:
        for chunk, own in shares:
            results: list[list[R]] = [[] for _ in chunk]
            for owner, result in itertools.chain.from_iterable(world.gather(own)):
                results[owner].append(result)
            yield from zip(chunk, results, strict=True)
