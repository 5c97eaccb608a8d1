"""Time to the first step, and memory a rank, as the training file grows."""

import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common
from engine import checkpoint, distributed
from engine.errors import Stopped

import tyro


@dataclass(frozen=True)
class Config:
    sizes: tuple[int, ...] = (1_000, 100_000, 1_000_000)
    """Rows, each a query with four candidates. Memory is counted from the first size's."""
    ranks: int = 2


def one_step(data: Path) -> tuple[float, int]:
    """Seconds until a step has been taken, and the greatest peak memory of any rank."""
    log, began, taken = checkpoint.Run.log, time.perf_counter(), []

    def stop(run: checkpoint.Run, *args: Any) -> None:
        log(run, *args)
        taken.append(time.perf_counter() - began)
        run.stop.reason = "the benchmark"

    with patch.object(checkpoint.Run, "log", stop):
        try:
            common.train("lora_rerank", "--train", data, "--batch-size", 2, "--out", data.with_name("run"))
        except Stopped:
            return taken[0], max(distributed.start().gather(common.peak()))
    raise AssertionError("the run ended in one step")


def main(cfg: Config) -> None:
    rng, rows, least = random.Random(0), [], 0
    words = ["the", "of", "search", "engine", "ranks", "many", "documents", "quickly"]
    texts = [" ".join(rng.choices(words, k=20)) for _ in range(999)]
    for size in cfg.sizes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["ZEROLOOP_CACHE"] = scratch
            made = (
                {"query": f"query {at}", "pos": [f"{at} {texts[at % 999]}"], "neg": rng.sample(texts, 3)}
                for at in range(size)
            )
            data = common.write_rows(Path(scratch, "rows.jsonl"), made)
            (first, peak), (resumed, _) = (common.run(one_step, data, ranks=cfg.ranks) for _ in range(2))
            least = least or peak
            times = {"first step s": first, "on resume s": resumed, "extra MB a rank": (peak - least) / 1e6}
            rows.append({"rows": size, "file MB": data.stat().st_size / 1e6, **times})
    common.report("scale", rows)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
