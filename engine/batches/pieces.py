"""Pieces, and their arrangement into micro-batches that match every other rank's."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from engine import sampler
from engine.distributed import World

import numpy as np

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Piece(Generic[T]):
    """An encoded example, or a part of one, that goes through the model in one call."""

    data: T
    shape: tuple[int, int]  # (rows, width); see sampler.split
    weight: float = 1  # its share of the loss's denominator; 0 for filler
    needs: frozenset[str] = frozenset()  # optional paths through the model, which all ranks must then take
    counts: Mapping[str, int] = field(default_factory=dict)  # summed into the log: "tokens", and what was cut
    # The token ids with which all its sequences start, if the model computes a shared prefix once per micro-batch.
    prefix: np.ndarray | None = field(default=None, compare=False)


class Encoder(Protocol[T]):
    """Turns examples into pieces. It runs on a thread, and must not use the global random generators."""

    def cost(self, example: Any) -> float:
        """An estimate of the tokens, made without tokenising."""

    def encode(self, example: Any) -> list[Piece[T]]:
        """One piece or more."""


@runtime_checkable
class Prefetches(Protocol):
    """An encoder that can tokenise many examples at once, on all the rank's cores."""

    def prefetch(self, examples: Sequence[Any]) -> None:
        """Prepare for `encode` of these. It runs on a thread of its own, and changes no result."""


class PrefixEstimate(NamedTuple):
    """The start of an example that others may share, such as a system prompt, before it is tokenised."""

    key: int  # below 2^53, and the same for the same text
    cost: float  # the part of the example's cost that is for the prefix


@runtime_checkable
class EstimatesPrefixes(Protocol):
    """An encoder with this method gets examples that share a prefix dealt to the same rank."""

    def estimate_prefix(self, example: Any) -> PrefixEstimate:
        """Made without tokenising."""


def estimate_prefixes(encoder: object, examples: Collection[object]) -> np.ndarray:
    """[examples, 2]: each one's `PrefixEstimate`, or zeros if the encoder gives none."""
    if not isinstance(encoder, EstimatesPrefixes):
        return np.zeros((len(examples), 2))
    return np.array([encoder.estimate_prefix(example) for example in examples], np.float64).reshape(-1, 2)


@dataclass(frozen=True)
class MicroBatch(Generic[T]):
    """What one forward call takes."""

    pieces: list[Piece[T]]
    needs: frozenset[str]  # the union over all ranks' pieces in this forward call
    owners: list[int | None]  # each piece's example, by its position in the mega-batch; None for filler


class Owned(NamedTuple):
    """A piece, and the position in the mega-batch of the example that it is from."""

    owner: int | None
    piece: Piece[Any]


Share = list[Owned]  # the pieces that one rank was dealt


def _filler(piece: Piece[T]) -> Owned:
    return Owned(None, replace(piece, weight=0, counts={}))


Dealt = list[tuple[int | None, object]]  # a rank's (position in the mega-batch, example); None for filler


def examples_of_rank(
    example_at: Callable[[int], object],
    costs: Sequence[float],
    encoder: Encoder[T],
    world: World,
    prefixes: np.ndarray | None = None,
) -> Dealt:
    """This rank's examples, dealt by their costs and prefetched. With none, it takes the cheapest as filler."""
    positions = sampler.deal(costs, world.size, prefixes)[world.rank]
    dealt: Dealt = [(position, example_at(position)) for position in positions]
    if isinstance(encoder, Prefetches):
        encoder.prefetch([example for _, example in dealt])
    return dealt or [(None, example_at(costs.index(min(costs))))]


def encode(dealt: Dealt, encoder: Encoder[T]) -> Share:
    """The pieces of a rank's examples."""
    share = [Owned(position, piece) for position, example in dealt for piece in encoder.encode(example)]
    return [_filler(share[0].piece)] if share[0].owner is None else share


def _needs(call: Share) -> set[str]:
    return {need for owned in call for need in owned.piece.needs}


def _filler_cost(piece: Piece[T]) -> tuple[int, int]:
    rows, width = piece.shape
    return len(piece.needs), rows * width


def _split(share: Share, budget: int, at_least: int = 0) -> list[list[int]]:
    """Each micro-batch's positions in `share`, in order."""
    shapes = [piece.shape for _, piece in share]
    prefixes = [piece.prefix for _, piece in share if piece.prefix is not None]
    if len(prefixes) < len(share):
        return [sorted(members) for members in sampler.split(shapes, budget, at_least)]
    return sampler.split([(rows * width, 1) for rows, width in shapes], budget, at_least, prefixes)


def align(share: Share, budget: int, world: World) -> list[MicroBatch[Any]]:
    """Collective. This rank's micro-batches: as many as the busiest rank has, each with all ranks' needs."""
    count = int(world.greatest(len(_split(share, budget))))
    filler = _filler(min((owned.piece for owned in share), key=_filler_cost))
    calls = [[share[at] for at in members] or [filler] for members in _split(share, budget, count)]
    # Line up calls with the same needs across ranks, so that few run an optional path only to match a collective.
    calls.sort(key=lambda call: -len(_needs(call)))
    needs: list[set[str]] = [set() for _ in calls]
    for name in world.total({f"{at} {need}": 1 for at, call in enumerate(calls) for need in _needs(call)}):
        at, need = name.split(" ", 1)
        needs[int(at)].add(need)
    return [
        MicroBatch([owned.piece for owned in call], frozenset(shared), [owned.owner for owned in call])
        for call, shared in zip(calls, needs, strict=True)
    ]


def prefetched(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` that prefetches the next result on a thread. `items` is iterated on the caller's thread."""
    with ThreadPoolExecutor(1) as thread:
        coming = None
        for item in items:
            ready = coming
            coming = thread.submit(work, item)
            if ready is not None:
                yield ready.result()
        if coming is not None:
            yield coming.result()
