"""The one type that every reranking format becomes, and the training and dev sets that are made of it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from engine import files, log
from engine.config import Reading, Settings, flag
from engine.data import index, pictures, sets, stdlib
from engine.data.pictures import Picture
from engine.distributed import World
from engine.errors import UserError
from engine.rerank import reading
from engine.rerank.pool import Pool

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Lookup(Settings):
    corpus: tuple[str, ...] = flag((), "Documents by id, for qrels, runs, Tevatron ids and M-BEIR.", path=True)
    queries: tuple[str, ...] = flag((), "Queries by id, for qrels and runs.", path=True)
    run: tuple[str, ...] = flag((), "TREC runs whose documents are the candidates for qrels.", path=True)
    instructions: str | None = flag(None, "M-BEIR's table of instructions.", path=True)
    image_root: str | None = flag(None, "Where pictures' paths start. None: beside the file.", path=True)


@dataclass(frozen=True, kw_only=True)
class Sources(Lookup, Reading):
    """All that `read` needs to know."""


NOTHING_TO_RANK = (
    "no query has both a better and a worse candidate, so the metrics say nothing: "
    "give its ranking with --run, or make candidate lists with mine_negatives.py --top-k"
)


class Item(NamedTuple):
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
        """The labels and then the missed ones, as trec_eval takes them: whole, or else in hundredths."""
        labels = [*self.labels, *self.missed]
        scale = 1 if all(float(label).is_integer() for label in labels) else 100
        return [math.ceil(round(label * scale, 6)) for label in labels]

    def take(self, places: Sequence[int]) -> "Group":
        """Only these candidates. The positives among the rest count as missed."""

        def pick(values: Any) -> Any:
            return values and [values[at] for at in places]

        chosen = set(places)
        missed = [*self.missed, *(label for at, label in enumerate(self.labels) if label > 0 and at not in chosen)]
        parts = {name: pick(getattr(self, name)) for name in ("docs", "labels", "teacher", "retriever")}
        return replace(self, missed=missed, **parts)


class Groups(Sequence[Group]):
    """The `chosen` rows of an index, each cut to `depth` candidates."""

    def __init__(self, rows: index.Rows, chosen: Any = None, depth: int | None = None) -> None:
        self.rows, self.depth = rows, depth
        self.chosen = np.arange(len(rows)) if chosen is None else chosen
        self.fingerprint = rows.fingerprint + (
            f" {files.digest(len(self), depth)[:8]}" if depth or chosen is not None else ""
        )
        self.files = rows.files[self.chosen]  # for each group, its source's position in --train
        self.is_text_only = rows.tags[self.chosen] & reading.HAS_PICTURE == 0

    @property
    def instruction(self) -> str | None:
        """The one that every row has, if there is such."""
        first, *others = self.rows.facts["instructions"]
        return None if others else first

    def __len__(self) -> int:
        return len(self.chosen)

    def _item(self, stored: list[Any]) -> Item:
        return Item(stored[0], tuple(pictures.find(self.rows, digest) for digest in stored[1]), stored[2])

    def __getitem__(self, at: Any) -> Any:
        query, docs, *rest = self.rows[self.chosen[at]]
        group = Group(self._item(query), [self._item(doc) for doc in docs], *rest)
        if not self.depth or len(docs) <= self.depth:
            return group
        # Files list positives first, so without a retriever's scores the cut follows the content's digest.
        keys: list[Any] = [-score for score in group.retriever or ()] or [
            files.digest(query[0], doc[:2]) for doc in docs
        ]
        return group.take(sorted(range(len(docs)), key=keys.__getitem__)[: self.depth])


def read(sources: Sequence[str], cfg: Any, world: World, name: str, split: str) -> index.Rows:
    """Index the sources, once per host, and say what they hold."""

    def fill(builder: index.Builder) -> None:
        reading.Reader(builder).read(sources)

    settings = [getattr(cfg, key) for key in Lookup.__annotations__]
    rows = world.host_first(lambda: index.index(sources, cfg, split, fill, settings))
    counts = f"{len(rows):,} queries, {rows.facts['pairs']:,} pairs, {rows.facts['positives']:,} positive"
    shown = np.count_nonzero(rows.tags & reading.HAS_PICTURE)
    rows.report(name, counts + f", {shown:,} queries with pictures" * bool(shown))
    return rows


class _Corpus(Groups):
    def __getitem__(self, at: Any) -> Any:
        return self._item(self.rows[at])


def read_corpus(sources: Sequence[str], cfg: Any, world: World) -> Sequence[Any]:
    """A corpus's texts, as Items by index."""

    def fill(builder: index.Builder) -> None:
        pool = Pool(builder)
        for source in sources:
            pool.read("corpus", source)
        for (body,) in builder.db.execute("SELECT body FROM pool ORDER BY rowid"):
            text, images, name = json.loads(body)
            if images:
                raise UserError("BM25 can't rank a corpus with pictures: give a retriever's ranking as --run")
            builder.add([text, [], name], "")

    return _Corpus(world.host_first(lambda: index.index(sources, cfg, "dev", fill)))


def _usable(rows: index.Rows, needs: int, loss: str) -> Groups:
    """The rows that `loss` can learn from."""
    if needs & reading.HAS_TEACHER and len(lacking := np.flatnonzero(rows.tags & reading.HAS_TEACHER == 0)):
        raise UserError(f"{rows.place(lacking[0])}: --loss {loss} needs a teacher's scores (pos_scores and neg_scores)")
    if not needs and rows.facts["least_grade"] == rows.facts["top_grade"]:
        needs = reading.HAS_GRADES
    usable = (rows.tags & needs == needs) & (rows.tags & (reading.HAS_POSITIVE | reading.HAS_NEGATIVE) > 0)
    if not usable.any():
        raise UserError(
            f"no training query has both a positive and a negative, as --loss {loss} needs: add negatives with "
            "recipes/mine_negatives.py, or train on graded labels with --loss bce or listnet"
        )
    if len(left_out := np.flatnonzero(~usable)):
        places = ", ".join(rows.place(at) for at in left_out[:3]) + ", …" * (len(left_out) > 3)
        log.warn(
            f"{len(left_out):,} queries lack a positive or a negative, which --loss {loss} needs: left out ({places})"
        )
    return Groups(rows, np.flatnonzero(usable) if len(left_out) else None)


def load(cfg: Any, world: World, needs: int, loss: str) -> tuple[Groups, dict[str, Groups]]:
    """The rows with what `loss` needs, and the dev sets; without `--train`, code search over the standard library."""
    train, dev = sets.load(
        cfg,
        world,
        lambda paths, name, train: read(paths, cfg, world, name, "dev" if train else "train"),
        lambda: stdlib.embedded(stdlib.code_search, {"train": 800, "dev": 200}),
        "queries",
    )

    queries, depth = getattr(cfg, "dev_queries", None), getattr(cfg, "dev_depth", None)

    def subset(name: str, rows: index.Rows) -> Groups:
        if not np.any(rows.tags & reading.HAS_GRADES):
            raise UserError(f"--dev {name}: {NOTHING_TO_RANK}")
        return Groups(rows, np.sort(np.random.default_rng(0).permutation(len(rows))[:queries]), depth)

    return _usable(train, needs, loss), {name: subset(name, rows) for name, rows in dev.items()}


def draw(group: Group, size: int, listwise: int, *key: int) -> Group:
    """`size` candidates, a quarter of them positive where there are enough, as a pure function of `key`.

    With `listwise`, the best of them and up to `listwise - 1` worse ones are also put in random order for one prompt.
    """
    rng, labels = np.random.default_rng(key), np.array(group.labels)
    if len(labels) > size:
        order = rng.permutation(len(labels))
        better, worse = order[labels[order] > labels.min()], order[labels[order] == labels.min()]
        count = min(len(better), max(1, size // 4, size - len(worse)))
        group = group.take(sorted([*better[:count], *worse[: size - count]] if size > 1 else order[:1]))
    if listwise:
        order = rng.permutation(len(group.labels)).tolist()
        best = max(order, key=group.labels.__getitem__)
        others = [at for at in order if group.labels[at] < group.labels[best]][: rng.integers(1, listwise)]
        group = replace(group, listed=rng.permutation([best, *others]).tolist() if others else ())
    return group
