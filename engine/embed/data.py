"""An embedder's training set and dev sets, from any retrieval format and from plain pairs."""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine import files, log
from engine.data import index, sets
from engine.distributed import World
from engine.embed.inputs import Text
from engine.embed.options import Embedding
from engine.errors import UserError
from engine.retrieval import mining, reading
from engine.retrieval.groups import Group, Groups, Item
from engine.retrieval.labels import refuse_unclear
from engine.retrieval.pool import Lookup, cache_key

import numpy as np
import orjson

# A dev set's distinct documents, ordered by their digests so that a tie favours none for where a file has it.
_CORPUS = "CREATE TABLE corpus AS SELECT text, id, is_listed FROM found ORDER BY digest"
_FOUND = "CREATE TEMP TABLE found (digest BLOB PRIMARY KEY, text TEXT, id TEXT, is_listed INT)"
_IDS = "CREATE TABLE ids (digest BLOB, id TEXT, PRIMARY KEY (digest, id)) WITHOUT ROWID"  # of each text in the corpus


def content(text: str) -> str:
    """What two texts have in common if they are duplicates."""
    return " ".join(text.split())


def _digest(text: str) -> bytes:
    return hashlib.blake2b(content(text).encode(), digest_size=16).digest()


class Example(NamedTuple):
    """A query with the documents that were drawn for it."""

    query: Text
    documents: list[str]  # a positive, then negatives
    teacher: list[float] | None  # a score for each of those
    relevant: frozenset[str]  # the `content` of all its positives, drawn or not


class _Row(NamedTuple):
    """A group, with what all its examples share."""

    group: Group
    relevant: frozenset[str]
    is_positive: np.ndarray  # for each of its documents
    is_negative: np.ndarray


class Examples:
    """An example for each pair of a query and a positive; with `one_positive`, for each row that has a positive."""

    def __init__(self, groups: Groups, one_positive: bool = False) -> None:
        self.groups = groups
        self.fingerprint = groups.fingerprint + groups.rows.facts["teachers_aside"]
        self._counts = np.ones(len(groups), np.int64) if one_positive else groups.sizes().positives
        self._ends = np.cumsum(self._counts)  # for each row, the index after its last example
        self._keys = groups.rows.keys[groups.chosen]  # equal for rows with the same query
        self._by_key = np.argsort(self._keys, kind="stable")
        self._sorted_keys = self._keys[self._by_key]
        _, kinds, counts = np.unique(self._keys, return_inverse=True, return_counts=True)
        self._is_repeated = counts[kinds] > 1
        self._of_all_rows = functools.lru_cache(1024)(self._find_relevant)
        self._cached_row = functools.lru_cache(1024)(self._read_row)  # a class is one row, read for each of its pairs

    def __len__(self) -> int:
        return int(self._ends[-1])

    def draw(self, at: int, size: int, *key: int) -> Example:
        """An example's positive and up to `size - 1` of its row's negatives, as a pure function of `at` and `key`."""
        number = int(np.searchsorted(self._ends, at, "right"))
        has_several = self._counts[number] > 1
        row = self._cached_row(number) if has_several else self._read_row(number)
        group = row.group
        order = np.zeros(1, np.int64)
        if len(group.docs) > 1:
            order = np.random.default_rng([*key, at]).permutation(len(group.docs))
        if has_several:
            positive = np.flatnonzero(row.is_positive)[at - self._ends[number]]
        else:
            positive = order[row.is_positive[order]][0]
        drawn = [positive, *order[row.is_negative[order]][: size - 1]]
        teacher = group.teacher and [group.teacher[place] for place in drawn]
        return Example(query_of(group), [group.docs[place].text for place in drawn], teacher, row.relevant)

    def _read_row(self, number: int) -> _Row:
        group = self.groups[number]
        if self._is_repeated[number]:
            relevant = self._of_all_rows(int(self._keys[number]), group.instruction)
        else:
            relevant = _relevant([group])
        is_negative = np.array([content(doc.text) not in relevant for doc in group.docs])
        return _Row(group, relevant, np.array(group.labels) > 0, is_negative)

    def _find_relevant(self, key: int, instruction: str | None) -> frozenset[str]:
        """The positives of all the rows that have this query and this instruction."""
        first = np.searchsorted(self._sorted_keys, key, "left")
        end = np.searchsorted(self._sorted_keys, key, "right")
        rows = (self.groups[at] for at in self._by_key[first:end])
        return _relevant(row for row in rows if row.instruction == instruction)


def _relevant(rows: Iterable[Group]) -> frozenset[str]:
    judged = (pair for row in rows for pair in zip(row.docs, row.labels, strict=True))
    return frozenset(content(doc.text) for doc, label in judged if label > 0)


def query_of(group: Group) -> Text:
    """A row's query, with its instruction."""
    return Text(group.query.text, "query", group.instruction)


def _positives(group: Group) -> Group:
    return group.take([at for at, label in enumerate(group.labels) if label > 0])


class Corpus(Sequence[Item]):
    """A dev set's distinct documents, which stay on disk. `size` leaves out some of those that no row lists."""

    def __init__(self, rows: index.Rows, size: int | None = None) -> None:
        self.db = rows.db
        is_kept = np.fromiter((listed for (listed,) in self.db.execute("SELECT is_listed FROM corpus")), bool)
        room = max(0, (size or len(is_kept)) - int(is_kept.sum()))
        is_kept[np.flatnonzero(~is_kept)[:room]] = True
        self.rowids = np.flatnonzero(is_kept) + 1

    def __len__(self) -> int:
        return len(self.rowids)

    def __getitem__(self, at: Any) -> Any:
        text, name = self.db.execute("SELECT text, id FROM corpus WHERE rowid = ?", (int(self.rowids[at]),)).fetchone()
        return Item(text, id=name)

    def copies(self, at: int) -> list[Item]:
        """A document once for each id that its text has in the corpus. Only the split `score` keeps those."""
        item = self[at]
        ids = self.db.execute("SELECT id FROM ids WHERE digest = ?", (_digest(item.text),))
        return [item._replace(id=name) for (name,) in ids] or [item]


@dataclass(frozen=True)
class DevSet:
    """Queries with their positives, and the corpus in which those are to be found."""

    queries: list[Group]
    corpus: Corpus
    fingerprint: str


class Data(NamedTuple):
    """The training set, and the dev sets by name."""

    train: Examples
    dev: dict[str, DevSet]


def _store_corpus(builder: index.Builder) -> None:
    """The documents that the rows list, and those of any corpus. Where texts repeat, the first has its id kept."""
    db = builder.db
    db.execute(_FOUND)
    db.execute(_IDS)

    def is_in_corpus(name: str | None, text: str) -> bool:
        found = db.execute("SELECT body FROM pool WHERE kind = 'corpus' AND id = ?", (name,)).fetchone()
        return bool(found) and orjson.loads(found[0])[0] == text

    def add(document: list[Any], is_listed: bool) -> None:
        text, pictures, name = document
        if pictures:
            raise UserError("an embedder reads text alone, and the dev set's documents have pictures")
        digest = _digest(text)
        if not is_listed and builder.split == "score":
            db.execute("INSERT INTO ids VALUES (?, ?)", (digest, name))
        # Rows may each number their own documents, so only an id of the corpus says which document this is.
        if is_listed and not is_in_corpus(name, text):
            name = None
        db.execute("INSERT OR IGNORE INTO found VALUES (?, ?, ?, ?)", (digest, text, name, is_listed))

    for (body,) in db.execute("SELECT body FROM rows"):
        _, documents, *_ = orjson.loads(body)
        for document in documents:
            add(document, is_listed=True)
    for (body,) in db.execute("SELECT body FROM pool WHERE kind = 'corpus' ORDER BY rowid"):
        add(orjson.loads(body), is_listed=False)
    db.execute(_CORPUS)
    for (digest,) in db.execute("SELECT digest FROM found ORDER BY digest"):
        builder.hash.update(digest)


def _data_format(lookup: Lookup) -> sets.Format:
    """Pairs with no label are positives, and any split but train gets a corpus."""

    def fill(builder: index.Builder, sources: Sequence[str]) -> None:
        reading.Reader(builder, lookup, for_retriever=True).read(sources)
        builder.flush()
        with_pictures = np.flatnonzero(np.array(builder.tags) & reading.HAS_PICTURE)
        if len(with_pictures):
            query = "SELECT place FROM rows WHERE rowid = ?"
            (place,) = builder.db.execute(query, (int(with_pictures[0]) + 1,)).fetchone()
            raise UserError(f"{place}: an embedder reads text alone, and this row has a picture")
        if builder.split != "train":
            _store_corpus(builder)

    def details(rows: index.Rows) -> list[str]:
        positives = rows.facts["positives"]
        return [f"{positives:,} positives", f"{rows.facts['pairs'] - positives:,} negatives"]

    return sets.Format(fill, cache_key(lookup), "query", details)


def read(sources: Sequence[str], cfg: Lookup, world: World, name: str, split: str) -> index.Rows:
    """Collective. `sets.read` in an embedder's format."""
    return sets.read(sources, cfg, world, _data_format(cfg), name, split)


def dev_set(name: str, rows: index.Rows, queries: int | None = None, documents: int | None = None) -> DevSet:
    """The rows that `read` gave, as one entry for each query; perhaps only so many `queries` and `documents`."""
    if not rows.facts["positives"]:
        raise UserError(f"--dev {name}: no query has a positive")
    judged = [_positives(group) for group in mining.with_known_positives(Groups(rows))]
    if queries:  # one with no positive is not measured, and would take the place of one that is
        judged = [group for group in judged if group.docs or group.missed]
    drawn = np.sort(np.random.default_rng(0).permutation(len(judged))[:queries])
    corpus = Corpus(rows, documents)
    if len(corpus) < 2:
        raise UserError(f"--dev {name} has one document, so the metrics say nothing: give more with --corpus")
    log.say(f"{name}: {len(drawn):,} queries retrieve from {len(corpus):,} documents")
    fingerprint = f"{rows.fingerprint} {files.digest(len(drawn), len(corpus))[:8]}"
    return DevSet([judged[at] for at in drawn], corpus, fingerprint)


def _examples(rows: index.Rows, cfg: Embedding) -> Examples:
    refuse_unclear(rows)
    has_positive = rows.tags & reading.HAS_POSITIVE > 0
    if not has_positive.any():
        raise UserError("no training query has a positive: a label above 0 marks one")
    left_out = np.flatnonzero(~has_positive)
    if len(left_out):
        log.warn(f"{len(left_out):,} queries have no positive, and are left out (the first: {rows.place(left_out[0])})")
    groups = Groups(rows, np.flatnonzero(has_positive) if len(left_out) else None)

    has_negatives = cfg.group_size > 1 and np.any(rows.tags[has_positive] & reading.HAS_NEGATIVE)
    if min(cfg.batch_size, len(groups)) == 1 and not has_negatives:
        raise UserError("a step of one query and one document has no negative: raise --batch-size, or add negatives")
    without_teacher = np.flatnonzero(has_positive & (rows.tags & reading.HAS_TEACHER == 0))
    if cfg.distill and len(without_teacher):
        place = rows.place(without_teacher[0])
        raise UserError(f"{place}: --distill needs a teacher's scores (pos_scores and neg_scores)")
    if cfg.distill and not has_negatives:
        raise UserError("--distill compares a query's own documents: add negatives with recipes/mine_negatives.py")
    return Examples(groups, cfg.one_positive)


def load(cfg: Embedding, world: World) -> Data:
    """Collective. `--train` and `--dev`; without them, code search over Python's standard library."""
    train, dev = sets.load(cfg, world, _data_format(cfg), "code_pairs")
    dev_sets = {name: dev_set(name, rows, cfg.dev_queries, cfg.dev_documents) for name, rows in dev.items()}
    return Data(_examples(train, cfg), dev_sets)
