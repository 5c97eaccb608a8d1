"""The one type that every reranking format becomes, and sets of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from engine import files
from engine.data import index, pictures, sets
from engine.data.pictures import Picture
from engine.distributed import World
from engine.errors import UserError
from engine.retrieval import reading
from engine.retrieval.pool import Lookup as Lookup
from engine.retrieval.pool import Pool, cache_key
from engine.retrieval.pool import Sources as Sources

import numpy as np
import orjson

T = TypeVar("T")
NOTHING_TO_RANK = (
    "no query has both a better and a worse candidate, so the metrics say nothing: "
    "give its ranking with --run, or make candidate lists with mine_negatives.py --top-k"
)


def whole_grades(labels: Sequence[float]) -> list[int]:
    """One query's labels as they are if all are whole numbers, or else in hundredths."""
    scale = 1 if all(float(label).is_integer() for label in labels) else 100
    return [math.ceil(round(label * scale, 6)) for label in labels]


class Item(NamedTuple):
    """A query or a document."""

    text: str
    pictures: tuple[Picture, ...] = ()
    id: str | None = None


@dataclass(frozen=True)
class Group:
    """A query and its candidates. A label above 0 marks a positive, and is its grade."""

    query: Item
    docs: list[Item]
    labels: list[float]
    teacher: list[float] | None = None
    instruction: str | None = None
    retriever: list[float] | None = None  # the first stage's scores
    missed: Sequence[float] = ()  # grades of positives that aren't among the candidates
    listed: Sequence[int] = ()  # candidates that also go into one listwise prompt, in that order

    @property
    def grades(self) -> list[int]:
        """The labels and then the missed ones, as trec_eval takes them."""
        return whole_grades([*self.labels, *self.missed])

    def take(self, places: Sequence[int]) -> "Group":
        """Only these candidates. The positives among the rest count as missed."""

        def pick(values: list[T]) -> list[T]:
            return [values[at] for at in places]

        chosen = set(places)
        left_out = [label for at, label in enumerate(self.labels) if label > 0 and at not in chosen]
        return replace(
            self,
            docs=pick(self.docs),
            labels=pick(self.labels),
            teacher=self.teacher and pick(self.teacher),
            retriever=self.retriever and pick(self.retriever),
            missed=[*self.missed, *left_out],
        )


class Sizes(NamedTuple):
    """Counts with a value for each group."""

    candidates: np.ndarray
    positives: np.ndarray
    worst: np.ndarray  # the candidates that have the group's lowest label


def _item(rows: index.Rows, stored: list[Any]) -> Item:
    text, digests, name = stored
    shown = tuple(pictures.find(rows, digest) for digest in digests) if digests else ()
    return Item(text, shown, name)


class Groups(Sequence[Group]):
    """The `chosen` rows of an index, each cut to `depth` candidates."""

    def __init__(self, rows: index.Rows, chosen: np.ndarray | None = None, depth: int | None = None) -> None:
        self.rows = rows
        self.depth = depth
        self.chosen = np.arange(len(rows)) if chosen is None else chosen
        self.files = rows.files[self.chosen]  # for each group, its source's position in --train
        self.is_text_only = rows.tags[self.chosen] & reading.HAS_PICTURE == 0
        self.fingerprint = rows.fingerprint
        if depth or chosen is not None:
            self.fingerprint += f" {files.digest(len(self), depth)[:8]}"

    @property
    def instruction(self) -> str | None:
        """The one that every row has, if there is such."""
        first, *others = self.rows.facts["instructions"]
        return None if others else first

    def inline_corpus(self) -> list[Item]:
        """The documents of a file that holds its own corpus, whether a query lists them or not."""
        bodies = self.rows.db.execute("SELECT body FROM inline_corpus") if self.rows.facts.get("has_corpus") else ()
        return [_item(self.rows, orjson.loads(body)) for (body,) in bodies]

    def sizes(self) -> Sizes:
        """Of the groups as they were read, before any cut to `depth`."""
        (counts,) = self.rows.db.execute("SELECT counts FROM sizes").fetchone()
        return Sizes(*np.frombuffer(counts, np.int32).reshape(-1, 3)[self.chosen].T)

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, at: Any) -> Any:
        query, docs, *rest = self.rows[self.chosen[at]]
        group = Group(_item(self.rows, query), [_item(self.rows, doc) for doc in docs], *rest)
        if not self.depth or len(docs) <= self.depth:
            return group
        if group.retriever:
            keys = np.negative(group.retriever)
        else:  # files list positives first, so the cut follows the content's digest
            keys = np.array([files.digest(group.query.text, [text, digests]) for text, digests, _ in docs])
        return group.take(np.argsort(keys, kind="stable")[: self.depth].tolist())


def _details(rows: index.Rows) -> list[str]:
    counts = [f"{rows.facts['pairs']:,} pairs", f"{rows.facts['positives']:,} positive"]
    with_pictures = np.count_nonzero(rows.tags & reading.HAS_PICTURE)
    if with_pictures:
        counts.append(f"{with_pictures:,} queries with pictures")
    return counts


def data_format(lookup: Lookup) -> sets.Format:
    """Queries with their candidates, in any of the formats that we know."""

    def fill(builder: index.Builder, sources: Sequence[str]) -> None:
        reading.Reader(builder, lookup).read(sources)

    return sets.Format(fill, cache_key(lookup), "query", _details)


def read(sources: Sequence[str], cfg: Lookup, world: World, name: str, split: str) -> index.Rows:
    """Collective. `sets.read` in that format."""
    return sets.read(sources, cfg, world, data_format(cfg), name, split)


class _Corpus(Sequence[Item]):
    def __init__(self, rows: index.Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, at: Any) -> Any:
        return _item(self.rows, self.rows[at])


def read_corpus(sources: Sequence[str], cfg: Sources, world: World) -> Sequence[Item]:
    """A corpus's texts, which stay on disk."""

    def fill(builder: index.Builder) -> None:
        builder.needs_columns = False  # they may be those of the data
        pool = Pool(builder, cfg)
        for source in sources:
            pool.read("corpus", source)
        for (body,) in builder.db.execute("SELECT body FROM pool ORDER BY rowid"):
            _, images, _ = orjson.loads(body)
            if images:
                raise UserError("BM25 and embedders can't rank a corpus with pictures: give a ranking as --run")
            builder.add(body, "")

    return _Corpus(world.host_first(lambda: index.index(sources, cfg, "train", fill, cache_key(cfg))))
