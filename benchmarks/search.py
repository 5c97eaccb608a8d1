"""ASHA beside running every trial to its end, on Banking77, and what a trial costs beyond its own run."""

import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, sets

import tyro


@dataclass(frozen=True)
class Config:
    data: Path
    """The folder that holds banking77/."""
    trials: int = 16
    steps: int = 24


def main(cfg: Config, scratch: Path) -> None:
    pool, rows = sets.banking77(cfg.data, "train"), []
    random.Random(0).shuffle(pool)
    train = common.write_rows(scratch / "train", sets.drawn(pool[100:], 8 * cfg.steps, 4))
    dev = common.write_rows(scratch / "dev", [row | {"neg": row["neg"][:4]} for row in pool[:40]])
    fixed = ("--train", train, "--dev", dev, "--batch-size", 8, "--eval-every", cfg.steps // 6)
    search = (sys.executable, Path(__file__).parents[1] / "recipes/tune_search.py", "--trials", cfg.trials)
    for mode in ("--no-asha", "--asha"):
        out, began = scratch / mode, time.perf_counter()
        command = (*search, "--space", "lr=loguniform:3e-5:1e-2", "lora_rank=4,16", mode, "--out", out, "--", *fixed)
        subprocess.run(list(map(str, command)), check=True)
        seconds, trials = time.perf_counter() - began, json.loads((out / "trials.json").read_bytes())["trials"]
        # From a trial's start to its run's taking the folder over: new processes, imports, data and model.
        waits = [
            json.loads(path.read_text().split("\n")[0])["start_up_s"] for path in out.glob("ray/trial-*/result.json")
        ]
        found = {"best nDCG@10": trials[0]["dev/nDCG@10"], "steps": sum(trial["steps"] for trial in trials)}
        rows.append(
            {"search": mode.strip("-"), **found, "seconds": seconds, "start-up s a trial": sum(waits) / len(waits)}
        )
    common.report("search", rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(tyro.cli(Config, description=__doc__), Path(name))
