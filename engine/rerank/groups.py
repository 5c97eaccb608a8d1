"""The one type that every reranking format becomes, and the training and dev sets that are made of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from engine import files, log, schedule
from engine.config import NOT_NEGATIVE, Reading, Settings, flag
from engine.data import index, pictures, sets, stdlib
from engine.data.doubts import Doubt
from engine.data.pictures import Picture
from engine.distributed import World
from engine.errors import UserError
from engine.rerank import embedded, reading
from engine.rerank.labels import refuse_unclear
from engine.rerank.pool import Pool

import numpy as np
import orjson

if TYPE_CHECKING:
    from engine.rerank.options import Reranking

T = TypeVar("T")
NOTHING_TO_RANK = (
    "no query has both a better and a worse candidate, so the metrics say nothing: "
    "give its ranking with --run, or make candidate lists with mine_negatives.py --top-k"
)


@dataclass(frozen=True, kw_only=True)
class Lookup(Settings):
    """The files that rows refer to, and what their labels mean."""

    corpus: tuple[str, ...] = flag((), "Documents by id, for qrels, runs, Tevatron ids and M-BEIR.", path=True)
    queries: tuple[str, ...] = flag((), "Queries by id, for qrels and runs.", path=True)
    run: tuple[str, ...] = flag((), "TREC runs whose documents are the candidates for qrels.", path=True)
    instructions: str | None = flag(None, "M-BEIR's table of instructions.", path=True)
    image_root: str | None = flag(None, "Where pictures' paths start. None: beside the file.", path=True)
    positive_above: float | None = flag(None, "Only a label above this marks a positive.", NOT_NEGATIVE, free=True)
    positive_class: str | None = flag(None, "Only this label, a number or a name, marks a positive.", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positive_above and self.positive_class:
            raise UserError("--positive-above and --positive-class each choose the positives: leave one out")


@dataclass(frozen=True, kw_only=True)
class Sources(Lookup, Reading):
    """All that `read` needs to know."""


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
    return Item(text, tuple(pictures.find(rows, digest) for digest in digests), name)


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


def read(sources: Sequence[str], cfg: "Sources | Reranking", world: World, name: str, split: str) -> index.Rows:
    """Index the sources, once per host, and say under `name` what they hold. `split` is train, dev or score."""

    def fill(builder: index.Builder) -> None:
        reading.Reader(builder).read(sources)

    settings = [getattr(cfg, setting.name) for setting in fields(Lookup)]
    rows = world.host_first(lambda: index.index(sources, cfg, split, fill, settings))
    counts = f"{log.counted(len(rows), 'query')}, {rows.facts['pairs']:,} pairs, {rows.facts['positives']:,} positive"
    with_pictures = np.count_nonzero(rows.tags & reading.HAS_PICTURE)
    if with_pictures:
        counts += f", {with_pictures:,} queries with pictures"
    rows.report(name, counts)
    return rows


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
        pool = Pool(builder)
        for source in sources:
            pool.read("corpus", source)
        for (body,) in builder.db.execute("SELECT body FROM pool ORDER BY rowid"):
            _, images, _ = orjson.loads(body)
            if images:
                raise UserError("BM25 and embedders can't rank a corpus with pictures: give a ranking as --run")
            builder.add(body, "")

    return _Corpus(world.host_first(lambda: index.index(sources, cfg, "train", fill)))


def _usable(rows: index.Rows, needs: int, loss: str, accept: Sequence[str] = ()) -> Groups:
    """The rows that `loss` can learn from: those that have all the tags in `needs`."""
    if not needs & reading.HAS_TEACHER:
        refuse_unclear(rows, takes_scores=not needs & reading.HAS_POSITIVE)
    without_teacher = np.flatnonzero(rows.tags & reading.HAS_TEACHER == 0)
    if needs & reading.HAS_TEACHER and len(without_teacher):
        place = rows.place(without_teacher[0])
        raise UserError(f"{place}: --loss {loss} needs a teacher's scores (pos_scores and neg_scores)")
    if not needs and rows.facts["least_grade"] == rows.facts["top_grade"]:
        needs = reading.HAS_GRADES
    has_candidates = rows.tags & (reading.HAS_POSITIVE | reading.HAS_NEGATIVE) > 0
    usable = has_candidates & (rows.tags & needs == needs)
    if not (rows.tags & reading.HAS_POSITIVE).any() and not usable.any():
        raise UserError("no training query has a positive: give it as `pos`, or with a label above 0")
    if not usable.any():
        raise UserError(
            f"no training query has both a positive and a negative, as --loss {loss} needs: add negatives with "
            "recipes/mine_negatives.py, or train on graded labels with --loss bce or listnet"
        )
    left_out = np.flatnonzero(~usable)
    if len(left_out):
        places = ", ".join(map(rows.place, left_out[:3])) + (", …" if len(left_out) > 3 else "")
        problem = f"{len(left_out):,} queries lack a positive or a negative, which --loss {loss} needs"
        # A query with no positive has nothing to teach. One that only lacks negatives has.
        if np.count_nonzero(rows.tags[left_out] & reading.HAS_POSITIVE) > usable.sum() and "left-out" not in accept:
            remedy = "add negatives with recipes/mine_negatives.py"
            raise UserError(Doubt("left-out", f"{problem} ({places}), and {usable.sum():,} are left", remedy).refusal)
        log.warn(f"{problem}: left out ({places})")
    groups = Groups(rows, np.flatnonzero(usable) if len(left_out) else None)
    if needs & reading.HAS_TEACHER:
        groups.fingerprint += rows.facts["teachers_aside"]
    return groups


def _dev_subset(name: str, rows: index.Rows, queries: int | None, depth: int | None) -> Groups:
    refuse_unclear(rows, takes_scores=True)
    if not np.any(rows.tags & reading.HAS_GRADES):
        raise UserError(f"--dev {name}: {NOTHING_TO_RANK}")
    drawn = np.random.default_rng(0).permutation(len(rows))[:queries]
    return Groups(rows, np.sort(drawn), depth)


def load(cfg: "Reranking", world: World, needs: int, loss: str) -> tuple[Groups, dict[str, Groups]]:
    """The rows with what `loss` needs, and the dev sets; without `--train`, code search over the standard library."""
    train, dev = sets.load(
        cfg,
        world,
        lambda paths, name, train: read(paths, cfg, world, name, "dev" if train else "train"),
        lambda: stdlib.embedded(embedded.code_search, embedded.SIZES),
        "queries",
    )
    queries = getattr(cfg, "dev_queries", None)  # a recipe need not have these three flags
    depth = getattr(cfg, "dev_depth", None)
    size = getattr(cfg, "group_size", None)
    usable = _usable(train, needs, loss, cfg.accept)
    if size:
        plan = schedule.plan(len(usable), vars(cfg))
        _tell_of_draws(usable.sizes(), size, plan.total_steps / plan.steps_per_epoch)
    return usable, {name: _dev_subset(name, rows, queries, depth) for name, rows in dev.items()}


def expected_seen(sizes: Sizes, size: int, epochs: float) -> tuple[float, float]:
    """How many distinct pairs, and how many positive ones, `draw` is expected to give in so many epochs."""
    better = sizes.candidates - sizes.worst
    drawn = np.minimum(size, sizes.candidates)
    better_drawn = better / sizes.candidates if size == 1 else _better_drawn(better, sizes.worst, size)

    def seen(count: np.ndarray, each_epoch: np.ndarray) -> np.ndarray:
        chance = each_epoch / np.maximum(count, 1)
        return count * (1 - (1 - chance) ** int(epochs) * (1 - chance * (epochs % 1)))

    of_better = seen(better, better_drawn)
    of_worst = seen(sizes.worst, drawn - better_drawn)
    positives = of_better + of_worst * (sizes.positives == sizes.candidates)
    return float((of_better + of_worst).sum()), float(positives.sum())


def _tell_of_draws(sizes: Sizes, size: int, epochs: float) -> None:
    if sizes.candidates.max() <= size:
        return
    pairs, positives = expected_seen(sizes, size, epochs)
    log.say(
        f"an epoch draws --group-size {size} candidates a query, so --epochs {epochs:.3g} will see about "
        f"{pairs:,.0f} of the {sizes.candidates.sum():,} pairs, and {positives:,.0f} of the "
        f"{sizes.positives.sum():,} positives: raise either to see more"
    )


def draw(group: Group, size: int, listwise: int, *key: int) -> Group:
    """`size` candidates, a quarter of them positive where there are enough, as a pure function of `key`.

    With `listwise`, the best of them and up to `listwise - 1` worse ones are also put in random order for one prompt.
    """
    if len(group.labels) <= size and not listwise:
        return group
    rng = np.random.default_rng(key)
    if len(group.labels) > size:
        group = group.take(_draw_places(np.array(group.labels), size, rng))
    if listwise:
        order = rng.permutation(len(group.labels)).tolist()
        best = max(order, key=group.labels.__getitem__)
        worse = [at for at in order if group.labels[at] < group.labels[best]]
        others = worse[: rng.integers(1, listwise)]
        group = replace(group, listed=rng.permutation([best, *others]).tolist() if others else ())
    return group


def _draw_places(labels: np.ndarray, size: int, rng: np.random.Generator) -> list[int]:
    order = rng.permutation(len(labels))
    if size == 1:
        return order[:1].tolist()
    better = order[labels[order] > labels.min()]
    worst = order[labels[order] == labels.min()]
    count = _better_drawn(len(better), len(worst), size)
    return sorted([*better[:count], *worst[: size - count]])


def _better_drawn(better: np.ndarray | int, worst: np.ndarray | int, size: int) -> np.ndarray:
    """How many of a draw are above the group's lowest label."""
    return np.minimum(better, np.maximum(max(1, size // 4), size - worst))
