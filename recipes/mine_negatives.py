"""Mine hard negatives for training, or with --top-k write candidate lists for evaluation.

The ranking is BM25's over the corpus, or that of any TREC run given with --run.
"""

import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from engine import distributed, files, log
from engine.config import POSITIVE, Device, Model, flag, flags
from engine.errors import UserError
from engine.rerank import Reranker, evaluation, groups, mining, pool, templates
from engine.rerank.groups import Group, Groups


@dataclass(frozen=True, kw_only=True)
class Config(templates.Scoring, Device, groups.Sources, Model):
    """What to mine, and how."""

    data: tuple[str, ...] = flag((), "Queries with positives: a BEIR folder, qrels, pairs…", (bool, "given"))
    out: str = flag("", "The JSON Lines file to write.", (bool, "given"))
    negatives: int = flag(15, "Negatives a query, drawn from the window.", POSITIVE)
    window: tuple[int, int] = flag((1, 50), "First and last rank.", (lambda w: 1 <= w[0] <= w[1], "FIRST LAST, from 1"))
    top_k: int | None = flag(None, "Write each query's best so many, for evaluation, instead.", POSITIVE)
    teacher: str | None = flag(None, "A reranker whose scores are written, and that drops likely false negatives.")
    margin: float = flag(0.0, "Drop a negative that the teacher does not put this far below the best positive.")
    seed: int = flag(0, "Fixes the draw.")


def ranked(cfg: Config, world: distributed.World) -> Iterator[tuple[Group, Group]]:
    """Each query as it was judged, and as the retriever ranks it."""
    _, last_rank = cfg.window
    depth = cfg.top_k or last_rank
    judged = Groups(groups.read(cfg.data, replace(cfg, run=()), world, "data", "train"))
    judged.rows.refuse_overwriting(cfg.out)
    if cfg.run:
        qrels = [pool.beir_files(source, "train")[0] for source in cfg.data]
        runs = Groups(groups.read(qrels, cfg, world, "with the run", "dev"), depth=depth)
        runs.rows.refuse_overwriting(cfg.out)
        if len(runs) != len(judged) or not any(group.retriever for group in runs):
            raise UserError("--run needs qrels as --data, with the run's query ids and every document in the corpus")
        yield from zip(judged, runs, strict=True)
    else:
        corpus = mining.corpus(cfg.data, cfg)
        bm25 = mining.Bm25(groups.read_corpus(corpus, cfg, world) if corpus else mining.own_documents(judged))
        for group in mining.with_known_positives(judged):
            yield group, bm25(group, depth)


def windows(cfg: Config, world: distributed.World) -> Iterator[Group]:
    """Each query's positives and then its window of negatives, with the teacher's scores if there is one."""
    found = (mining.with_window(judged, ranking, *cfg.window) for judged, ranking in ranked(cfg, world))
    if not cfg.teacher:
        yield from found
        return
    teacher = None
    has_pictures = False
    while chunk := list(islice(found, 1024)):
        if not has_pictures and any(item.pictures for group in chunk for item in (group.query, *group.docs)):
            has_pictures = True
            teacher = None  # a model that serves text too is loaded anew, with its picture scorer
        teacher = teacher or Reranker.from_flags(cfg.teacher, cfg, world, pictures=has_pictures)
        for group, scores in evaluation.score(teacher.scorer, chunk, world):
            yield replace(group, teacher=scores)


def training_groups(cfg: Config, world: distributed.World, counts: Counter[str]) -> Iterator[Group]:
    """Each query with its positives and a draw of negatives. What is left out is added to `counts`."""
    rng = random.Random(cfg.seed)
    for group in windows(cfg, world):
        positives = [at for at, label in enumerate(group.labels) if label > 0]
        negatives = [at for at, label in enumerate(group.labels) if label == 0]
        if group.teacher and positives:
            ceiling = max(group.teacher[at] for at in positives) - cfg.margin
            kept = [at for at in negatives if group.teacher[at] < ceiling]
            counts["likely false negatives dropped"] += len(negatives) - len(kept)
            negatives = kept
        drawn = sorted(rng.sample(negatives, min(cfg.negatives, len(negatives))))
        if positives and drawn:
            yield group.take(positives + drawn)
        else:
            counts["queries left out for want of a positive or a negative"] += 1


def main(cfg: Config) -> Path:
    """Write the rows to `--out`, which is left as it was if there are none."""
    world = distributed.start(cfg)
    if cfg.model:
        raise UserError("a reranker helps with mining as the --teacher, not as --model")
    if cfg.top_k and cfg.teacher:
        raise UserError("--top-k writes the retriever's own candidates, so it takes no --teacher")
    counts = Counter[str]()
    if cfg.top_k:
        rows = (mining.candidate_row(ranking) for _, ranking in ranked(cfg, world))
    else:
        rows = (mining.training_row(group) for group in training_groups(cfg, world, counts))
    # Every rank goes through the rows, for its share of the teacher's work.
    with files.writing(cfg.out if world.rank == 0 else None) as out:
        for row in rows:
            out.write(json.dumps(row, ensure_ascii=False) + "\n")
            counts["queries written"] += 1
        summary = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        if not counts["queries written"]:
            raise UserError(f"nothing was found, so {cfg.out} is not written: {summary}")
    log.say(f"{cfg.out}: {summary}")
    return Path(cfg.out)


if __name__ == "__main__":
    flags.run(main, Config)
