"""A reranker's training and dev sets, and the candidates that each epoch draws."""

from collections.abc import Sequence
from dataclasses import replace

from engine import log, schedule
from engine.data import index, sets
from engine.distributed import World
from engine.errors import Doubt, UserError
from engine.rerank.options import Reranking
from engine.retrieval import reading
from engine.retrieval.groups import NOTHING_TO_RANK as NOTHING_TO_RANK
from engine.retrieval.groups import Group as Group
from engine.retrieval.groups import Groups as Groups
from engine.retrieval.groups import Item as Item
from engine.retrieval.groups import Lookup as Lookup
from engine.retrieval.groups import Sizes, data_format
from engine.retrieval.groups import Sources as Sources
from engine.retrieval.groups import read as read
from engine.retrieval.groups import read_corpus as read_corpus
from engine.retrieval.labels import refuse_unclear

import numpy as np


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


def load(cfg: Reranking, world: World, needs: int, loss: str) -> tuple[Groups, dict[str, Groups]]:
    """The rows with what `loss` needs, and the dev sets; without `--train`, code search over the standard library."""
    # A recipe's own config need not have the flags that are read with getattr.
    train, dev = sets.load(cfg, world, data_format(cfg), getattr(cfg, "default_data", "code_search"))
    queries = getattr(cfg, "dev_queries", None)
    depth = getattr(cfg, "dev_depth", None)
    size = getattr(cfg, "group_size", None)
    usable = _usable(train, needs, loss, cfg.accept)
    if size:
        plan = schedule.plan(len(usable), vars(cfg))
        _report_coverage(usable.sizes(), size, plan.total_steps / plan.steps_per_epoch)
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


def _report_coverage(sizes: Sizes, size: int, epochs: float) -> None:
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
