"""The loss on dev sets."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from engine import batches, log
from engine.distributed import World
from engine.errors import UserError
from engine.sft.encoder import Encoder, LabelledSequence
from engine.sft.rows import Row

from torch import nn

T = TypeVar("T")


def evaluate(
    model: nn.Module,
    dev: Mapping[str, Sequence[Row]],
    encoder: Encoder,
    budget: int | None,
    world: World,
    check: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Collective. The weighted mean loss over each set's target tokens, and its perplexity.

    `model` is a `TokenLosses` or the engine around one. `budget` and `check` are those of `batches.predict`.
    """

    def piece_losses(batch: batches.MicroBatch[list[LabelledSequence]]) -> list[float]:
        inputs, weights = encoder.collate(batch)
        sizes = [sum(len(sequence.targets) for sequence in piece.data) for piece in batch.pieces]
        return [float(own.sum()) for own in (model(**inputs) * weights).cpu().split(sizes)]

    return mean_losses(model, dev, encoder, piece_losses, budget, world, check)


def mean_losses(
    model: nn.Module,
    dev: Mapping[str, Sequence[Row]],
    encoder: batches.Encoder[T],
    piece_losses: Callable[[batches.MicroBatch[T]], list[float]],
    budget: int | None,
    world: World,
    check: Callable[[], None],
) -> dict[str, float]:
    """Collective. `evaluate` for any loss: `piece_losses` gives the sum for each piece of a micro-batch."""

    def forward(batch: batches.MicroBatch[T]) -> Iterator[dict[str, float]]:
        for piece, loss in zip(batch.pieces, piece_losses(batch), strict=True):
            yield {"loss": loss, "weight": piece.weight, **piece.counts}

    if budget is None:
        raise ValueError("the token budget is not set: call config.resolve first")
    scores: dict[str, float] = {}
    for name, rows in dev.items():
        total = Counter[str]()
        row_losses = []
        for _, results in batches.predict(model, rows, encoder, forward, budget, world, check):
            for result in results:
                total.update(result)
            row_losses.append(sum(result["loss"] for result in results))
        if not total["weight"]:
            raise UserError(f"--dev {name}: every row is cut to nothing: raise --max-length")
        if total["rows cut"]:
            cut = f"{total['rows cut']:,} rows are cut, {total['rows cut to nothing']:,} of them to nothing"
            log.warn_once(f"{name}: {cut}")
        mean_weight = total["weight"] / len(row_losses)
        loss = log.LowerIsBetter.mean_of(summed / mean_weight for summed in row_losses)
        scores[f"{name}/loss"] = loss
        scores[f"{name}/perplexity"] = log.LowerIsBetter(math.exp(min(loss, 700)))  # more would overflow
    return scores
