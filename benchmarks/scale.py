"""Time to the first step, and memory a rank, as the training file grows."""

import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common
from engine import distributed
from engine.errors import Stopped

import tyro

Kind = Literal["lists", "triplets", "chats"]
_WORDS = ["the", "of", "search", "engine", "ranks", "many", "documents", "quickly"]


@dataclass(frozen=True)
class Config:
    """What to measure."""

    sizes: tuple[int, ...] = (1_000, 100_000, 1_000_000)
    """Rows. Memory is counted from the first size's."""
    kinds: tuple[Kind, ...] = ("lists", "triplets", "chats")
    """A query with four candidates; triplets, three to a query; a question and an answer for lora_sft.py."""
    ranks: int = 2
    reranker: str = common.MINILM
    chat_model: str = common.SMOLLM


class Start(NamedTuple):
    """How a run began."""

    seconds: float  # until its first step had been taken and saved
    peak: int  # the greatest memory of any rank


def made_rows(kind: Kind, count: int) -> Iterator[dict[str, Any]]:
    """Rows whose documents have twenty words."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(_WORDS, k=20)) for _ in range(999)]
    for at in range(count):
        if kind == "lists":
            yield {"query": f"query {at}", "pos": [f"{at} {texts[at % 999]}"], "neg": rng.sample(texts, 3)}
        elif kind == "triplets":
            query = at // 3
            yield {"anchor": f"query {query}", "positive": f"{query} {texts[query % 999]}", "negative": texts[at % 999]}
        else:
            question = {"role": "user", "content": f"{at} {rng.choice(texts)}"}
            yield {"messages": [question, {"role": "assistant", "content": rng.choice(texts)}]}


def one_step(recipe: str, model: str, data: Path) -> Start:
    """Collective. A run whose time limit has passed takes one step, saves and stops."""
    began = time.perf_counter()
    flags = ["--model", model, "--train", data, "--batch-size", 2, "--max-minutes", 1e-6]
    try:
        common.train(recipe, *flags, "--out", data.with_name("run"))
    except Stopped:
        return Start(time.perf_counter() - began, max(distributed.start().gather(common.peak())))
    raise AssertionError("the run ended in one step")


def measure(cfg: Config, kind: Kind) -> Iterator[dict[str, Any]]:
    """A row of the report for each size."""
    recipe = "lora_sft" if kind == "chats" else "lora_rerank"
    model = cfg.chat_model if kind == "chats" else cfg.reranker
    least = 0
    for size in cfg.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ZEROLOOP_CACHE"] = scratch
            data = common.write_rows(Path(scratch, "rows.jsonl"), made_rows(kind, size))
            first = common.run(one_step, recipe, model, data, ranks=cfg.ranks)
            resumed = common.run(one_step, recipe, model, data, ranks=cfg.ranks)
            least = least or first.peak
            yield {
                "kind": kind,
                "rows": size,
                "file MB": data.stat().st_size / 1e6,
                "first step s": first.seconds,
                "on resume s": resumed.seconds,
                "extra MB a rank": (first.peak - least) / 1e6,
            }


def main(cfg: Config) -> None:
    """Measure and report."""
    common.report("scale", [row for kind in cfg.kinds for row in measure(cfg, kind)])


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
