"""A seeded crash campaign: SIGKILL a rank at random moments, and check that every run ends as an unbroken one does."""

import itertools
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "tests")]

from benchmarks import common
from benchmarks.ranks import Job
from engine import distributed, files
from engine.checkpoint import folder, store, writing
from engine.log import tracking

import tiny
import tyro

LATEST_KILL_S = 0.4  # after the job has taken the folder over


@dataclass(frozen=True)
class Config:
    """The campaign's size."""

    kills: int = 500
    """Shared equally among the four stages, with an adapter and with --full."""
    seed: int = 0


def train(*argv: object) -> None:
    """Collective. The recipe, with parcels so small that both ranks write their own of a tiny full model."""
    writing.LEAST_PARCEL_BYTES = 1 << 12
    common.train("lora_rerank", *argv)


def ending(out: Path) -> tuple[list[str], list[dict[str, Any]]]:
    """What two runs must share: the tensors of first/, best/ and last/, and all that was logged but the speed."""
    weights = [files.file_digest(path) for path in sorted(out.glob("[bfl]*/*.safetensors"))]
    return weights, [row | {"tokens_per_s": None} for row in tracking.read_metrics(out)]


def attempt(argv: list[object], out: Path, rng: random.Random | None) -> bool:
    """Launch once, and with `rng` kill one rank or both. Returns whether the job was killed before its end."""
    before = files.stamp(out / tracking.METRICS)
    log = out.with_suffix(".log")
    job = Job(train, *argv, "--out", out, ranks=2, log=log)
    if rng:
        while files.stamp(out / tracking.METRICS) == before and job.processes[0].is_alive():
            time.sleep(0.005)
        time.sleep(rng.uniform(0, LATEST_KILL_S))
        for process in rng.sample(job.processes, rng.randint(1, 2)):
            process.kill()
    codes, _ = job.finish(300)
    was_killed = -signal.SIGKILL in codes
    assert was_killed or not any(codes), log.read_text()[-2000:]
    return was_killed


def newest_step(out: Path) -> int:
    """Of the checkpoints there, all of which must be whole."""
    return max((store.verify(path)["step"] for path in folder.checkpoints(out).values()), default=-1)


def campaign(argv: list[object], kills: int, scratch: Path, rng: random.Random) -> Counter[str]:
    """Runs of one kind, one after another, until they have been killed so often."""
    attempt(argv, scratch / "unbroken", None)
    counts = Counter({"kills": 0, "inside a write": 0, "runs": 0, "bit-identical": 0})
    while counts["kills"] < kills:
        out = scratch / f"run-{counts['runs']}"
        saved = -1
        while attempt(argv, out, rng if counts["kills"] < kills else None):
            counts["kills"] += 1
            counts["inside a write"] += any(out.glob(files.STAGED + "*"))
            assert newest_step(out) >= saved, f"{out} has lost checkpoint-{saved}"
            saved = newest_step(out)
        counts["runs"] += 1
        counts["bit-identical"] += ending(out) == ending(scratch / "unbroken")
    return counts


def main(cfg: Config, scratch: Path) -> None:
    """Report, and exit with 1 if any run ended otherwise than the unbroken one."""
    rng = random.Random(cfg.seed)
    tiny.save("bert", scratch / "model")
    data = tiny.write(scratch / "rows", tiny.groups(14))
    shared = ["--model", scratch / "model", "--train", data, "--dev", data, "--batch-size", 4, "--max-steps", 40]
    shared += ["--dropout", 0.1, "--save-every", 1, "--eval-every", 9, "--keep", 1]
    kinds = list(itertools.product(range(4), ("--no-full", "--full")))
    rows = []
    for at, (stage, full) in enumerate(kinds):
        (scratch / str(at)).mkdir()
        counts = campaign(
            [*shared, "--zero", stage, full], len(range(at, cfg.kills, len(kinds))), scratch / str(at), rng
        )
        rows.append({"stage": stage, "full": full == "--full", **counts})
        print(rows[-1], flush=True)
    common.report("crash", rows)
    sys.exit(any(row["bit-identical"] != row["runs"] for row in rows))


if __name__ == "__main__":
    distributed.quiet()
    with tempfile.TemporaryDirectory() as name:
        main(tyro.cli(Config, description=__doc__), Path(name))
