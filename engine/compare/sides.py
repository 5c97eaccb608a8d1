"""What a side is, and how each kind of side ranks documents for the judged queries."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from engine import embed, rerank
from engine.compare import reading
from engine.compare.options import Comparing
from engine.distributed import World
from engine.embed import data as embedders_data
from engine.embed.evaluation import depth_for, labelled
from engine.embed.export import is_embedder
from engine.embed.retrieval import Hits, Index
from engine.errors import UserError
from engine.models.adapters import refuse_run_folder
from engine.rerank import evaluation
from engine.retrieval import trec
from engine.retrieval.groups import NOTHING_TO_RANK, Group, Groups, whole_grades
from engine.retrieval.judgements import is_own_entry, trec_order
from engine.retrieval.reading import HAS_GRADES

Scored = Iterator[tuple[Group, list[float]]]  # each query with the documents that a side gives it, and their scores
Qrels = dict[str, dict[str, float]]


class Ranking(NamedTuple):
    """What a side makes of a query, as trec_eval would read it."""

    query: str  # its id
    group: Group  # with its documents best first
    ids: list[str]  # of those
    scores: list[float]
    qrels: dict[str, int]  # empty for a query that is not measured


class Kind(Enum):
    """A value says in words what such a side does."""

    RUN = "a TREC run"
    RETRIEVER = "the retriever's own order of the data's candidates"
    RERANKER = "a reranker, which orders the data's candidates"
    EMBEDDER = "an embedder, which retrieves from all the documents"


@dataclass(frozen=True)
class Side:
    """One of the two that are compared, under the name that the user gave."""

    name: str
    kind: Kind
    max_length: int | None = None  # the tokens that a model reads, once it has been loaded

    @property
    def is_model(self) -> bool:
        """Whether it has to read the texts."""
        return self.kind in (Kind.RERANKER, Kind.EMBEDDER)


def recognise(name: str, cfg: Comparing, world: World) -> Side:
    """A file is a run, and the word `retriever` the data's own order. Anything else is a model."""
    path = Path(name)
    if path.is_file():
        return Side(name, Kind.RUN)
    if name == "retriever" and not path.exists():
        return Side(name, Kind.RETRIEVER)
    refuse_run_folder(path)
    loading = {"revision": cfg.revision, "trust_remote_code": cfg.trust_remote_code, "allow_pickle": cfg.allow_pickle}
    try:
        return Side(name, Kind.EMBEDDER if is_embedder(name, world, **loading) else Kind.RERANKER)
    except UserError as error:
        raise UserError(str(error).replace(f"{name} is no folder", f"{name} is no file or folder")) from None


def check(side: Side, other: Side, data: Groups) -> None:
    """Refuse data on which this side can't fairly be set against the other, before either has done any work."""
    lists_only_the_judged = data.rows.facts["is_qrels"] and not data.rows.facts["has_run"]
    if side.kind is Kind.RERANKER and other.kind is not Kind.RERANKER and lists_only_the_judged:
        raise UserError(f"{side.name} would order the judged documents alone: give it candidates with --run")
    if side.kind is Kind.RERANKER and not (data.rows.tags & HAS_GRADES).any():
        raise UserError(f"{side.name} needs candidates to put in order, but {NOTHING_TO_RANK}")
    if side.kind is Kind.RETRIEVER:
        for at, group in enumerate(data):
            if group.docs and not group.retriever:
                raise UserError(f"{data.rows.place(at)} has no retriever's scores, from --run or retriever_scores")
    if side.kind is Kind.RERANKER and other.kind is not Kind.RERANKER and data.depth:
        for at, group in enumerate(Groups(data.rows)):
            if len(group.docs) > data.depth and not group.retriever:
                raise UserError(
                    f"{data.rows.place(at)} has no retriever's scores, so --depth would give {side.name} arbitrary "
                    "candidates: leave it out, and use measures with a cut-off, such as nDCG@10"
                )
    if side.kind is Kind.EMBEDDER and not data.rows.facts["is_qrels"]:
        for at, group in enumerate(Groups(data.rows)):
            if group.missed:
                raise UserError(
                    f"{data.rows.place(at)} does not say which positives it missed, so {side.name} would get no "
                    "credit for finding them: give qrels as --data"
                )


def ranked(side: Side, data: Groups, cfg: Comparing, world: World) -> tuple[Side, Iterator[Ranking]]:
    """The side as it was loaded, and its work on every query of the data."""
    base = cfg.base if Path(side.name, "adapter_config.json").exists() else None
    qrels = data.rows.facts["qrels"]
    if side.kind is Kind.RERANKER:
        reranker = rerank.Reranker.from_flags(side.name, cfg, world, base, pictures=not data.is_text_only.all())
        reranker.builder.check(data, 0)
        side = replace(side, max_length=reranker.spec.max_length)
        return side, _rankings(evaluation.score(reranker.scorer, data, world), qrels, cfg.depth)
    depth = cfg.depth
    if side.kind is Kind.EMBEDDER:
        embedder = embed.Embedder.from_flags(side.name, cfg, world, base)
        side = replace(side, max_length=embedder.spec.max_length)
        depth = depth or depth_for(cfg.metrics)
        groups = _retrieved(embedder, qrels, depth, cfg, world)
    elif side.kind is Kind.RUN:
        groups = _with_some_positive(side, reading.ranked_by_run(side.name, data, cfg))
    else:
        groups = iter(data)
    return side, _rankings(((group, _own_scores(side, group)) for group in groups), qrels, depth)


def _rankings(scored: Scored, qrels: Qrels, depth: int | None) -> Iterator[Ranking]:
    """Every kind of side has its ties broken, its ranking cut and its documents judged here, and so alike."""
    lines = trec.Lines()
    for group, scores in scored:
        query, ids = lines.ids(group)
        order = trec_order(scores, ids)[:depth]
        if judged := qrels.get(group.query.id or ""):
            ids = [doc.id or name for doc, name in zip(group.docs, ids, strict=True)]
            grades = dict(zip(judged, whole_grades(list(judged.values())), strict=True))
        else:
            grades = trec.qrels(group, ids) if any(group.grades) else {}
        yield Ranking(query, group.take(order), [ids[at] for at in order], [scores[at] for at in order], grades)


def _with_some_positive(run: Side, groups: Iterator[Group]) -> Iterator[Group]:
    has_a_hit = False
    for group in groups:
        has_a_hit |= any(group.labels)
        yield group
    if not has_a_hit:
        raise UserError(f"{run.name} has no positive of any judged query: are its ids those of --data?")


def _own_scores(side: Side, group: Group) -> list[float]:
    if group.docs and not group.retriever:
        raise UserError(f"{side.name} lists candidates with no scores and no ranks, so it has no order to compare")
    return group.retriever or []


def _retrieved(embedder: embed.Embedder, qrels: Qrels, depth: int, cfg: Comparing, world: World) -> Iterator[Group]:
    """Rows that share a query stay apart, as they do for the other side. Without qrels, documents go by their texts."""
    rows = embedders_data.read(cfg.data, replace(cfg, run=()), world, "to retrieve from", "score")
    queries = [group.take([at for at, label in enumerate(group.labels) if label > 0]) for group in Groups(rows)]
    corpus = embedders_data.Corpus(rows)
    with Index(embedder.vectors, corpus) as index:
        for hits, group in zip(index.search(queries, depth + 1), queries, strict=True):
            if judged := qrels.get(group.query.id or ""):
                yield _labelled_by_id(group, hits, corpus, judged, drops_own_entry=not cfg.raw_values)
            else:
                yield labelled(group, hits, corpus, depth)


def _labelled_by_id(
    group: Group, hits: Hits, corpus: embedders_data.Corpus, grades: dict[str, float], drops_own_entry: bool
) -> Group:
    """As a run would list them: a text that the corpus repeats comes under each of its ids."""
    query = group.query
    docs, labels, scores = [], [], []
    for at, score in zip(hits.places, hits.scores.tolist(), strict=True):
        for doc in corpus.copies(at):
            grade = max(grades.get(doc.id or "", 0.0), 0.0)
            is_query = doc.id == query.id and is_own_entry(query.id, query.text, doc.id, doc.text)
            if grade or not (is_query and drops_own_entry):
                docs.append(doc)
                labels.append(grade)
                scores.append(score)
    ids = {doc.id for doc in docs}
    missed = [grade for name, grade in grades.items() if grade > 0 and name not in ids]
    return Group(query, docs, labels, retriever=scores, missed=missed)
