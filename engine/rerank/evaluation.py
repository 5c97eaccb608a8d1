"""Scores for whole sets, sharded over the ranks, and ranking metrics from them."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from subprocess import SubprocessError
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from engine import batches, log
from engine.batches import MicroBatch, Piece
from engine.distributed import World
from engine.errors import UserError
from engine.rerank.inputs import InputBuilder, Part
from engine.rerank.scorers import Scorer
from engine.rerank.training import by_piece
from engine.retrieval import trec
from engine.retrieval.groups import Group
from engine.retrieval.judgements import trec_order

import ir_measures
import numpy as np
from torch import nn

if TYPE_CHECKING:
    from engine.rerank.options import Reranking

MEASURES = ("nDCG@10", "RR@10", "AP")
RETRIEVER = "the retriever's order"  # the name of that baseline
Scored = Generator[tuple[Group, list[float]], None, None]
_TURNS: WeakKeyDictionary[nn.Module, threading.Lock] = WeakKeyDictionary()  # a lock for each scorer in use


def score(
    model: nn.Module,
    groups: Sequence[Group],
    world: World,
    check: Callable[[], None] = lambda: None,
    listwise: int = 0,
) -> Iterator[tuple[Group, list[float]]]:
    """Collective. Each group with its scores, in order and on every rank. `model` is a scorer, or its engine.

    With `listwise`, that many of the best candidates are then put in order by one listwise prompt.
    In a world of one rank, several threads may score with one model: they take turns.
    """
    scoring = _Scoring(model, world, check)
    scored = scoring.by_pairs(groups)
    if listwise:
        scored = scoring.by_lists(groups, scored, listwise)
    turn = _TURNS.setdefault(scoring.scorer, threading.Lock())
    while True:
        with turn:  # never held across the yield, as a caller may read no further
            result = next(scored, None)
        if result is None:
            return
        yield result


class _Scoring:
    """The two ways to score a set with one model."""

    def __init__(self, model: nn.Module, world: World, check: Callable[[], None]) -> None:
        self.model = model
        self.scorer = cast(Scorer, getattr(model, "module", model))
        self.builder = self.scorer.builder
        self.world = world
        self.check = check

    def by_pairs(self, groups: Sequence[Group]) -> Scored:
        """A score for each pair of a query and a candidate."""
        counts = Counter[str]()
        for group, scores in self._predict(groups, self.builder, counts):
            yield group, scores[: len(group.docs)]
        self._tell_of_cuts(counts, f"{counts['pairs']:,} pairs of a query and a document")

    def by_lists(self, groups: Sequence[Group], by_pairs: Scored, size: int) -> Scored:
        """Those scores, with the `size` best of each group put in order by one prompt."""
        first = [scores for _, scores in by_pairs]
        counts = Counter[str]()
        listed = self._predict(_Listed(groups, first, size), _ListEncoder(self.builder), counts)
        for (group, logits), scores in zip(listed, first, strict=True):
            yield group, _merged(scores, group.listed, logits)
        self._tell_of_cuts(counts, f"{len(groups):,} listwise prompts")

    def _forward(self, batch: MicroBatch[Part]) -> list[tuple[list[float], Mapping[str, int]]]:
        scores = self.model(**self.scorer.collate(batch)).cpu()
        return [(own.tolist(), piece.counts) for piece, own in by_piece(batch, scores)]

    def _predict(self, groups: Sequence[Group], encoder: batches.Encoder[Part], counts: Counter[str]) -> Scored:
        """Adds what the encoder has counted, on all ranks, to `counts`."""
        budget = self.builder.budget
        for group, pieces in batches.predict(
            self.model, groups, encoder, self._forward, budget, self.world, self.check
        ):
            scores = []
            for own_scores, own_counts in pieces:
                scores += own_scores
                if group.docs:  # else the piece is a stand-in
                    counts.update(own_counts)
            yield group, scores

    def _tell_of_cuts(self, counts: Counter[str], among: str) -> None:
        if counts["tokens cut"]:
            spec = self.builder.spec
            query_limit = f", of which a query may take {self.builder.query_cap}" if spec.caps_every_query else ""
            log.warn_once(
                f"scoring cut {counts['sequences cut']:,} of {among}, by {counts['tokens cut']:,} tokens in all: "
                f"--max-length is {spec.max_length}{query_limit}"
            )


@dataclass(frozen=True)
class _ListEncoder:
    """Encodes a group's listwise prompt, and none of its pairs."""

    builder: InputBuilder

    def cost(self, group: Group) -> float:
        return self.builder.cost(group)

    def encode(self, group: Group) -> list[Piece[Part]]:
        if not group.listed:  # it has no candidates
            return self.builder.encode(group)
        return [self.builder.listed(group)]


@dataclass(frozen=True)
class _Listed(Sequence[Group]):
    """The groups, each with its `size` best candidates listed. They are read one by one, as the set may be large."""

    groups: Sequence[Group]
    scores: list[list[float]]
    size: int

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, at: Any) -> Any:
        best_first = np.argsort(np.negative(self.scores[at]), kind="stable")
        return replace(self.groups[at], listed=best_first[: self.size].tolist())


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
            # Some measures parse, and fail only when they are computed.
            ir_measures.calc_aggregate(self.measures.values(), {"q": {"0": 1}}, {"q": {"0": 1.0}})
        except (ValueError, NameError, AssertionError, OSError, SubprocessError) as error:
            raise UserError(f"--metrics: {str(error).splitlines()[0]}") from None
        self.counts = Counter({"queries": 0, "without_positive": 0, "with_ties": 0, "missed_positives": 0})
        self.each: dict[str, list[float]] = {name: [] for name in self.measures}  # a value for each query that counts
        self.ranked = False  # some query had several candidates
        self.varied = False  # and their scores differed

    def add(self, group: Group, scores: Sequence[float]) -> None:
        """Count one query, given a score for each of its candidates."""
        self.check(scores)
        grades = group.grades
        if not any(grades):
            self.counts["without_positive"] += 1
            return
        self.counts["missed_positives"] += len(group.missed)
        if len(set(scores)) < len(scores):
            self.counts["with_ties"] += 1
        order = sorted(range(len(scores)), key=lambda at: (-scores[at], grades[at]))
        self.add_ranking(list(map(str, order)), {str(at): grade for at, grade in enumerate(grades)})

    def add_ranking(self, best_first: Sequence[str], qrels: dict[str, int]) -> None:
        """Count one query, given the ids of its documents in order, and the grades of those that were judged."""
        self.counts["queries"] += 1
        run = {name: -float(rank) for rank, name in enumerate(best_first)}
        found = ir_measures.iter_calc(self.measures.values(), {"q": qrels}, {"q": run}) if run else ()
        values = {one.measure: one.value for one in found}
        for name, measure in self.measures.items():
            self.each[name].append(values.get(measure, 0.0))

    def check(self, scores: Sequence[float]) -> None:
        """Refuse a model's scores for a query unless they are finite, and note whether they differ."""
        if not all(map(math.isfinite, scores)):
            raise UserError("the model gives scores that are not finite: lower --lr, or use --precision fp32")
        if len(scores) > 1:
            self.ranked = True
            self.varied |= max(scores) - min(scores) > 1e-5

    def result(self, name: str) -> dict[str, float]:
        """Each measure's mean, as a `log.Score`; {} where no query has a positive. `name` is for the warnings."""
        if self.ranked and not self.varied:
            log.warn(f"{name}: every candidate of a query has the same score: the model may have collapsed")
        left_out = self.counts["without_positive"]
        if left_out:
            log.warn_once(f"{name}: {left_out:,} queries have no positive, and are left out of the metrics")
        return {key: log.HigherIsBetter.mean_of(values) for key, values in self.each.items() if values}


def evaluate(
    engine: nn.Module, dev: Mapping[str, Sequence[Group]], cfg: "Reranking", world: World, check: Callable[[], None]
) -> dict[str, float]:
    """Collective. `NAME/MEASURE` for every dev set and each of `--metrics`. For all of them, higher is better.

    Where every query has its retriever's scores, their order is each value's baseline.
    `check` is called now and then, and may raise to stop.
    """
    values: dict[str, float] = {}
    for name, groups in dev.items():
        metrics = Metrics(cfg.metrics)
        retriever = Metrics(cfg.metrics)
        for group, scores in score(engine, groups, world, check, cfg.score_listwise):
            metrics.add(group, scores)
            if any(group.grades) and (group.retriever or not group.docs):
                _, ids = trec.Lines().ids(group)  # a run's scores are often rounded, and then its ties matter
                order = trec_order(group.retriever or [], ids)
                retriever.add_ranking([ids[at] for at in order], trec.qrels(group, ids))
        if not metrics.counts["queries"]:
            raise UserError(f"--dev {name}: no query has a positive")
        has_retriever = retriever.counts["queries"] == metrics.counts["queries"]
        for measure in metrics.result(name):
            baselines = {RETRIEVER: log.Score.mean_of(retriever.each[measure])} if has_retriever else {}
            values[f"{name}/{measure}"] = log.HigherIsBetter.mean_of(metrics.each[measure], baselines)
    return values
