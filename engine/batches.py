"""From examples to this rank's micro-batches, in step with every other rank."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from engine import log, sampler
from engine.distributed import World, seed_everything
from engine.schedule import Plan

import torch


@dataclass(frozen=True)
class Piece:
    """An encoded example, or a part of one, that goes through the model in one call."""

    data: Any
    shape: tuple[int, int]  # see sampler.split
    weight: float = 1  # its share of the loss's denominator; 0 for filler
    needs: frozenset[str] = frozenset()  # optional paths through the model, which all ranks must then take
    counts: Mapping[str, int] = field(default_factory=dict)  # summed into the log: "tokens", and what was cut


class Encoder(Protocol):
    def cost(self, example: Any) -> float:
        """An estimate of the tokens, made without tokenising."""

    def encode(self, example: Any) -> list[Piece]: ...


@dataclass(frozen=True)
class MicroBatch:
    pieces: list[Piece]
    needs: frozenset[str]  # of this call on any rank
    owners: list[int | None]  # each piece's example, by its place in the mega-batch; None for filler


@dataclass(frozen=True)
class Step:
    number: int  # counted from 1
    lr_factor: float
    micro_batches: list[MicroBatch]
    scale: float  # times a rank's summed loss gives, once DeepSpeed averages the ranks, the mega-batch's mean
    counts: Mapping[str, int]


Share = list[tuple[int | None, Piece]]


def _filler(piece: Piece) -> Piece:
    return replace(piece, weight=0, counts={})


def _encode_share(examples: Sequence[Any], encoder: Encoder, world: World) -> Share:
    costs = [encoder.cost(example) for example in examples]
    mine = sampler.deal(costs, world.size)[world.rank]
    share: Share = [(index, piece) for index in mine for piece in encoder.encode(examples[index])]
    return share or [(None, _filler(encoder.encode(examples[costs.index(min(costs))])[0]))]


def _arrange(share: Share, budget: int, count: int) -> list[Share]:
    cheapest = min((piece for _, piece in share), key=lambda piece: (len(piece.needs), piece.shape[0] * piece.shape[1]))
    bins = sampler.split([piece.shape for _, piece in share], budget, count)
    calls: list[Share] = [[share[i] for i in sorted(members)] or [(None, _filler(cheapest))] for members in bins]
    # Calls with the same needs then meet across ranks, so that few take a path only to keep the others company.
    return sorted(calls, key=lambda call: -len(frozenset().union(*(piece.needs for _, piece in call))))


def _align(share: Share, budget: int, world: World) -> tuple[list[MicroBatch], list[Piece]]:
    """This rank's micro-batches, and an outline of all ranks' pieces. One collective, on the host."""
    outlines = world.gather([(owner, replace(piece, data=None)) for owner, piece in share])
    count = max(len(sampler.split([piece.shape for _, piece in outline], budget)) for outline in outlines)
    everyone = [_arrange(outline, budget, count) for outline in outlines]
    batches = []
    for at, call in enumerate(_arrange(share, budget, count)):
        needs = frozenset().union(*(piece.needs for calls in everyone for _, piece in calls[at]))
        batches.append(MicroBatch([piece for _, piece in call], needs, [owner for owner, _ in call]))
    return batches, [piece for outline in outlines for _, piece in outline]


def _ahead(items: Iterator[Any]) -> Iterator[Any]:
    """Make each item on a thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, items, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item


def steps(
    plan: Plan,
    read: Callable[[int, int], Any],
    encoder: Encoder,
    cfg: Any,
    world: World,
    start: int = 0,
    is_text_only: Any = None,
) -> Iterator[Step]:
    """The steps after `start`. `read(index, epoch)` gives an example, and must be a pure function of the two.

    The global generators are seeded anew for each step, so the seed and the step are the whole random state.
    """
    order = sampler.MegaBatchSampler(plan.n, plan.batch_size, cfg.seed, is_text_only)

    def shares() -> Iterator[Share]:
        first, skip = divmod(start, len(order))
        for epoch in itertools.count(first):
            order.set_epoch(epoch)
            for indices in itertools.islice(order, skip if epoch == first else 0, None):
                yield _encode_share([read(index, epoch) for index in indices], encoder, world)

    for number, share in enumerate(_ahead(itertools.islice(shares(), plan.total_steps - start)), start + 1):
        batches, pieces = _align(share, cfg.micro_tokens, world)
        weight, counts = sum(piece.weight for piece in pieces), sum((Counter(p.counts) for p in pieces), Counter())
        seed_everything(cfg.seed, number, world.rank)
        yield Step(number, plan.lr_factor(number), batches, world.size / weight if weight else 0.0, counts)


def predict(
    model: torch.nn.Module,
    examples: Sequence[Any],
    encoder: Encoder,
    forward: Callable[[MicroBatch], Iterable[Any]],
    budget: int,
    world: World,
    check: Callable[[], None] = lambda: None,
) -> Iterator[tuple[Any, list[Any]]]:
    """Each example with the results of its pieces, in order and on every rank; each is computed once, on one rank.

    `forward` gives one result for each piece of a micro-batch. `check` is called between chunks, and may stop.
    """

    def chunks() -> Iterator[tuple[list[Any], Share]]:
        chunk, cost = [], 0.0
        for index in range(len(examples)):
            chunk.append(examples[index])
            cost += encoder.cost(chunk[-1])
            if index == len(examples) - 1 or (cost >= 8 * budget * world.size and len(chunk) >= world.size):
                yield chunk, _encode_share(chunk, encoder, world)
                chunk, cost = [], 0.0

    was_training = model.training
    model.eval()
    with closing(log.Progress("evaluating", len(examples))) as progress:
        for chunk, share in _ahead(chunks()):
            check()
            place = {id(piece): at for at, (_, piece) in enumerate(share)}
            found = []
            with torch.no_grad():  # not inference_mode, after which a ZeRO-3 step raises
                for batch in _align(share, budget, world)[0]:
                    outputs = zip(batch.owners, batch.pieces, forward(batch), strict=True)
                    found += [(owner, place[id(piece)], out) for owner, piece, out in outputs if owner is not None]
            results: list[list[Any]] = [[] for _ in chunk]
            for owner, _, out in sorted(itertools.chain(*world.gather(found)), key=lambda entry: entry[:2]):
                results[owner].append(out)
            progress.advance(len(chunk))
            yield from zip(chunk, results, strict=True)
    model.train(was_training)
