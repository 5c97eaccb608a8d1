"""Mine hard negatives for training, or with --top-k write candidate lists for evaluation.

The ranking is BM25's over the corpus, an embedder's with --retriever, or that of any TREC run given with --run.
With no labels, give --queries, --corpus and a --teacher in place of --data.
--revision and --max-length are the teacher's, and with no teacher the retriever's.
"""

import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from engine import distributed, files, log, models, outputs
from engine.config import POSITIVE, Device, Model, flag, flags
from engine.data import sources
from engine.embed import Embedder
from engine.embed import data as embedders_data
from engine.embed.options import Prompts
from engine.errors import UserError
from engine.models import lora
from engine.rerank import Reranker, evaluation, groups, templates
from engine.retrieval import judgements, mining, pool
from engine.retrieval.groups import Group, Groups, Item


@dataclass(frozen=True, kw_only=True)
class Config(Prompts, templates.Scoring, Device, groups.Sources, Model):
    """What to mine, and how."""

    data: tuple[str, ...] = flag((), "Queries with positives: a BEIR folder, qrels, pairs…")
    out: str = flag("", "The JSON Lines file to write.", (bool, "given"))
    negatives: int = flag(15, "Negatives a query, drawn from the window.", POSITIVE)
    window: tuple[int, int] = flag((1, 50), "First and last rank.", (lambda w: 1 <= w[0] <= w[1], "FIRST LAST, from 1"))
    top_k: int | None = flag(None, "Write each query's best so many, for evaluation, instead.", POSITIVE)
    teacher: str | None = flag(None, "A reranker whose scores are written, and that drops likely false negatives.")
    margin: float = flag(0.0, "Drop a negative that the teacher does not put this far below the best positive.")
    seed: int = flag(0, "Fixes the draw.")
    retriever: str | None = flag(None, "An embedder that ranks the corpus, in place of BM25.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data and not (self.queries and self.corpus):
            raise UserError("--data must be given; or, where there are no labels, --queries and --corpus")
        if not self.data and not self.teacher and not self.top_k:
            raise UserError("with no --data there are no positives: give a --teacher, or write candidates with --top-k")
        if self.retriever and self.run:
            raise UserError("--retriever and --run each give the ranking: leave one out")
        if self.model:
            raise UserError("a reranker helps with mining as the --teacher, not as --model")
        if self.top_k and self.teacher:
            raise UserError("--top-k writes the retriever's own candidates, so it takes no --teacher")
        if not self.teacher and (self.margin or self.template or self.answers or self.instruction):
            raise UserError("--margin, --template, --answers and --instruction belong to --teacher")
        if not self.retriever and (self.query_prompt or self.document_prompt):
            raise UserError("--query-prompt and --document-prompt belong to --retriever")


def from_a_run(cfg: Config, world: distributed.World, depth: int) -> Iterator[tuple[Group, Group]]:
    """Each query as it was judged, and as `--run` ranks it."""
    without_run = replace(cfg, run=())
    if not cfg.data:
        runs = Groups(groups.read(cfg.run, without_run, world, "the run", "score"), depth=depth)
        runs.rows.refuse_overwriting(cfg.out)
        return ((group.take([]), group) for group in runs)
    own_columns = tuple(entry for entry in cfg.columns if not entry.startswith("run."))
    judged = Groups(groups.read(cfg.data, replace(without_run, columns=own_columns), world, "data", "train"))
    # The run is read as a dev set's, which keeps its order, so the training split's files are named outright.
    of_beir = (pool.beir_files(source, "train")[0] for source in cfg.data)
    qrels = [path for source in of_beir for path in sources.expand(source, "train").paths]
    runs = Groups(groups.read(qrels, cfg, world, "with the run", "dev"), depth=depth)
    judged.rows.refuse_overwriting(cfg.out)
    runs.rows.refuse_overwriting(cfg.out)
    are_same_queries = [group.query for group in runs] == [group.query for group in judged]
    if not are_same_queries or not any(group.retriever for group in runs):
        raise UserError("--run needs qrels as --data, with the run's query ids and every document in the corpus")
    return zip(judged, runs, strict=True)


def retrieved(retriever: Embedder, judged: Groups, corpus: Sequence[Item], depth: int) -> Iterator[tuple[Group, Group]]:
    """Each query as it was judged, and as an embedder ranks the corpus for it."""
    queries = [group.take([]) for group in mining.with_known_positives(judged)]  # their documents stay on disk
    found = retriever.search(queries, corpus, depth + 1)
    for group, hits in zip(mining.with_known_positives(judged), found, strict=True):
        yield group, mining.candidates(group, [corpus[at] for at in hits.places], hits.scores.tolist(), depth)


def ranked(cfg: Config, world: distributed.World) -> Iterator[tuple[Group, Group]]:
    """Each query as it was judged, and as the retriever ranks it."""
    _, last_rank = cfg.window
    depth = cfg.top_k or last_rank
    if cfg.run:
        yield from from_a_run(cfg, world, depth)
        return
    read = embedders_data.read if cfg.retriever else groups.read  # the first takes pairs with no label as positives
    judged = Groups(read(cfg.data, cfg, world, "data", "train")) if cfg.data else mining.read_queries(cfg, world)
    judged.rows.refuse_overwriting(cfg.out)
    corpus_files = mining.corpus(cfg.data, cfg)
    corpus = groups.read_corpus(corpus_files, cfg, world) if corpus_files else mining.own_documents(judged)
    if cfg.retriever:
        own_flags = replace(cfg, revision=None, max_length=None) if cfg.teacher else cfg
        yield from retrieved(Embedder.from_flags(cfg.retriever, own_flags, world), judged, corpus, depth)
    else:
        bm25 = mining.Bm25(corpus)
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
            labels = group.labels if cfg.data else judgements.best_as_positive(scores)
            yield replace(group, labels=labels, teacher=scores)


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
    outputs.claim(cfg.out, [cfg.teacher, cfg.retriever, cfg.template, *cfg.data, *cfg.corpus, *cfg.queries, *cfg.run])
    if cfg.teacher:  # a mistyped name is refused before the corpus is ranked
        base, _ = lora.base_and_adapter(cfg.teacher, None)
        loading = Model(**{field.name: getattr(cfg, field.name) for field in fields(Model)})
        models.fetch(replace(loading, model=base), world)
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
            if "missed" in row:
                counts["positives missed by the retriever"] += len(row["missed"])
        summary = ", ".join(f"{count:,} {what}" for what, count in counts.items())
        if not counts["queries written"]:
            raise UserError(f"nothing was found, so {cfg.out} is not written: {summary}")
    log.say(f"{cfg.out}: {summary}")
    return Path(cfg.out)


if __name__ == "__main__":
    flags.run(main, Config)
