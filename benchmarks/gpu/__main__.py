"""Check the GPU path on one GPU: gradients, kill and resume, the memory plan, host syncs, and speed.

It needs no network. Without a GPU it runs at toy size, which shows only that the checks themselves still work.
"""

import functools
import importlib.metadata
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.gpu import checks, race, works
from benchmarks.gpu.ours import Row
from benchmarks.gpu.works import CUDA, Work
from benchmarks.ranks import Job
from engine import distributed

import torch
import tyro

LIMIT_SECONDS = 400 if CUDA else 1200  # of one process
BYTES_A_CHECK = 10e9
STAGES = ["--zero 0", "--zero 1", "--zero 2", "--zero 3"]
FELL_BACK = re.compile("layers run eagerly|kernel does not suit|so they are padded")
OFFLOADED = ["--zero 2 --offload", "--zero 3 --offload"]

Check = Callable[[], list[Row]]


@dataclass(frozen=True)
class Config:
    """The flags."""

    parts: tuple[Literal["checks", "race"], ...] = ("checks", "race")
    """What to run."""
    out: Path = Path("benchmarks/results/gpu-check.json")
    """Where the report goes."""


def apart(function: Callable[..., list[Row] | None], work: Work, *args: object, code: int = 0) -> list[Row]:
    """The rows of a function that runs in a new process, or a failed row if that does not end with `code`."""
    case = ", ".join(map(str, (work.name, *args)))
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("r") as output:
        try:
            codes, results = Job(function, work, *args, log=output.name).finish(LIMIT_SECONDS)
        except TimeoutError:
            codes, results = [], []
        text = output.read().strip() or "no output"
    if codes == [code]:
        rows = results[0] or []
        rows += [Row("fast path", case, False, line) for line in text.splitlines() if FELL_BACK.search(line)]
    else:
        print(text[-3000:])
        ending = f"exit code {codes[0]}" if codes else "timed out"
        rows = [Row(function.__name__, case, False, f"{ending}: {text.splitlines()[-1][:100]}", {"output": text})]
    print(f"{function.__name__}: {work.name}: {time.monotonic() - began:.0f} s", flush=True)
    return rows


def side_by_side(tasks: list[Check]) -> list[Row]:
    """The rows of all tasks, of which as many run at once as the cores and the GPU's memory allow."""
    workers = distributed.usable_cores()
    if CUDA:
        workers = min(workers, int(torch.cuda.get_device_properties(0).total_memory // BYTES_A_CHECK))
    with ThreadPoolExecutor(max(1, workers)) as pool:
        return [row for rows in pool.map(lambda task: task(), tasks) for row in rows]


def kill_and_resume(work: Work, zero: int) -> list[Row]:
    """Two processes in turn, of which the first must die by SIGKILL."""
    return apart(checks.killed, work, zero, code=-signal.SIGKILL) or apart(checks.resumed, work, zero)


def correctness(encoder: Work, scorer: Work, chat: Work) -> list[Check]:
    """All but the race, the longest first."""
    tasks: list[Check] = [functools.partial(kill_and_resume, *case) for case in ((scorer, 3), (encoder, 1))]

    def add(function: Callable[..., list[Row]], work: Work, *args: object) -> None:
        tasks.append(functools.partial(apart, function, work, *args))

    for precision in ("bf16", "fp16") if CUDA else ("bf16", "fp32"):
        stages = STAGES[1:] if precision == "fp16" else STAGES  # stage 0 refuses fp16
        add(checks.gradients, encoder, precision, stages + OFFLOADED)
        add(checks.gradients, scorer, precision, stages)
        add(checks.gradients, chat, precision, ["--zero 1", "--zero 3 --grad-checkpoint"])
    for work in (encoder, scorer, chat) if CUDA else (scorer,):
        add(checks.gradients, work, "bf16", ["--compile", "--compile --zero 3 --grad-checkpoint"][: 2 if CUDA else 1])
    for path in ("--no-compile", "--compile") if CUDA else ("--no-compile",):
        add(checks.dropout, encoder, path)
    add(checks.out_of_memory, scorer)
    for kind in ("nf4", "int8"):
        add(checks.quantised, chat, kind)
    for work, layout in ((scorer, "--grad-checkpoint"), (scorer, "--zero 3"), (encoder, "--full")):
        add(checks.planned_memory, work, layout)
    for work in (encoder, scorer, chat):
        add(checks.host_syncs, work)
    return tasks


def run_all(cfg: Config, root: Path) -> list[Row]:
    """Make the models in `root`, then check, then race."""
    encoder = Work("150M encoder" if CUDA else "toy encoder", "modernbert", "cross-encoder", 32 if CUDA else 4, root)
    scorer = Work("0.6B yes/no" if CUDA else "toy yes/no", "qwen3", "yes-no", 16 if CUDA else 4, root)
    small_chat = replace(scorer, name="0.6B SFT" if CUDA else "toy SFT", task="sft")
    chat = Work("7B SFT" if CUDA else "toy SFT", "llama", "sft", 32 if CUDA else 4, root)

    if failures := side_by_side([functools.partial(apart, works.make, work) for work in (encoder, scorer)]):
        return failures
    tasks = correctness(encoder, scorer, small_chat) if "checks" in cfg.parts else []
    if "race" not in cfg.parts:
        return side_by_side(tasks)
    rows = side_by_side([functools.partial(apart, works.make, chat), *tasks])
    for work in (encoder, scorer):
        rows += apart(race.race, work, *((6, [4096, 8192, 16384]) if CUDA else (2, [128, 512])))
    return rows + apart(race.race, chat, *((3, [2048, 4096, 6144]) if CUDA else (2, [128])))


def main(cfg: Config) -> None:
    """Print the report and write it. The exit code is 1 if a check failed; a slow race is no failure."""
    began = time.monotonic()
    device = torch.cuda.get_device_name() if CUDA else "no GPU: toy models on the CPU, which proves nothing of a GPU"
    print(device, flush=True)
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(ZEROLOOP_CACHE=f"{root}/cache", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="2" if CUDA else "1")
        rows = sorted(run_all(cfg, Path(root)), key=lambda row: row.check)

    marks = {True: "ok", False: "FAILED", None: "not run"}
    case_width = max(len(row.case) for row in rows)
    print()
    for row in rows:
        print(f"{marks[row.passed]:7}  {row.check:15}  {row.case:{case_width}}  {row.found}")
    versions = {name: importlib.metadata.version(name) for name in ("torch", "deepspeed", "transformers", "peft")}
    seconds = round(time.monotonic() - began)
    report = {"device": device, **versions, "seconds": seconds, "rows": [asdict(row) for row in rows]}
    cfg.out.parent.mkdir(parents=True, exist_ok=True)
    cfg.out.write_text(json.dumps(report, indent=1))
    print(f"\n{device}\n{seconds} s; the report is in {cfg.out}")
    sys.exit(any(row.passed is False for row in rows))


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
