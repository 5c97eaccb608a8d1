"""The judged queries, and a TREC run's rankings for them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine import log
from engine.compare.options import Comparing
from engine.data import index
from engine.data.values import BadRow
from engine.errors import UserError
from engine.retrieval import formats, judgements, reading, trec
from engine.retrieval.groups import Group, Groups, Item
from engine.retrieval.labels import refuse_unclear
from engine.retrieval.pool import cache_key


def _index(cfg: Comparing, needs_texts: bool, for_retriever: bool = False) -> index.Rows:
    """Where a side is a model, which `needs_texts`, neither side is given a query's own entry. Else runs stay whole."""

    def fill(builder: index.Builder) -> None:
        reader = reading.Reader(builder, cfg, for_retriever)
        reader.pool.needs_texts = needs_texts
        reader.judgements.drops_own_entry &= needs_texts
        reader.read(cfg.data)
        builder.facts["needs_texts"] = needs_texts
        builder.facts["qrels"] = reader.judgements.qrels()
        builder.facts["is_qrels"] = reader.judgements.has_qrels
        builder.facts["has_run"] = reader.judgements.run_rows > 0

    rows = index.index(cfg.data, cfg, "score", fill, cache_key(cfg), needs_texts, for_retriever)
    if cfg.out:
        rows.refuse_overwriting(cfg.out)
    return rows


def judged(cfg: Comparing, needs_texts: bool, for_retriever: bool) -> Groups:
    """`--data`. Unless it `needs_texts`, qrels may come with no corpus and no queries.

    `for_retriever` reads it as an embedder's data is read, where pairs with no label are positives.
    """
    rows = _index(cfg, needs_texts, for_retriever)
    rows.report("data", f"{len(rows):,} queries, {rows.facts['pairs']:,} pairs")
    refuse_unclear(rows, takes_scores=not for_retriever)
    data = Groups(rows, depth=cfg.depth)
    if not rows.facts["positives"] and not any(group.missed for group in data):
        raise UserError("no query of --data has a positive, so there is nothing to compare on")
    return data


def ranked_by_run(path: str, data: Groups, cfg: Comparing) -> Iterator[Group]:
    """Each query with the run's documents as its candidates, and their scores as `retriever`."""
    if not data.rows.facts["is_qrels"]:
        return _joined_with_lists(path, Groups(data.rows), cfg)
    rows = _index(replace(cfg, run=(path,)), data.rows.facts["needs_texts"])
    rows.report(path, f"{len(rows):,} queries, {rows.facts['pairs']:,} pairs")
    return iter(Groups(rows))


def _scores_by_query(path: str, cfg: Comparing) -> dict[str, dict[str, float]]:
    def fill(builder: index.Builder) -> None:
        scores: dict[str, dict[str, float]] = defaultdict(dict)

        def take(record: Any, place: str) -> None:
            found = judgements.judgement(record) if isinstance(record, dict) else None
            if not found or not found.is_run or found.value is None:
                raise UserError(f"{place} is no line of a TREC run, which reads QUERY Q0 DOCUMENT RANK SCORE TAG")
            (doc,) = found.docs
            if scores[found.query].setdefault(doc, found.value) != found.value:
                raise BadRow(f"query {found.query} and document {doc} have another score on an earlier line")

        builder.recognised(path, "a TREC run")
        builder.read(path, formats.NAMES, take, "run")
        for query_and_scores in scores.items():
            builder.add(query_and_scores, path)

    rows = index.index([path], cfg, "dev", fill)
    rows.report(path, f"{len(rows):,} queries")
    if cfg.out:
        rows.refuse_overwriting(cfg.out)
    return dict(iter(rows))  # which has an attribute `keys`, and is no mapping


def _joined_with_lists(path: str, data: Groups, cfg: Comparing) -> Iterator[Group]:
    """Rows that list their candidates are known by the ids that score_rerank.py gives them."""
    run = _scores_by_query(path, cfg)
    lines = trec.Lines()
    lacking = 0
    for at, group in enumerate(data):
        query, ids = lines.ids(group)
        scores = run.get(query, {})
        if not scores and any(group.grades):
            lacking += 1
        listed = set(ids)
        others = [name for name in scores if name not in listed]
        if others and group.missed:
            raise UserError(
                f"{data.rows.place(at)}: {path} has documents that this row does not list, such as {others[0]}, "
                "and the row does not say which positives it missed: give qrels as --data"
            )
        docs = [doc._replace(id=name) for doc, name in zip(group.docs, ids, strict=True)]
        docs += [Item("", id=name) for name in others]
        labels = group.labels + [0.0] * len(others)
        places = {name: place for place, name in enumerate(ids + others)}
        found = Group(group.query, docs, labels, missed=group.missed).take([places[name] for name in scores])
        yield replace(found, retriever=list(scores.values()))
    if lacking:
        log.warn(f"{path} lacks {lacking:,} judged queries, which count as 0, as under trec_eval -c")
