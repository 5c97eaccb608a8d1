"""Score candidates with a checkpoint, an export or a stock model, on one rank or many.

The last line of the output is one JSON object with the metrics.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import distributed, log
from engine.config import POSITIVE, SHARE, Device, Model, flag, flags
from engine.errors import UserError
from engine.rerank import Reranker, evaluation, groups, reading, templates, trec
from engine.rerank.options import LIST_SIZE


@dataclass(frozen=True, kw_only=True)
class Config(templates.Scoring, Device, groups.Sources, Model):
    model: str = flag("cross-encoder/ms-marco-MiniLM-L6-v2", "A checkpoint, an export, or a Hugging Face name.")
    base: str | None = flag(None, "Where an adapter's base model is now. None: where it was in training.")
    data: tuple[str, ...] = flag((), "Candidates in any training format, or qrels with --run.", (bool, "given"))
    out: str | None = flag(None, "Write a TREC run here.")
    qrels_out: str | None = flag(None, "Write the labels here as qrels, under the run's ids.")
    depth: int | None = flag(None, "Score so many candidates a query, the retriever's best.", POSITIVE)
    fuse: float = flag(0.0, "The retriever's share of the final score.", SHARE)
    listwise: int = flag(0, "Order this many of the best by a listwise prompt.", LIST_SIZE)
    metrics: tuple[str, ...] = flag(evaluation.MEASURES, "Measures, as ir-measures names them.", (bool, "given"))


def main(cfg: Config) -> dict[str, Any]:
    world = distributed.start(cfg)
    metrics, lines = evaluation.Metrics(cfg.metrics), trec.Lines()
    data = groups.Groups(groups.read(cfg.data, cfg, world, "data", "score"), depth=cfg.depth)
    if data.rows.facts["positives"] and not (data.rows.tags & reading.HAS_GRADES).any():
        log.warn(groups.NOTHING_TO_RANK)
    for path in filter(None, (cfg.out, cfg.qrels_out)):
        data.rows.refuse_overwriting(path)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    for bare in (at for at, group in enumerate(data if cfg.fuse else ()) if group.docs and not group.retriever):
        raise UserError(f"{data.rows.place(bare)}: --fuse needs the retriever's scores, from --run or retriever_scores")
    reranker = Reranker.from_flags(cfg.model, cfg, world, cfg.base)
    reranker.builder.check(data, cfg.listwise)
    paths = (path if path and world.rank == 0 else os.devnull for path in (cfg.out, cfg.qrels_out))
    with (
        open(next(paths), "w", buffering=1, encoding="utf-8") as run,
        open(next(paths), "w", encoding="utf-8") as qrels,
    ):
        for group, scores in evaluation.score(reranker.scorer, data, world, listwise=cfg.listwise):
            scores = trec.fuse(scores, group.retriever or [], cfg.fuse) if cfg.fuse else scores
            metrics.add(group, scores)
            for file, text in zip((run, qrels), lines(group, scores), strict=True):
                file.write(text)
    result = metrics.result("data") | metrics.counts
    log.say(json.dumps(result))
    return result


if __name__ == "__main__":
    flags.run(main, Config)
