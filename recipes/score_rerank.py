"""Score candidates with a checkpoint, an export or a stock model, on one rank or many.

The last line of the output is one JSON object with the metrics.
"""

import json
import os
from dataclasses import dataclass
from typing import Any

from engine import distributed, files, log, outputs
from engine.config import POSITIVE, SHARE, Device, Model, flag, flags
from engine.errors import UserError
from engine.rerank import Reranker, evaluation, groups, templates
from engine.rerank.options import LIST_SIZE
from engine.retrieval import reading, trec


@dataclass(frozen=True, kw_only=True)
class Config(templates.Scoring, Device, groups.Sources, Model):
    """What to score, and where to write it."""

    model: str = flag("cross-encoder/ms-marco-MiniLM-L6-v2", "A checkpoint, an export, or a Hugging Face name.")
    base: str | None = flag(None, "Where an adapter's base model is now. None: where it was in training.")
    data: tuple[str, ...] = flag((), "Candidates in any training format, or qrels with --run.", (bool, "given"))
    out: str | None = flag(None, "Write a TREC run here.")
    qrels_out: str | None = flag(None, "Write the labels here as qrels, under the run's ids.")
    depth: int | None = flag(None, "Score so many candidates a query, the retriever's best.", POSITIVE)
    fuse: float = flag(0.0, "The retriever's share of the final score.", SHARE)
    listwise: int = flag(0, "Order this many of the best by a listwise prompt.", LIST_SIZE)
    metrics: tuple[str, ...] = flag(evaluation.MEASURES, "Measures, as ir-measures names them.", (bool, "given"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out and self.qrels_out and os.path.realpath(self.out) == os.path.realpath(self.qrels_out):
            raise UserError(f"--out and --qrels-out are both {self.out}: each needs a file of its own")


def has_only_positives(data: groups.Groups) -> bool:
    """Whether there are labels, but every order of the candidates is as good as any other."""
    return bool(data.rows.facts["positives"]) and not (data.rows.tags & reading.HAS_GRADES).any()


def load_data(cfg: Config, world: distributed.World) -> groups.Groups:
    """The candidates, checked against the flags before any weights are loaded."""
    data = groups.Groups(groups.read(cfg.data, cfg, world, "data", "score"), depth=cfg.depth)
    if has_only_positives(data) and not cfg.out:
        raise UserError(f"{groups.NOTHING_TO_RANK}; or give --out for the scores alone")
    for path in (cfg.out, cfg.qrels_out):
        if path:
            data.rows.refuse_overwriting(path)
    if cfg.qrels_out and not data.rows.facts["positives"] and not any(group.missed for group in data):
        raise UserError(f"the data has no positives, so --qrels-out {cfg.qrels_out} would be empty")
    if cfg.fuse:
        for at, group in enumerate(data):
            if group.docs and not group.retriever:
                place = data.rows.place(at)
                raise UserError(f"{place}: --fuse needs the retriever's scores, from --run or retriever_scores")
    return data


def main(cfg: Config) -> dict[str, Any]:
    """Score the data, each rank its share. The files appear only once all of it is scored."""
    world = distributed.start(cfg)
    for path in (cfg.out, cfg.qrels_out):
        outputs.claim(path, [cfg.model, cfg.base, cfg.template, *cfg.data, *cfg.corpus, *cfg.queries, *cfg.run])
    metrics = evaluation.Metrics(cfg.metrics)
    data = load_data(cfg, world)
    reranker = Reranker.from_flags(cfg.model, cfg, world, cfg.base, pictures=not data.is_text_only.all())
    reranker.builder.check(data, cfg.listwise)
    lines = trec.Lines()
    with (
        files.writing(cfg.out if world.rank == 0 else None) as run,
        files.writing(cfg.qrels_out if world.rank == 0 else None) as qrels,
    ):
        for group, scores in evaluation.score(reranker.scorer, data, world, listwise=cfg.listwise):
            if cfg.fuse:
                scores = trec.fuse(scores, group.retriever or [], cfg.fuse)
            metrics.add(group, scores)
            run_lines, qrels_lines = lines(group, scores)
            run.write(run_lines)
            qrels.write(qrels_lines)
    result = ({} if has_only_positives(data) else metrics.result("data")) | metrics.counts
    log.say(json.dumps(result))
    return result


if __name__ == "__main__":
    flags.run(main, Config)
