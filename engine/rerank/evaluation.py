"""Scores for whole sets, sharded over the ranks, and ranking metrics from them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from subprocess import SubprocessError
from types import SimpleNamespace
from typing import Any

from engine import batches, log
from engine.distributed import World
from engine.errors import UserError
from engine.rerank.groups import Group

import ir_measures
import numpy as np

MEASURES = ("nDCG@10", "RR@10", "AP")


def score(
    model: Any, groups: Sequence[Group], world: World, check: Callable[[], None] = lambda: None, listwise: int = 0
) -> Iterator[tuple[Group, list[float]]]:
    """Each group with its scores, in order and on every rank. `model` is a scorer, or the engine around one.

    With `listwise`, that many of the best candidates are then put in order by one listwise prompt.
    """
    scorer = getattr(model, "module", model)
    builder, counts = scorer.builder, Counter[str]()

    def forward(batch: batches.MicroBatch) -> Iterator[Any]:
        scores = model(**scorer.collate(batch)).cpu().split([piece.data.size for piece in batch.pieces])
        return ((part.tolist(), piece.counts) for part, piece in zip(scores, batch.pieces, strict=True))

    def run(examples: Sequence[Group], encoder: Any) -> Iterator[tuple[Group, list[float]]]:
        for group, results in batches.predict(model, examples, encoder, forward, builder.budget, world, check):
            counts.update(sum((Counter(part) for _, part in results), Counter()))
            yield group, [value for part, _ in results for value in part]

    scored = ((group, scores[: len(group.docs)]) for group, scores in run(groups, builder))
    if listwise:
        first = [scores for _, scores in scored]
        lister = SimpleNamespace(
            cost=builder.cost, encode=lambda group: [builder.listed(group)] if group.listed else builder.encode(group)
        )
        scored = (
            (g, _merged(first[at], g.listed, logits))
            for at, (g, logits) in enumerate(run(_Listed(groups, first, listwise), lister))
        )
    yield from scored
    if counts["tokens cut"]:
        log.warn_once(
            f"scoring cut {counts['tokens cut']:,} tokens from {counts['sequences cut']:,} of {counts['pairs']:,} pairs"
        )


class _Listed(Sequence[Group]):
    """The groups, each with its best candidates listed."""

    def __init__(self, groups: Sequence[Group], scores: list[list[float]], count: int) -> None:
        self.groups, self.scores, self.size = groups, scores, count

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, at: Any) -> Any:
        return replace(
            self.groups[at], listed=np.argsort(np.negative(self.scores[at]), kind="stable")[: self.size].tolist()
        )


def _merged(scores: list[float], listed: Sequence[int], logits: list[float]) -> list[float]:
    """The listed candidates stay above the rest, in the prompt's order."""
    merged = list(scores)
    for at, logit in zip(listed, logits, strict=False):
        merged[at] = max(scores) + 1 + logit - min(logits)
    return merged


class Metrics:
    """Means over the queries that have a positive. Ties count against the relevant document."""

    def __init__(self, measures: Sequence[str] = MEASURES) -> None:
        try:
            self.measures = {name: ir_measures.parse_measure(name) for name in measures}
            ir_measures.calc_aggregate(self.measures.values(), {"q": {"0": 1}}, {"q": {"0": 1.0}})
        except (ValueError, NameError, AssertionError, OSError, SubprocessError) as error:
            raise UserError(f"--metrics: {str(error).splitlines()[0]}") from None
        self.counts = Counter({"queries": 0, "without_positive": 0, "with_ties": 0, "missed_positives": 0})
        self.sums, self.varied, self.ranked = dict.fromkeys(self.measures.values(), 0.0), False, False

    def add(self, group: Group, scores: Sequence[float]) -> None:
        if not all(map(math.isfinite, scores)):
            raise UserError("the model gives scores that are not finite: lower --lr, or use --precision fp32")
        self.ranked |= len(scores) > 1
        self.varied |= len(scores) > 1 and max(scores) - min(scores) > 1e-5
        grades = group.grades
        if not any(grades):
            self.counts["without_positive"] += 1
            return
        self.counts.update(queries=1, with_ties=int(len(set(scores)) < len(scores)), missed_positives=len(group.missed))
        qrels = {str(at): grade for at, grade in enumerate(grades)}
        order = sorted(range(len(scores)), key=lambda at: (-scores[at], grades[at]))
        if order:
            run = {str(at): -float(rank) for rank, at in enumerate(order)}
            for found in ir_measures.iter_calc(self.measures.values(), {"q": qrels}, {"q": run}):
                self.sums[found.measure] += found.value

    def result(self, name: str) -> dict[str, float]:
        if self.ranked and not self.varied:
            log.warn(f"{name}: every candidate of a query has the same score: the model may have collapsed")
        if left_out := self.counts["without_positive"]:
            log.warn_once(f"{name}: {left_out:,} queries have no positive, and are left out of the metrics")
        count = self.counts["queries"]
        return {key: self.sums[measure] / count for key, measure in self.measures.items()} if count else {}


def evaluate(engine: Any, dev: Mapping[str, Sequence[Group]], cfg: Any, world: World, check: Any) -> dict[str, float]:
    """`NAME/MEASURE` for every dev set."""
    values: dict[str, float] = {}
    for name, groups in dev.items():
        metrics = Metrics(cfg.metrics)
        for group, scores in score(engine, groups, world, check, cfg.score_listwise):
            metrics.add(group, scores)
        if not metrics.counts["queries"]:
            raise UserError(f"--dev {name}: no query has a positive")
        values |= {f"{name}/{key}": log.HigherIsBetter(value) for key, value in metrics.result(name).items()}
    return values
