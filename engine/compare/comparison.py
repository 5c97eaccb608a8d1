"""From two sides' rankings to their differences, query by query."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from engine import log
from engine.compare.sides import Ranking, Side
from engine.errors import UserError
from engine.log.differences import Difference, paired
from engine.retrieval.groups import Group, Item
from engine.retrieval.metrics import Metrics

TOP = 5  # the documents that are kept of a ranking; and as many positives from further down
_EXCERPT = 300  # characters


@dataclass(frozen=True)
class Placed:
    """A document in a ranking."""

    rank: int  # from 1
    id: str | None
    text: str
    label: float


@dataclass(frozen=True)
class Answer:
    """What one side made of one query."""

    query: str
    values: dict[str, float]  # by measure
    documents: list[Placed]
    depth: int  # how many it ranked
    missed: int  # the positives that were not among those


@dataclass(frozen=True)
class Pair:
    """Both sides' answers to a query."""

    id: str
    before: Answer
    after: Answer


def _excerpt(item: Item) -> str:
    pictures = [f"[picture {os.path.basename(picture.path)}]" for picture in item.pictures]
    text = " ".join([*pictures, item.text]).strip()
    return text if len(text) <= _EXCERPT else text[:_EXCERPT] + "…"


def _placed(group: Group) -> list[Placed]:
    places = range(len(group.docs))
    lower_positives = [at for at in places[TOP:] if group.labels[at] > 0]
    shown = [*places[:TOP], *lower_positives[:TOP]]
    return [Placed(at + 1, group.docs[at].id, _excerpt(group.docs[at]), group.labels[at]) for at in shown]


def answers(side: Side, rankings: Iterable[Ranking], measures: tuple[str, ...]) -> dict[str, Answer]:
    """By the query's id, for each query that is in the qrels, or else has a positive."""
    metrics = Metrics(measures)
    found = {}
    for query, group, ids, scores, qrels in rankings:
        if side.is_model:
            metrics.check(scores)
        if not qrels:
            metrics.counts["without_positive"] += 1
            continue
        metrics.add_ranking(ids, qrels)
        values = {measure: each[-1] for measure, each in metrics.each.items()}
        found[query] = Answer(_excerpt(group.query), values, _placed(group), len(ids), len(group.missed))
    metrics.result(side.name)  # for its warnings
    return found


def _described(side: Side, depth: float) -> str:
    length = f", up to {side.max_length:,} tokens" if side.max_length else ""
    return f"{side.name}: {side.kind.value} ({depth:,.0f} documents a query{length})"


class Comparison:
    """Side B against side A, on the queries that both have answered."""

    def __init__(self, a: Side, b: Side, of_a: dict[str, Answer], of_b: dict[str, Answer]) -> None:
        self.a = a
        self.b = b
        self.pairs = [Pair(query, answer, of_b[query]) for query, answer in of_a.items() if query in of_b]
        if not self.pairs:
            raise UserError(f"{a.name} and {b.name} have no judged query in common")
        left_out = len(of_a.keys() ^ of_b.keys())
        if left_out:
            log.warn(f"{left_out:,} queries could be read for one side only, and are left out")
        self.differences: dict[str, Difference] = {
            measure: paired(*self.values(measure)) for measure in self.pairs[0].before.values
        }

    def values(self, measure: str) -> tuple[list[float], list[float]]:
        """A's value for each query, and B's."""
        return [pair.before.values[measure] for pair in self.pairs], [pair.after.values[measure] for pair in self.pairs]

    def introductions(self) -> list[str]:
        """A line on each side. A measure with no cut-off favours the one that ranks more documents."""
        depth_of_a = sum(pair.before.depth for pair in self.pairs) / len(self.pairs)
        depth_of_b = sum(pair.after.depth for pair in self.pairs) / len(self.pairs)
        return [f"A is {_described(self.a, depth_of_a)}", f"B is {_described(self.b, depth_of_b)}"]

    def table(self) -> list[list[str]]:
        """A heading, and a row for each measure. The wins are B's."""
        rows = [["", "A", "B", "B - A", "95% interval", "p", "wins", "ties", "losses"]]
        for measure, found in self.differences.items():
            means = [f"{found.before:.4f}", f"{found.after:.4f}", f"{found.change:+.4f}"]
            counts = [f"{count:,}" for count in (found.rises, found.ties, found.falls)]
            rows.append([measure, *means, found.interval, found.p_value, *counts])
        return rows

    def verdicts(self) -> list[str]:
        """A sentence for each measure, and one more where two models of a kind read texts to different lengths."""
        sentences = [self._verdict(measure, found) for measure, found in self.differences.items()]
        a, b = self.a.max_length, self.b.max_length
        if a and b and a != b and self.a.kind is self.b.kind:
            sentences.append(
                f"A reads up to {a:,} tokens and B up to {b:,}, which alone can make a difference: "
                f"--max-length {min(a, b)} compares them alike."
            )
        return sentences

    def _verdict(self, measure: str, found: Difference) -> str:
        if found.ties == len(self.pairs):
            return f"On {measure}, A and B are equal for every query."
        difference = f"the difference of {found.change:+.4f} {found.verdict}"
        if not found.is_clear:
            return f"On {measure}, {difference}."
        return f"On {measure}, B is {'better' if found.change > 0 else 'worse'} than A: {difference}."
