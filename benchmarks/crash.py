"""A seeded crash campaign: SIGKILL a rank at random moments, and check that every run ends as an unbroken one does."""

import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "tests")]

from benchmarks import common
from benchmarks.ranks import Job
from engine import distributed, files
from engine.checkpoint import folder, store
from engine.log import tracking

import tiny
import tyro


@dataclass(frozen=True)
class Config:
    kills: int = 100
    seed: int = 0


def ending(out: Path) -> Any:
    weights = [files.file_digest(path) for path in sorted(out.glob("[bfl]*/*.safetensors"))]
    return weights, [
        {key: value for key, value in row.items() if key != "tokens_per_s"} for row in tracking.read_metrics(out)
    ]


def main(cfg: Config, scratch: Path) -> None:
    rng, rows = random.Random(cfg.seed), []
    tiny.save("bert", scratch / "model")
    data = tiny.write(scratch / "rows", tiny.groups(14))
    argv = ("--model", scratch / "model", "--train", data, "--dev", data, "--batch-size", 4, "--max-steps", 60)
    for stage in range(4):
        own = (*argv, "--dropout", 0.1, "--save-every", 1, "--eval-every", 9, "--keep", 1, "--zero", stage, "--out")
        common.run(common.train, "lora_rerank", *own, scratch / f"whole-{stage}", ranks=2)
        row = {"stage": stage, "kills": 0, "inside a save": 0, "runs": 0, "bit-identical": 0}
        while row["kills"] < (quota := len(range(stage, cfg.kills, 4))):
            out, newest, codes = scratch / f"{stage}-{row['runs']}", -1, [1]
            while any(codes):
                seen = files.stamp(out / tracking.METRICS)
                job = Job(common.train, "lora_rerank", *own, out, ranks=2, log=scratch / "log")
                if row["kills"] < quota:  # from the moment at which it takes the folder over
                    while files.stamp(out / tracking.METRICS) == seen and job.processes[0].is_alive():
                        time.sleep(0.002)
                    time.sleep(rng.uniform(0, 0.4))
                    for process in rng.sample(job.processes, rng.randint(1, 2)):
                        process.kill()
                codes = job.finish(120)[0]
                assert not any(codes) or -9 in codes, (scratch / "log").read_text()[-2000:]
                row["kills"] += -9 in codes
                row["inside a save"] += any(out.glob(store.STAGED + "*"))
                steps = [store.verify(path)["step"] for path in folder.checkpoints(out).values()]
                assert max(steps, default=-1) >= newest, f"{out} lost checkpoint-{newest}"
                newest = max(steps, default=-1)
            row["runs"] += 1
            row["bit-identical"] += ending(out) == ending(scratch / f"whole-{stage}")
        rows.append(row)
    common.report("crash", rows)
    sys.exit(any(row["bit-identical"] != row["runs"] for row in rows))


if __name__ == "__main__":
    distributed.quiet()
    with tempfile.TemporaryDirectory() as name:
        main(tyro.cli(Config, description=__doc__), Path(name))
