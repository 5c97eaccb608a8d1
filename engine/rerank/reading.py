"""Drafts into indexed groups: pairs are joined by query, and qrels with a run. All of it on disk."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from engine.data.index import Builder, encode
from engine.data.values import BadRow, as_id, as_number, first_key, shown
from engine.errors import UserError
from engine.rerank import formats
from engine.rerank.formats import Draft, Entry
from engine.rerank.pool import Pool, beir_files

HAS_POSITIVE, HAS_NEGATIVE, HAS_GRADES, HAS_TEACHER, HAS_PICTURE, HAS_PAIR = (1 << bit for bit in range(6))
TOP_GRADE = 1_000_000
_THREE_COLUMNS = (
    "the third column may be a grade, a rank or an id: add the header query_id, corpus_id and relevance or rank; "
    "or query_id, positive_document_ids, negative_document_ids"
)
_SCHEMA = """
    CREATE TEMP TABLE partial (query BLOB, body BLOB, place TEXT);
    CREATE TEMP TABLE judged (query TEXT, doc TEXT, grade REAL, place TEXT, PRIMARY KEY (query, doc));
    CREATE TEMP TABLE ranked (query TEXT, doc TEXT, score REAL, place TEXT, PRIMARY KEY (query, doc));
"""


class Reader:
    """Fills one index. `builder.split` is train, dev or score."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.db, self.cfg = builder, builder.db, builder.cfg
        self.db.executescript(_SCHEMA)
        self.pool, self.facts = Pool(builder), builder.facts
        self.facts |= {"pairs": 0, "positives": 0, "top_grade": 0.0, "most_pictures": [0, ""]}
        self.facts |= {"least_grade": TOP_GRADE, "instructions": []}  # the first two that differ

    def read(self, sources: Sequence[str]) -> None:
        located = [beir_files(source, self.builder.split) for source in sources]
        self.builder.positions |= {source: at for at, (source, _) in enumerate(located)}
        for kind in ("corpus", "queries"):
            for source in (*getattr(self.cfg, kind), *(file for _, found in located for file in found.get(kind, ()))):
                self.pool.read(kind, source)
        for source, _ in located:
            self._read_rows(source)
        for source in self.cfg.run:
            if self.db.execute("SELECT 1 FROM judged").fetchone():
                self._read_rows(source, "run")
            else:
                self.builder.warn(source, "--run goes with qrels, and is not used for rows that list their candidates")
        for place, draft in itertools.chain(self._joined_pairs(), self._judged_queries()):
            try:
                self._add(draft, place)
            except BadRow as problem:
                self.builder.reject(place, problem)

    def _name_columns(self, cells: list[Any], kind: str) -> list[str]:
        """Three ids and numbers are a ranking, MS MARCO's triples or qrels."""
        if len(cells) != 3 or not self.pool.find("queries", str(cells[0]).strip()):
            return formats.name_columns(cells)
        last = as_id(cells[2], "the third column")
        if kind == "run":
            return ["query_id", "corpus_id", "rank" if last in ("0", "1") else "run_score"]
        if len(last) > 1 and self.pool.find("corpus", last):
            return ["query_id", formats.POSITIVE_IDS[0], formats.NEGATIVE_IDS[0]]
        return ["query_id", "corpus_id", "relevance"]

    def _read_rows(self, source: str, kind: str = "") -> None:
        folder, columns, grades = formats.picture_folder(source, self.cfg.image_root), list[str](), list[float]()

        def take(record: Any, place: str) -> None:
            if headless := isinstance(record, list):
                columns[:] = columns or self._name_columns(record, kind)
                if len(record) != len(columns):
                    raise BadRow(f"{len(record)} values, where the first row has {len(columns)}")
                record = dict(zip(columns, record, strict=True))
                if columns[-1] == "relevance":
                    grade = as_number(record["relevance"], "the third column")
                    grades.extend([grade] * (len(grades) < 3))
                    if grade > 9 or grades == [1, 2, 3]:
                        raise UserError(f"{place}: {_THREE_COLUMNS}")
            if kind == "run" and not _is_ranked(record):
                raise UserError(f"--run {source} is no TREC run: its lines are QUERY Q0 DOCUMENT RANK SCORE TAG")
            if first_key(record, formats.DOCUMENT_ID) and not first_key(record, (*formats.DOCUMENT, *formats.IMAGE)):
                return self._judgement(record, source, place)
            draft = formats.draft(record, needs_label=self.builder.split != "score")
            triples, draft.partial = headless and len(draft.docs) == 2, draft.partial or headless
            self.builder.recognised(source, "MS MARCO triples" if triples else draft.format)
            if draft.warning:
                self.builder.warn(place, draft.warning)
            self.pool.resolve(draft, folder)
            if draft.partial:
                _check_sides(draft)
                key = encode([draft.query, draft.instruction])
                self.db.execute("INSERT INTO partial VALUES (?, ?, ?)", (key, encode(vars(draft)), place))
            else:
                self._add(draft, place)

        self.builder.read(source, formats.NAMES, take, kind)

    def _judgement(self, record: dict[str, Any], source: str, place: str) -> None:
        query, doc = (as_id(record.get(first_key(record, k)), k[0]) for k in (formats.QUERY_ID, formats.DOCUMENT_ID))  # type: ignore[arg-type]
        table = "ranked" if _is_ranked(record) else "judged"
        key = first_key(record, ("run_score", *formats.LABEL, "rank")) or "relevance"
        value = as_number(record.get(key), key) * (-1 if key == "rank" else 1)
        record.get("rank")  # beside a score it says nothing new, so it counts as read
        self.builder.recognised(source, "a TREC run" if table == "ranked" else "qrels")
        encode([query, doc])
        if not self.db.execute(
            f"INSERT OR IGNORE INTO {table} VALUES (?, ?, ?, ?)", (query, doc, value, place)
        ).rowcount:
            before = self.db.execute(f"SELECT * FROM {table} WHERE query = ? AND doc = ?", (query, doc)).fetchone()
            if before[2] != value:
                raise BadRow(f"query {query} and document {doc} have another value at {before[3]}")

    def _joined_pairs(self) -> Iterator[tuple[str, Draft]]:
        rows = self.db.execute(
            "SELECT min(rowid) OVER (PARTITION BY query) AS first, place, body FROM partial ORDER BY first, rowid"
        )
        for _, members in itertools.groupby(rows, key=lambda row: row[0]):
            places, parts = zip(*((place, Draft(**json.loads(body))) for _, place, body in members), strict=True)
            candidates: dict[Any, tuple[Entry, float, float | None]] = {}
            for part in parts:
                for doc, label, score in zip(
                    part.docs, part.labels, part.teacher or itertools.repeat(None), strict=False
                ):
                    # Triplets repeat their positive. Labelled pairs stay as they are, repeats and all.
                    key = len(candidates) if "labelled" in part.format else (encode(doc), label)
                    candidates.setdefault(key, (Entry(*doc), label, score))
            docs, labels, teacher = map(list, zip(*candidates.values(), strict=True))
            first = parts[0]
            scores = None if None in teacher else teacher
            yield places[0], Draft(first.format, Entry(*first.query), docs, labels, scores, first.instruction)

    def _judged_queries(self) -> Iterator[tuple[str, Draft]]:
        """With a run, its documents are the candidates; without one, the judged documents are."""
        has_run, split = self.db.execute("SELECT 1 FROM ranked").fetchone(), self.builder.split
        # Scoring takes a run's unjudged queries too, so that what it writes does not depend on the labels.
        tables = ("ranked", "judged") if split == "score" else ("judged",)
        listed = (
            self.db.execute(f"SELECT query, place, min(rowid) FROM {t} GROUP BY query ORDER BY 3") for t in tables
        )
        seen = set()
        for query, place, _ in itertools.chain.from_iterable(listed):
            if query in seen:
                continue
            seen.add(query)
            grades = dict(self.db.execute("SELECT doc, grade FROM judged WHERE query = ? ORDER BY rowid", (query,)))
            scores = dict(
                self.db.execute("SELECT doc, score FROM ranked WHERE query = ? ORDER BY score DESC, rowid", (query,))
            )
            ids = list(scores if has_run else grades)
            missed = [doc for doc, grade in grades.items() if has_run and grade > 0 and doc not in scores]
            if split == "train":  # a positive teaches as much, whether the retriever found it or not
                ids, missed, scores = ids + [doc for doc in missed if self.pool.find("corpus", doc)], [], {}
            docs, labels = [Entry(None, (), doc) for doc in ids], [grades.get(doc, 0.0) for doc in ids]
            draft = Draft("qrels", Entry(None, (), query), docs, labels, retriever=list(scores.values()) or None)
            draft.missed = [grades[doc] for doc in missed]
            draft.modality = (self.pool.find("queries", query) or [None])[-1]
            if has_run and not self.db.execute("SELECT 1 FROM ranked WHERE query = ?", (query,)).fetchone():
                self.builder.warn(place, "the run lacks a judged query, which counts as 0, as under trec_eval -c")
            try:
                self.pool.resolve(draft, "")
            except BadRow as problem:
                lacking = "query = ? AND doc NOT IN (SELECT id FROM pool WHERE kind = 'corpus') ORDER BY score DESC"
                found = self.db.execute(f"SELECT place FROM ranked WHERE {lacking}", (query,)).fetchone()
                self.builder.reject(found[0] if found else place, problem)
            else:
                yield place, draft

    def _add(self, draft: Draft, place: str) -> None:
        try:
            _check_sides(draft)
        except BadRow:
            if draft.format not in ("qrels", "labelled pairs"):  # where two ids, or two judgements, may share a text
                raise
            self.builder.warn(place, "one document of a query is judged both positive and negative")
        labels = [label if label > 0 else 0.0 for label in draft.labels]
        positives, top = len(labels) - labels.count(0.0), max(labels, default=0.0)
        if top > TOP_GRADE or (draft.missed and max(draft.missed) > TOP_GRADE):
            raise BadRow(f"a label is over {TOP_GRADE:,}: is that column an id?")
        shown_together = len(draft.query.images) + max([0] + [len(doc.images) for doc in draft.docs])
        tags = HAS_POSITIVE * (positives > 0) + HAS_NEGATIVE * (positives < len(labels)) + HAS_PAIR * (len(labels) > 1)
        tags += (
            HAS_GRADES * (len(set(labels)) > 1) + HAS_TEACHER * bool(draft.teacher) + HAS_PICTURE * (shown_together > 0)
        )
        row = [draft.query, draft.docs, labels, draft.teacher, draft.instruction, draft.retriever, draft.missed]
        self.builder.add(row, place, tags, draft.query[:2])
        self.facts["pairs"] += len(labels)
        self.facts["positives"] += positives
        self.facts["top_grade"] = max(self.facts["top_grade"], top)
        self.facts["least_grade"] = min([self.facts["least_grade"], *labels])
        if draft.instruction not in (seen := self.facts["instructions"]) and len(seen) < 2:
            seen.append(draft.instruction)
        if shown_together > self.facts["most_pictures"][0]:
            self.facts["most_pictures"] = [shown_together, place]


def _is_ranked(record: dict[str, Any]) -> bool:
    return "run_score" in record or ("rank" in record and not first_key(record, ("label", "relevance")))


def _check_sides(draft: Draft) -> None:
    if len({doc.text for doc in draft.docs}) == len(draft.docs):
        return
    pairs = [
        ((doc.text, tuple(doc.images), doc.id), label > 0) for doc, label in zip(draft.docs, draft.labels, strict=True)
    ]
    if both := {doc for doc, positive in pairs if positive} & {doc for doc, positive in pairs if not positive}:
        raise BadRow(f"one document is both positive and negative: {shown(both.pop()[0])}")
