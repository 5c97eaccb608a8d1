"""Distillation with no labels, by the commands of docs/rerankers.md: how near a small student gets to its teacher.

The teacher is MiniLM, and the student its first layers. Customers' messages of Banking77 are the queries, and the
names of its intents the corpus. Training sees no label; those of the test set judge the result.
"""

import importlib
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, sets
from benchmarks.sets import Row
from engine.compare.command import compare
from engine.compare.options import Comparing

import transformers
import tyro

MEASURE = "nDCG@10"


@dataclass(frozen=True)
class Config:
    """The benchmark's flags."""

    data: Path
    """The folder that holds banking77/."""
    queries: int = 10_000 if common.CUDA else 1000
    """Unlabelled queries to learn from."""
    test_queries: int = 3080 if common.CUDA else 250
    """Labelled queries to judge on."""
    layers: int = 2
    """Of the teacher's six, those that the student keeps."""
    epochs: int = 1
    """Of the student's training."""
    lr: float = 3e-4
    """The student's peak learning rate."""


@dataclass(frozen=True)
class Scored:
    """A model's TREC run on the test set, and the seconds that the scoring command took to load it and to score."""

    run: Path
    seconds: float


def _recipe(name: str, *argv: object) -> Any:
    return common.call(importlib.import_module(f"recipes.{name}"), argv)


def _sample(rows: Sequence[Row], count: int) -> list[Row]:
    return random.Random(0).sample(rows, min(count, len(rows)))


def _cut(layers: int, folder: Path) -> Path:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(common.MINILM, num_hidden_layers=layers)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(common.MINILM).save_pretrained(folder)
    return folder


def _scored(model: object, test: Path, run: Path) -> Scored:
    began = time.perf_counter()
    _recipe("score_rerank", "--model", model, "--data", test, "--out", run)
    return Scored(run, time.perf_counter() - began)


def judge_the_untrained(cfg: Config, work: Path) -> tuple[Scored, Scored]:
    """The student as it is cut, and the teacher."""
    test = common.write_rows(work / "test.jsonl", _sample(sets.banking77(cfg.data, "test"), cfg.test_queries))
    cut = _scored(_cut(cfg.layers, work / "student"), test, work / "cut.trec")  # which also warms the caches
    return cut, _scored(common.MINILM, test, work / "teacher.trec")


def distill(cfg: Config, work: Path) -> Scored:
    """Mine with the teacher, train the student, and score with it."""
    train = sets.banking77(cfg.data, "train")
    intents = sorted({intent for row in train for intent in row["pos"]})
    queries = common.write_rows(work / "queries.jsonl", ({"text": row["query"]} for row in _sample(train, cfg.queries)))
    corpus = common.write_rows(work / "corpus.jsonl", ({"id": at, "text": text} for at, text in enumerate(intents)))
    taught = work / "taught.jsonl"
    mining = ("--queries", queries, "--corpus", corpus, "--teacher", common.MINILM, "--window", 1, 12)
    _recipe("mine_negatives", *mining, "--out", taught)
    training = ("--model", work / "student", "--train", taught, "--loss", "kl", "--full", "--group-size", 12)
    run = _recipe("lora_rerank", *training, "--lr", cfg.lr, "--epochs", cfg.epochs, "--out", work / "run")
    return _scored(run / "last", work / "test.jsonl", work / "distilled.trec")


def _against(teacher: Scored, name: str, side: str, test: Path) -> dict[str, Any]:
    found = compare(str(teacher.run), side, Comparing(data=(str(test),), metrics=(MEASURE,))).differences[MEASURE]
    row = {"ranker": name, MEASURE: found.after, "less the teacher's": found.change, "95% interval": found.interval}
    print(row, flush=True)
    return row


def main(cfg: Config) -> None:
    """Report each ranker against the teacher, and the share of its gap that the distilled student has closed."""
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        test = work / "test.jsonl"
        cut, teacher = common.run(judge_the_untrained, cfg, work)
        starts = [_against(teacher, "BM25", "retriever", test), _against(teacher, "cut student", str(cut.run), test)]
        of_teacher = _against(teacher, "teacher", str(teacher.run), test)
        distilled = common.run(distill, cfg, work)
        of_student = _against(teacher, "distilled student", str(distilled.run), test)
    for start in starts:
        gap = of_teacher[MEASURE] - start[MEASURE]
        if gap > 0:
            start["share of this gap closed"] = (of_student[MEASURE] - start[MEASURE]) / gap
    of_student["times the teacher's speed"] = teacher.seconds / distilled.seconds
    common.report("distill", [*starts, of_student, of_teacher])


if __name__ == "__main__":
    main(tyro.cli(Config))
