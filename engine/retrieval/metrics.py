"""Ranking metrics, computed by ir-measures."""

import math
from collections import Counter
from collections.abc import Sequence
from subprocess import SubprocessError

from engine import log
from engine.errors import UserError
from engine.retrieval.groups import Group

import ir_measures

MEASURES = ("nDCG@10", "RR@10", "AP")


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
