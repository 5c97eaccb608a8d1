"""Drafts into indexed groups: they are checked, and pairs are joined by query. All of it on disk."""

import hashlib
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from engine import log
from engine.data import parallel
from engine.data.index import Builder, encode
from engine.data.sources import location
from engine.data.values import BadRow, as_id, as_number, shown
from engine.errors import Doubt, UserError
from engine.retrieval import formats, judgements
from engine.retrieval.entries import Entry
from engine.retrieval.formats import Draft
from engine.retrieval.judgements import Collection, Judgement
from engine.retrieval.labels import LabelKind, above, choose_class
from engine.retrieval.pool import Lookup, Pool, Stored, beir_files

import orjson

# A row's tags, by which a loss chooses the rows that it can learn from.
HAS_POSITIVE = 1
HAS_NEGATIVE = 2
HAS_GRADES = 4  # its labels are not all the same
HAS_TEACHER = 8
HAS_PICTURE = 16
HAS_PAIR = 32  # it has two candidates or more
TOP_GRADE = 1_000_000
_LIKE_AN_ID = re.compile(r"[A-Za-z_:.-]{0,32}\d[\w:.-]{0,64}", re.ASCII)
_THREE_COLUMNS = (
    "the third column may be a grade, a rank or an id: add the header query_id, corpus_id and relevance or rank; "
    "or query_id, positive_document_ids, negative_document_ids"
)


class _PartialRow(NamedTuple):
    """A partial draft, ready to be stored until the rest of its query has been read."""

    format: str
    warning: str | None
    query: bytes
    body: bytes
    unclear: LabelKind | None


class _Row(NamedTuple):
    """A checked group, ready to be stored, and what the set's summary needs to know of it."""

    format: str
    warning: str | None
    query: bytes
    body: bytes
    without_teacher: bytes | None  # the body as it counts towards the fingerprint, where that differs
    tags: int
    labels: list[float]
    instruction: str | None
    pictures: int  # the most that are shown together
    unclear: LabelKind | None = None
    looks_like_ids: bool = False


def _on_both_sides(draft: Draft) -> str | None:
    """The text of a document that is both positive and negative, if there is one."""
    if len({doc.text for doc in draft.docs}) == len(draft.docs):
        return None
    sides: dict[tuple[str | None, tuple[str, ...], str | None], bool] = {}
    for doc, label in zip(draft.docs, draft.labels, strict=True):
        if sides.setdefault((doc.text, tuple(doc.images), doc.id), label > 0) != (label > 0):
            return shown(doc.text)
    return None


def _refers_elsewhere(draft: Draft) -> bool:
    """Whether it has pictures to check or ids to look up."""
    texts, images, _ = zip(draft.query, *draft.docs, strict=True)
    return None in texts or any(images)


def _checked(draft: Draft) -> _PartialRow | _Row:
    warning = draft.warning
    if both := _on_both_sides(draft):
        if draft.format not in (formats.QRELS, formats.LABELLED_PAIRS):  # where two judgements may share a text
            raise BadRow(f"one document is both positive and negative: {both}")
        warning = "one document of a query is judged both positive and negative"
    if draft.partial:
        query = encode([draft.query, draft.instruction])
        return _PartialRow(draft.format, warning, query, encode(vars(draft)), draft.unclear)
    labels = above(draft.labels, 0)
    if max([0.0, *labels, *draft.missed]) > TOP_GRADE:
        raise BadRow(f"a label is over {TOP_GRADE:,}: is that column an id?")
    pictures = len(draft.query.images) + max([0] + [len(doc.images) for doc in draft.docs])
    return _Row(
        draft.format,
        warning,
        encode([draft.query.text, draft.query.images]),
        _body(draft, labels, draft.teacher),
        _body(draft, labels, None) if draft.teacher_is_aside else None,
        _tags(labels, bool(draft.teacher), pictures > 0),
        labels,
        draft.instruction,
        pictures,
        draft.unclear,
        len(labels) > 1 and all(map(_is_like_an_id, draft.docs)),
    )


def _is_like_an_id(doc: Entry) -> bool:
    return doc.id is None and bool(_LIKE_AN_ID.fullmatch(str(doc.text)))


def _body(draft: Draft, labels: list[float], teacher: list[float] | None) -> bytes:
    """A Group's fields in their order. The data's fingerprint is made of these bytes, so they must stay as they are."""
    docs = list(map(tuple, draft.docs))
    return encode([tuple(draft.query), docs, labels, teacher, draft.instruction, draft.retriever, draft.missed])


def _tags(labels: list[float], has_teacher: bool, has_picture: bool) -> int:
    tags = 0
    if any(labels):
        tags |= HAS_POSITIVE
    if not all(labels):
        tags |= HAS_NEGATIVE
    if len(labels) > 1:
        tags |= HAS_PAIR
    if len(set(labels)) > 1:
        tags |= HAS_GRADES
    if has_teacher:
        tags |= HAS_TEACHER
    if has_picture:
        tags |= HAS_PICTURE
    return tags


def _plain_row(record: dict[str, Any]) -> _Row | None:
    """A short cut for the usual row of a large set: a query and two lists of texts, with nothing to mend or report.

    It gives what `_checked(formats.draft(record))` would, in a third of the time. For any other row it gives None.
    """
    if record.keys() != {"query", "pos", "neg"}:
        return None
    query, pos, neg = record["query"], record["pos"], record["neg"]
    if not (pos and neg and isinstance(pos, list) and isinstance(neg, list)):
        return None
    docs = pos + neg
    for text in (query, *docs):
        if not isinstance(text, str) or not text.strip() or "\r" in text:
            return None
    if len(set(docs)) < len(docs) or _LIKE_AN_ID.fullmatch(docs[0]):
        return None
    labels = [1.0] * len(pos) + [0.0] * len(neg)
    body = encode([(query, (), None), [(text, (), None) for text in docs], labels, None, None, None, ()])
    tags = HAS_POSITIVE | HAS_NEGATIVE | HAS_GRADES | HAS_PAIR
    return _Row(formats.NATIVE, None, encode((query, ())), body, None, tags, labels, None, 0)


def _joined(parts: list[Draft]) -> Draft:
    """One draft from those that share a query. Triplets repeat their positive; pairs stay, repeats and all."""
    first = parts[0]
    whole = Draft(first.format, Entry(*first.query), [], [], instruction=first.instruction)
    teacher = []
    retriever = []
    seen = set()
    for part in parts:
        for at, (doc, label) in enumerate(zip(part.docs, part.labels, strict=True)):
            if part.format not in (formats.LABELLED_PAIRS, formats.UNLABELLED_PAIRS):
                if (encode(doc), label) in seen:
                    continue
                seen.add((encode(doc), label))
            whole.docs.append(Entry(*doc))
            whole.labels.append(label)
            if part.teacher:
                teacher.append(part.teacher[at])
            if part.retriever:
                retriever.append(part.retriever[at])
    whole.teacher = teacher if len(teacher) == len(whole.docs) else None
    whole.retriever = retriever if len(retriever) == len(whole.docs) else None
    return whole


def _join_stored(stored: tuple[str, list[bytes]]) -> tuple[str, _PartialRow | _Row | BadRow]:
    place, bodies = stored
    try:
        return place, _checked(_joined([Draft(**orjson.loads(body)) for body in bodies]))
    except BadRow as problem:
        return place, problem


class _HeaderlessTable:
    """Names the columns of a table that has no header, going by its first row."""

    def __init__(self, pool: Pool, is_run: bool) -> None:
        self.pool = pool
        self.is_run = is_run
        self.columns: list[str] = []
        self.first_grades: list[float] = []

    def named(self, cells: list[Any], place: str) -> dict[str, Any]:
        self.columns = self.columns or self._name_columns(cells)
        if len(cells) != len(self.columns):
            raise BadRow(f"{len(cells)} values, where the first row has {len(self.columns)}")
        if self.columns[-1] == "relevance":
            grade = as_number(cells[-1], "the third column")
            if len(self.first_grades) < 3:
                self.first_grades.append(grade)
            if grade > 9 or self.first_grades == [1, 2, 3]:
                raise UserError(f"{place}: {_THREE_COLUMNS}")
        return dict(zip(self.columns, cells, strict=True))

    def _name_columns(self, cells: list[Any]) -> list[str]:
        """Three ids and numbers are a ranking, MS MARCO's triples or qrels."""
        encode(cells)  # which refuses what is not valid text
        if len(cells) != 3 or not self.pool.done or not self.pool.find("queries", str(cells[0]).strip()):
            return formats.name_columns(cells)
        last = as_id(cells[2], "the third column")
        if self.is_run:
            return ["query_id", "corpus_id", "rank" if last in ("0", "1") else "run_score"]
        if not (last.isdigit() and len(last) == 1) and self.pool.find("corpus", last):
            return ["query_id", formats.POSITIVE_IDS[0], formats.NEGATIVE_IDS[0]]
        return ["query_id", "corpus_id", "relevance"]


class Reader:
    """Fills one index with groups.

    For a retriever, a pair with no label is a positive one; and a run gives negatives to train on, but no candidates
    to evaluate on, as those are the whole corpus.
    """

    def __init__(self, builder: Builder, lookup: Lookup, for_retriever: bool = False) -> None:
        self.builder = builder
        self.for_retriever = for_retriever
        self.db = builder.db
        self.db.execute("CREATE TEMP TABLE partial (query BLOB, body BLOB, place TEXT)")
        self.db.execute("CREATE TABLE inline_corpus (body BLOB)")  # a collection's, which no --corpus names
        self.pool = Pool(builder, lookup)
        self.lookup = lookup
        self.accept = builder.options.accept
        self.judgements = judgements.Judgements(builder, self.pool)
        self.teachers_aside = hashlib.sha256()
        self.facts = builder.facts
        self.facts |= {"pairs": 0, "positives": 0, "top_grade": 0.0, "least_grade": TOP_GRADE}
        self.facts["most_pictures"] = [0, ""]  # that are shown together, and where
        self.facts["instructions"] = []  # the first two that differ
        self.facts["teachers_aside"] = ""  # a digest of the scores that the data's fingerprint leaves out
        self.facts["unclear_labels"] = {}  # for scores and for classes, the first place
        self.are_labels_explained = (
            self.lookup.positive_above is not None or self.lookup.positive_class or "odd-labels" in self.accept
        )
        self.sizes = array("i")  # those of `groups.Sizes`, a row after another
        self.rows_like_ids = Counter[str]()  # by file

    def read(self, sources: Sequence[str]) -> None:
        """Read the sources, and the corpus, the queries and the runs that go with them."""
        beside = {"corpus": list(self.lookup.corpus), "queries": list(self.lookup.queries), "top_ranked": []}
        data = []
        for position, source in enumerate(sources):
            self.builder.watch(location(source))
            rows, found = beir_files(source, self.builder.split)
            self.builder.positions.setdefault(rows, position)
            data.append(rows)
            for kind, paths in beside.items():
                paths += found.get(kind, [])
            if found.get("left_out"):
                self.builder.warn(source, f"files that are left out: {', '.join(found['left_out'])}")
        for kind in ("corpus", "queries"):
            for source in beside[kind]:
                self.pool.read(kind, source)
        for source in data:
            self._read_rows(source)
        if self.builder.split == "train" or not self.for_retriever:
            for source in self.lookup.run or beside["top_ranked"]:
                self._read_run(source)
        for place, joined in parallel.ordered_map(_join_stored, self._parts_by_query()):
            self._store_or_reject(joined, place)
        for place, draft in self.judgements.drafts():
            self._store_or_reject(draft, place)
        self._doubt_ids()
        self.db.execute("CREATE TABLE sizes AS SELECT ? AS counts", (self.sizes,))

    def _doubt_ids(self) -> None:
        """A few rows of numbers or codes are texts. A file that is mostly such rows lacks its corpus."""
        if not self.rows_like_ids:
            return
        self.builder.flush()
        totals = Counter(place.rpartition(":")[0] for (place,) in self.db.execute("SELECT place FROM rows"))
        doubt = Doubt("ids-as-texts", "the candidates look like ids, and not texts", "look them up with --corpus")
        for file, count in self.rows_like_ids.items():
            if 2 * count > totals[file]:
                if doubt.kind not in self.accept:
                    raise UserError(f"{file}: {doubt.refusal}")
                self.builder.warn(file, doubt.problem)

    def _read_run(self, source: str) -> None:
        if not self.judgements.has_qrels:
            if self.builder.split == "score":  # in training it may be meant for another of the sets
                self.builder.fail()
                raise UserError(f"--run {source} goes with qrels, and the rows list their own candidates: leave it out")
            self.builder.watch(source)  # which keeps an output from replacing it
            self.builder.warn(source, "--run goes with qrels, and is not used for rows that list their candidates")
            return
        before = self.judgements.run_rows
        self._read_rows(source, is_run=True)
        if self.judgements.run_rows == before:
            self.builder.fail()
            raise UserError(f"--run {source} has no rows")

    def _read_rows(self, source: str, is_run: bool = False) -> None:
        headerless = _HeaderlessTable(self.pool, is_run)
        has_pool = bool(self.pool.done)

        def convert(record: Any, place: str) -> Collection | Judgement | Draft | _PartialRow | _Row:
            """As far as a record can be taken without the pool."""
            has_header = isinstance(record, dict)
            record = record if has_header else headerless.named(record, place)
            if not has_pool and not is_run and (plain := _plain_row(record)):
                return plain
            judgement = judgements.judgement(record)
            if is_run and not (judgement and judgement.is_run):
                raise UserError(f"--run {source} is no TREC run: its lines are QUERY Q0 DOCUMENT RANK SCORE TAG")
            if by_ids := judgement or judgements.collection(record):
                return by_ids
            draft = self._draft(record)
            if not has_header:
                draft.partial = True
                draft.format = "MS MARCO triples" if len(draft.docs) == 2 else draft.format
            if has_pool or _refers_elsewhere(draft):
                return draft
            return _checked(draft)

        def take(found: Collection | Judgement | Draft | _PartialRow | _Row, place: str) -> None:
            self.builder.recognised(source, found.format)
            if isinstance(found, Collection):
                self._add_collection(found, place)
                return
            if isinstance(found, Judgement):
                self.judgements.add(found, place)
                return
            if isinstance(found, Draft):
                self.pool.resolve(found, self.pool.picture_folder(source, place))
                found = _checked(found)
            self._store(found, place)

        kind = "run" if is_run else ""
        if has_pool:  # naming columns then looks into the database, which only this process may do
            self.builder.read(source, formats.NAMES, lambda record, place: take(convert(record, place), place), kind)
        else:
            self.builder.read(source, formats.NAMES, take, kind, convert)

    def _draft(self, record: dict[str, Any]) -> Draft:
        """The record's draft, with the positives that the flags choose."""
        if self.lookup.positive_class:
            choose_class(record, self.lookup.positive_class)
        needs_label = self.builder.split != "score"
        draft = formats.draft(record, needs_label, self.for_retriever, "swift-labels" not in self.accept)
        if draft.is_rated and self.lookup.positive_above:
            draft.labels = above(draft.labels, self.lookup.positive_above)
            draft.missed = [grade for grade in draft.missed if grade > self.lookup.positive_above]
            draft.warning = None  # that any score above 0 marks a positive
        return draft

    def _add_collection(self, found: Collection, place: str) -> None:
        for kind, items in found.texts.items():
            for item in items:
                self.pool.add(kind, str(item.id), Stored(encode(item), "", ""))
        self.db.executemany("INSERT INTO inline_corpus VALUES (?)", ((encode(doc),) for doc in found.texts["corpus"]))
        self.facts["has_corpus"] = True
        for judgement in found.qrels:
            self.judgements.add(judgement, place)

    def _parts_by_query(self) -> Iterator[tuple[str, list[bytes]]]:
        """For each query, in the order of the files: the place of its first part, and all its parts."""
        (count,) = self.db.execute("SELECT count(*) FROM partial").fetchone()
        with closing(log.Progress("grouping by query", count)) as progress:
            rows = self.db.execute(
                "SELECT min(rowid) OVER (PARTITION BY query) AS first, place, body FROM partial ORDER BY first, rowid"
            )
            for _, members in itertools.groupby(rows, key=lambda row: row[0]):
                _, places, bodies = zip(*members, strict=True)
                yield places[0], list(bodies)
                progress.advance(len(bodies))

    def _store_or_reject(self, found: Draft | _PartialRow | _Row | BadRow, place: str) -> None:
        try:
            if isinstance(found, BadRow):
                raise found
            self._store(_checked(found) if isinstance(found, Draft) else found, place)
        except BadRow as problem:
            self.builder.reject(place, problem)

    def _store(self, row: _PartialRow | _Row, place: str) -> None:
        if row.warning:
            self.builder.warn(place, row.warning)
        if row.unclear and not self.are_labels_explained:
            self.facts["unclear_labels"].setdefault(row.unclear, place)
        if isinstance(row, _PartialRow):
            self.db.execute("INSERT INTO partial VALUES (?, ?, ?)", (row.query, row.body, place))
            return
        self.builder.add(row.body, place, row.tags, row.query, row.without_teacher)
        facts = self.facts
        if row.without_teacher:
            self.teachers_aside.update(row.body)
            facts["teachers_aside"] = self.teachers_aside.hexdigest()[:8]
        if row.looks_like_ids:
            self.rows_like_ids[place.rpartition(":")[0]] += 1
        positives = len(row.labels) - row.labels.count(0.0)
        least = min(row.labels, default=TOP_GRADE)
        self.sizes.extend((len(row.labels), positives, row.labels.count(least)))
        facts["pairs"] += len(row.labels)
        facts["positives"] += positives
        facts["top_grade"] = max([facts["top_grade"], *row.labels])
        facts["least_grade"] = min(facts["least_grade"], least)
        if len(facts["instructions"]) < 2 and row.instruction not in facts["instructions"]:
            facts["instructions"].append(row.instruction)
        most, _ = facts["most_pictures"]
        if row.pictures > most:
            facts["most_pictures"] = [row.pictures, place]
