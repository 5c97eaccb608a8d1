"""Qrels and runs: rows of ids, which are joined with each other and with the pool to make drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine.data.index import Builder, encode
from engine.data.values import BadRow, as_id, as_list, as_number, as_text, first_key
from engine.errors import UserError
from engine.retrieval import labels
from engine.retrieval.entries import DOCUMENT, DOCUMENT_ID, IMAGE, LABEL, QUERY_ID, Entry
from engine.retrieval.formats import QRELS, Draft
from engine.retrieval.pool import Pool

import numpy as np

_SCHEMA = """
    CREATE TEMP TABLE judged (query TEXT, doc TEXT, value REAL, place TEXT, PRIMARY KEY (query, doc));
    CREATE TEMP TABLE ranked (query TEXT, doc TEXT, value REAL, place TEXT, PRIMARY KEY (query, doc));
"""


@dataclass(frozen=True)
class Judgement:
    """A row of qrels, with a grade as its value; or of a run, with a score. MTEB's lists of candidates have none."""

    query: str
    docs: list[str]
    value: float | None
    is_run: bool
    is_rank: bool = False  # then the value is the rank, negated, and no score

    @property
    def format(self) -> str:
        """The name of the file's format."""
        if self.value is None:
            return "MTEB's top_ranked"
        return "a TREC run" if self.is_run else "qrels"


def judgement(record: dict[str, Any]) -> Judgement | None:
    """What a record says, if it names documents by their ids alone."""
    doc_key = first_key(record, (*DOCUMENT_ID, "corpus_ids"))
    if doc_key is None or first_key(record, (*DOCUMENT, *IMAGE)):
        return None
    query = as_id(record.get(first_key(record, QUERY_ID) or ""), "query_id")
    values = as_list(record[doc_key], doc_key) if doc_key == "corpus_ids" else [record[doc_key]]
    docs = [as_id(value, "corpus_id") for value in values]
    encode([query, docs])  # which refuses what is not valid text
    if doc_key == "corpus_ids":  # their order is no ranking: many such lists begin with the positives
        return Judgement(query, docs, None, is_run=True)
    if len(record) == 2:  # qrels that list only the positives
        return Judgement(query, docs, 1.0, is_run=False)
    key = first_key(record, ("run_score", *LABEL, "rank")) or "relevance"
    value = as_number(record.get(key), key)
    record.get("rank")  # beside a score it says nothing new, so it counts as read
    is_run = "run_score" in record or ("rank" in record and not first_key(record, ("label", "relevance")))
    return Judgement(query, docs, -value if key == "rank" else value, is_run, is_rank=key == "rank")


@dataclass(frozen=True)
class Collection:
    """Queries, a corpus and qrels in one record, as LlamaIndex saves them for fine-tuning."""

    texts: dict[str, list[Entry]]  # by the pool's kind
    qrels: list[Judgement]
    format = "LlamaIndex"


def collection(record: dict[str, Any]) -> Collection | None:
    """What a record holds, if it has `queries`, `corpus` and `relevant_docs`, each by id."""
    names = ("queries", "corpus", "relevant_docs")
    if not all(name in record for name in names):
        return None
    if not all(isinstance(record[name], dict) for name in names):
        raise BadRow("queries, corpus and relevant_docs must each be an object, with ids as its keys")
    record.get("mode")  # which says that they are texts, so it counts as read
    texts = {
        kind: [
            Entry(as_text(text, f"{name} of the {kind}", may_be_empty=kind == "corpus"), id=as_id(name, "an id"))
            for name, text in record[kind].items()
        ]
        for kind in ("queries", "corpus")
    }
    qrels = [
        Judgement(as_id(query, "an id"), [as_id(doc, "an id") for doc in as_list(docs, query)], 1.0, is_run=False)
        for query, docs in record["relevant_docs"].items()
    ]
    encode(qrels)  # which refuses what is not valid text
    return Collection(texts, qrels)


def best_as_positive(scores: Sequence[float]) -> list[float]:
    """The labels of candidates that nobody has judged: 1 for those that a teacher scores highest, and else 0."""
    best = max(scores, default=0.0)
    return [float(score == best) for score in scores]


def trec_order(scores: Sequence[float], ids: Sequence[str]) -> list[int]:
    """The places, best first, as trec_eval has them: by the score in fp32, and among ties the greatest id first."""
    with np.errstate(over="ignore"):
        rounded = np.array(scores, np.float32).tolist()
    return sorted(range(len(ids)), key=lambda at: (rounded[at], ids[at]), reverse=True)


def is_own_entry(query_id: str | None, query: str, doc_id: str | None, doc: str) -> bool:
    """Whether a document is the query itself, which some corpora hold, perhaps under a title.

    Equal ids are not enough: many sets number their queries and their documents alike.
    """
    query = " ".join(query.split())
    if not query or len(doc) > 2 * len(query) + 100:  # which spares splitting each long document
        return False
    doc = " ".join(doc.split())
    is_titled_copy = doc.endswith(query) and len(doc) <= 2 * len(query)
    return doc == query or (is_titled_copy and query_id is not None and query_id == doc_id)


class Judgements:
    """The qrels and the runs that have been read, kept on disk."""

    def __init__(self, builder: Builder, pool: Pool) -> None:
        self.builder = builder
        self.db = builder.db
        self.pool = pool
        self.db.executescript(_SCHEMA)
        self.has_qrels = False
        self.run_rows = 0
        self.has_scores = True  # whether every row of the runs has one, and not just a rank
        self.drops_own_entry = not builder.options.raw_values  # a query's, from among a run's documents

    @property
    def is_teachers_run(self) -> bool:
        """Whether there is a run to learn from, or to be evaluated against, and no qrels."""
        may_label = self.builder.split != "score" and not self.builder.options.raw_values
        return may_label and self.run_rows > 0 and not self.has_qrels

    def add(self, found: Judgement, place: str) -> None:
        """Note a row. It may repeat an earlier one, but not contradict it."""
        table = "ranked" if found.is_run else "judged"
        if found.is_run:
            self.run_rows += 1
            self.has_scores &= not found.is_rank
        else:
            self.has_qrels = True
        for doc in found.docs:
            row = (found.query, doc, found.value, place)
            if self.db.execute(f"INSERT OR IGNORE INTO {table} VALUES (?, ?, ?, ?)", row).rowcount:
                continue
            earlier = f"SELECT value, place FROM {table} WHERE query = ? AND doc = ?"
            value, first_place = self.db.execute(earlier, (found.query, doc)).fetchone()
            if value != found.value:
                raise BadRow(f"query {found.query} and document {doc} have another value at {first_place}")

    def drafts(self) -> Iterator[tuple[str, Draft]]:
        """Each query's place and draft. With a run, its documents are the candidates; without one, the judged are."""
        for query, place in self._queries().items():
            draft = self._draft(query, place)
            try:
                self.pool.resolve(draft, "")
            except BadRow as problem:
                lacking = "query = ? AND doc NOT IN (SELECT id FROM pool WHERE kind = 'corpus') ORDER BY value DESC"
                in_run = self.db.execute(f"SELECT place FROM ranked WHERE {lacking}", (query,)).fetchone()
                self.builder.reject(in_run[0] if in_run else place, problem)
                continue
            if self.run_rows and self.drops_own_entry:
                self._drop_own_entry(draft, place)
            if self.is_teachers_run:
                self._label_by_the_run(draft, place)
            yield place, draft

    def _label_by_the_run(self, draft: Draft, place: str) -> None:
        if draft.docs and not draft.retriever:
            raise UserError(f"{place}: lists with no scores and no ranks say nothing without qrels")
        self.builder.warn(place, "there are no qrels, so the run is a teacher's, and its best document is the positive")
        draft.labels = best_as_positive(draft.retriever or [])
        draft.teacher = draft.retriever if self.has_scores else None
        draft.retriever = None

    def _queries(self) -> dict[str, str]:
        """Scoring takes a run's unjudged queries too, so that what it writes does not depend on the labels."""
        places: dict[str, str] = {}
        takes_all = self.builder.split == "score" or self.is_teachers_run
        for table in ("ranked", "judged") if takes_all else ("judged",):
            firsts = self.db.execute(f"SELECT query, place, min(rowid) FROM {table} GROUP BY query ORDER BY 3")
            for query, place, _ in firsts:
                places.setdefault(query, place)
        return places

    def grades(self, query: str) -> dict[str, float]:
        """The query's qrels, by document."""
        grades = dict(self.db.execute("SELECT doc, value FROM judged WHERE query = ? ORDER BY rowid", (query,)))
        threshold = self.pool.lookup.positive_above
        return dict(zip(grades, labels.above(list(grades.values()), threshold), strict=True)) if threshold else grades

    def qrels(self) -> dict[str, dict[str, float]]:
        """All of them, by query and document."""
        return {query: self.grades(query) for (query,) in self.db.execute("SELECT DISTINCT query FROM judged")}

    def _draft(self, query: str, place: str) -> Draft:
        grades = self.grades(query)
        best_first = "SELECT doc, value FROM ranked WHERE query = ? ORDER BY value DESC, rowid"
        scores = dict(self.db.execute(best_first, (query,)))
        if self.builder.split == "score" and None not in scores.values():  # a cut to --depth follows this order
            ranked = list(scores.items())
            scores = dict(ranked[at] for at in trec_order(list(scores.values()), list(scores)))
        if self.run_rows and not scores:
            self.builder.warn(place, "the run lacks a judged query, which counts as 0, as under trec_eval -c")
        ids = list(scores if self.run_rows else grades)
        missed = [doc for doc, grade in grades.items() if self.run_rows and grade > 0 and doc not in scores]
        draft = Draft(QRELS, Entry(None, (), query), [], [], unclear=labels.kind_of(grades.values()))
        if self.builder.split == "train":  # a positive teaches as much, whether the retriever found it or not
            ids += [doc for doc in missed if self.pool.find("corpus", doc)]
        else:
            draft.missed = [grades[doc] for doc in missed]
        if self.builder.split != "train" or self.is_teachers_run:
            draft.retriever = list(scores.values()) if scores and None not in scores.values() else None
        draft.docs = [Entry(None, (), doc) for doc in ids]
        draft.labels = [grades.get(doc, 0.0) for doc in ids]
        stored = self.pool.find("queries", query)
        draft.modality = stored.modality if stored else None
        return draft

    def _drop_own_entry(self, draft: Draft, place: str) -> None:
        query = draft.query
        for at, doc in enumerate(draft.docs):
            is_same = doc.id == query.id and tuple(doc.images) == tuple(query.images)
            if is_same and draft.labels[at] <= 0 and is_own_entry(query.id, query.text or "", doc.id, doc.text or ""):
                del draft.docs[at], draft.labels[at]
                if draft.retriever:
                    del draft.retriever[at]
                self.builder.warn(place, "the run lists the query's own entry in the corpus, which is left out")
                return
