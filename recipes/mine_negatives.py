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
    depth = cfg.top_k or cfg.window[1]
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
        sources = mining.corpus(cfg.data, cfg)
        bm25 = mining.Bm25(groups.read_corpus(sources, cfg, world) if sources else mining.own_documents(judged))
        yield from ((group, bm25(group, depth)) for group in mining.with_known_positives(judged))


def training_groups(cfg: Config, world: distributed.World, counts: Counter[str]) -> Iterator[Group]:
    teacher, rng = cfg.teacher and Reranker.from_flags(cfg.teacher, cfg, world), random.Random(cfg.seed)
    windows = (mining.with_window(judged, found, *cfg.window) for judged, found in ranked(cfg, world))
    while chunk := list(islice(windows, 1024)):
        for group, scores in evaluation.score(teacher.scorer, chunk, world) if teacher else ((g, []) for g in chunk):
            positives = sum(label > 0 for label in group.labels)
            places = list(range(positives, len(group.docs)))
            if scores and positives:
                places = [at for at in places if scores[at] < max(scores[:positives]) - cfg.margin]
                counts["likely false negatives dropped"] += len(group.docs) - positives - len(places)
            drawn = sorted(rng.sample(places, min(cfg.negatives, len(places))))
            if positives and drawn:
                yield replace(group, teacher=scores or None).take([*range(positives), *drawn])
            else:
                counts["queries left out for want of a positive or a negative"] += 1


def main(cfg: Config) -> Path:
    world, counts, out = distributed.start(cfg), Counter[str](), Path(cfg.out)
    if cfg.model:
        raise UserError("a reranker helps with mining as the --teacher, not as --model")
    if cfg.top_k and cfg.teacher:
        raise UserError("--top-k writes the retriever's own candidates, so it takes no --teacher")
    if cfg.top_k:
        rows = (mining.candidate_row(found) for _, found in ranked(cfg, world))
    else:
        rows = (mining.training_row(group) for group in training_groups(cfg, world, counts))
    if world.rank == 0:
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out) as scratch, scratch.open("w", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
                counts["queries written"] += 1
    for _ in rows:  # the other ranks' share of the teacher's work
        pass
    log.say(f"{out}: " + (", ".join(f"{count:,} {what}" for what, count in counts.items()) or "no queries"))
    return out


if __name__ == "__main__":
    flags.run(main, Config)
