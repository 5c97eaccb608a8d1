"""SIGKILL ranks at seeded random moments: every run must end as an unbroken one does.

`ZEROLOOP_KILLS=64` makes a campaign of it, with so many kills for each stage, with an adapter and with --full.
"""

import os
import random
import signal
import time

from benchmarks.ranks import Job
from engine import files
from engine.checkpoint import folder, store, writing
from engine.log import tracking

import pytest
import rig
import tiny

KILLS = int(os.environ.get("ZEROLOOP_KILLS", 1))
STEPS = 40 if KILLS > 1 else 8
LATEST_KILL_S = STEPS / 100  # after the job has opened its log


def train(options):
    writing.MIN_FILE_SHARD_BYTES = 1 << 12  # so that both ranks write a file of a tiny full model
    rig.call(**options)


def digests(out):
    return [files.file_digest(path) for path in sorted(out.glob("[bfl]*/*.safetensors"))]


def attempt(options, out, rng=None):
    """Launch once, and with `rng` kill one rank or both. Returns whether the job was killed before its end."""
    before = files.stamp(out / tracking.METRICS)
    log = out.with_suffix(".log")
    job = Job(train, options | {"out": out}, ranks=2, log=log)
    if rng:
        rig.wait_for(lambda: files.stamp(out / tracking.METRICS) != before or not job.processes[0].is_alive())
        time.sleep(rng.uniform(0, LATEST_KILL_S))
        for process in rng.sample(job.processes, rng.randint(1, 2)):
            process.kill()
    codes, _ = job.finish(300)
    was_killed = -signal.SIGKILL in codes
    assert was_killed or not any(codes), log.read_text()[-2000:]
    return was_killed


def newest_step(out):
    """Of the checkpoints there, all of which must pass their checksums."""
    return max((store.verify(path)["step"] for path in folder.checkpoints(out).values()), default=-1)


LAYOUTS = [(stage, full) for stage in range(4) for full in (False, True)] if KILLS > 1 else [(1, False), (3, True)]


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "full"), LAYOUTS)
def test_random_kills_lose_no_checkpoint_and_change_no_result(stage, full, model, tmp_path):
    rng = random.Random(2 * stage + full)
    data = tiny.write(tmp_path / "rows", tiny.groups(14))
    options = {"model": model("bert"), "train": data, "dev": data, "batch_size": 4, "max_steps": STEPS, "dropout": 0.1}
    options |= {"save_every": 1, "eval_every": 9, "keep": 1, "zero": stage, "full": full}
    unbroken = tmp_path / "unbroken"
    attempt(options, unbroken)
    kills = runs = 0
    while kills < KILLS:
        out = tmp_path / f"run-{runs}"
        saved = -1
        while attempt(options, out, rng if kills < KILLS else None):
            kills += 1
            assert newest_step(out) >= saved, f"{out} has lost checkpoint-{saved}"
            saved = newest_step(out)
        runs += 1
        assert digests(out) == digests(unbroken)
        assert rig.history(out) == rig.history(unbroken)
