"""Time and memory of four jobs, at their usual size and at ten times that. Neither should grow faster than the job."""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common
from engine import distributed, models
from engine.cli.plot import plot
from engine.config import Model, Reading
from engine.data import sets
from engine.log import tracking
from engine.packing import Packer
from engine.sft import reading
from engine.sft.encoder import Encoder
from engine.sft.options import Chat

import tyro

Work = Callable[[], object]


@dataclass(frozen=True)
class Config:
    """What to measure."""

    scale: float = 1.0
    """Multiplies the usual sizes."""
    reranker: str = common.MINILM
    chat_model: str = common.SMOLLM


def _text(words: int, seed: int) -> str:
    return " ".join(f"word{number}" for number in random.Random(seed).choices(range(5000), k=words))


def mining(cfg: Config, rows: int, folder: Path) -> Work:
    """Mine negatives for rows that share ten queries."""
    made = ({"query": _text(5, at % 10), "pos": [_text(20, 10 + at)]} for at in range(rows))
    data = common.write_rows(folder / "rows.jsonl", made)
    return lambda: common.train("mine_negatives", "--data", data, "--out", folder / "mined.jsonl")


def plotting(cfg: Config, steps: int, folder: Path) -> Work:
    """Plot a run's log."""
    rng = random.Random(0)
    rows = ({"step": step, "loss": step**-0.2 + rng.random(), "lr": 1e-4} for step in range(1, steps + 1))
    common.write_rows(folder / tracking.METRICS, rows)
    return lambda: plot([folder], folder / "plot.png")


def huge_document(cfg: Config, characters: int, folder: Path) -> Work:
    """Read and score a query with one huge candidate. The time includes loading the model."""
    row = {"query": _text(5, 0), "pos": [_text(characters // 8, 1)[:characters]], "neg": [_text(20, 2)]}
    data = common.write_rows(folder / "rows.jsonl", [row])
    return lambda: common.train("score_rerank", "--model", cfg.reranker, "--data", data)


def conversation(cfg: Config, turns: int, folder: Path) -> Work:
    """Check and encode one conversation, all of which fits."""
    world = distributed.start()
    source = models.fetch(Model(model=cfg.chat_model), world)
    chat = reading.chat_format(source.tokenizer, Chat())
    encoder = Encoder(chat, Packer(source.config, True, world.device), max_length=100 * turns)
    messages = [{"role": "assistant" if at % 2 else "user", "content": _text(8, at)} for at in range(turns)]
    data = common.write_rows(folder / "rows.jsonl", [{"messages": messages}])
    return lambda: encoder.encode(sets.read([str(data)], Reading(), world, reading.data_format(chat))[0])


JOBS = {
    "mining, rows": (mining, 2_000),
    "plot, steps": (plotting, 50_000),
    "document, characters": (huge_document, 2_800_000),
    "conversation, turns": (conversation, 100),
}


def measure(cfg: Config) -> list[dict[str, Any]]:
    """Each job is run once at a fifth of its usual size first, which pays for imports and is not reported."""
    rows = []
    for name, (prepare, usual) in JOBS.items():
        for times in (0.2, 1, 10):
            size = max(2, int(usual * cfg.scale * times))
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["ZEROLOOP_CACHE"] = scratch
                work = prepare(cfg, size, Path(scratch))
                before = common.reset_peak()
                began = time.perf_counter()
                work()
                seconds = time.perf_counter() - began
            if times >= 1:
                rows.append({"job": name, "size": size, "s": seconds, "extra MB": (common.peak() - before) / 1e6})
    return rows


def main(cfg: Config) -> None:
    """Measure and report."""
    common.report("growth", common.run(measure, cfg))


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
