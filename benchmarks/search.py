"""ASHA beside running every trial to its end, on Banking77, and what a trial costs beyond its own run."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, sets

import tyro

SEARCH = Path(__file__).parents[1] / "recipes/tune_search.py"
SPACE = ("lr=loguniform:3e-5:1e-2", "lora_rank=4,16")
BATCH_SIZE = 8


@dataclass(frozen=True)
class Config:
    """The benchmark's flags."""

    data: Path
    """The folder that holds banking77/."""
    trials: int = 16
    """Of each search."""
    steps: int = 24
    """Of a whole trial, which is evaluated six times."""


def start_up_seconds(out: Path) -> list[float]:
    """For each trial, from its start to its run's taking the folder over: new processes, imports, data and model."""
    first_reports = [path.read_text().partition("\n")[0] for path in out.glob("ray/trial-*/result.json")]
    return [json.loads(report)["start_up_s"] for report in first_reports]


def measure(mode: str, trials: int, fixed: tuple[object, ...], out: Path) -> dict[str, Any]:
    """One whole search, with the switch `--MODE`."""
    command = (sys.executable, SEARCH, "--trials", trials, "--space", *SPACE, f"--{mode}", "--out", out, "--", *fixed)
    began = time.perf_counter()
    subprocess.run([str(word) for word in command], check=True)
    seconds = time.perf_counter() - began
    best_first = json.loads((out / "trials.json").read_bytes())["trials"]
    return {
        "search": mode,
        "best nDCG@10": best_first[0]["dev/nDCG@10"],
        "steps": sum(trial["steps"] for trial in best_first),
        "seconds": seconds,
        "start-up s a trial": statistics.mean(start_up_seconds(out)),
    }


def main(cfg: Config, scratch: Path) -> None:
    """The same trials with and without ASHA."""
    pool = sets.banking77(cfg.data, "train")
    random.Random(0).shuffle(pool)
    train = common.write_rows(scratch / "train", sets.drawn(pool[100:], BATCH_SIZE * cfg.steps, 4))
    dev = common.write_rows(scratch / "dev", [row | {"neg": row["neg"][:4]} for row in pool[:40]])
    fixed = ("--train", train, "--dev", dev, "--batch-size", BATCH_SIZE, "--eval-every", cfg.steps // 6)
    common.report("search", [measure(mode, cfg.trials, fixed, scratch / mode) for mode in ("no-asha", "asha")])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(tyro.cli(Config, description=__doc__), Path(name))
