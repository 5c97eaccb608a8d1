"""Scores for whole sets, sharded over the ranks, and ranking metrics from them."""

import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakKeyDictionary

from engine import batches, log
from engine.batches import MicroBatch, Piece
from engine.distributed import World
from engine.errors import UserError
from engine.rerank.inputs import Candidates, InputBuilder
from engine.rerank.options import Reranking
from engine.rerank.scorers import Scorer
from engine.rerank.training import by_piece
from engine.retrieval import trec
from engine.retrieval.groups import Group
from engine.retrieval.judgements import trec_order
from engine.retrieval.metrics import MEASURES as MEASURES
from engine.retrieval.metrics import Metrics as Metrics

import numpy as np
from torch import nn

RETRIEVER = "the retriever's order"  # the name of that baseline
Scored = Generator[tuple[Group, list[float]], None, None]
_LOCKS: WeakKeyDictionary[nn.Module, threading.Lock] = WeakKeyDictionary()  # a lock for each scorer in use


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
    lock = _LOCKS.setdefault(scoring.scorer, threading.Lock())
    while True:
        with lock:  # never held across the yield, as a caller may read no further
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
        self._warn_of_truncation(counts, f"{counts['pairs']:,} pairs of a query and a document")

    def by_lists(self, groups: Sequence[Group], by_pairs: Scored, size: int) -> Scored:
        """Those scores, with the `size` best of each group put in order by one prompt."""
        first = [scores for _, scores in by_pairs]
        counts = Counter[str]()
        listed = self._predict(_Listed(groups, first, size), _ListEncoder(self.builder), counts)
        for (group, logits), scores in zip(listed, first, strict=True):
            yield group, _merged(scores, group.listed, logits)
        self._warn_of_truncation(counts, f"{len(groups):,} listwise prompts")

    def _forward(self, batch: MicroBatch[Candidates]) -> list[tuple[list[float], Mapping[str, int]]]:
        scores = self.model(**self.scorer.collate(batch)).cpu()
        return [(own.tolist(), piece.counts) for piece, own in by_piece(batch, scores)]

    def _predict(self, groups: Sequence[Group], encoder: batches.Encoder[Candidates], counts: Counter[str]) -> Scored:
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

    def _warn_of_truncation(self, counts: Counter[str], among: str) -> None:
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

    def encode(self, group: Group) -> list[Piece[Candidates]]:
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


def evaluate(
    engine: nn.Module, dev: Mapping[str, Sequence[Group]], cfg: Reranking, world: World, check: Callable[[], None]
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
