"""One trial: an ordinary run in fresh processes, watched through its run folder.

Ray's workers import this file, so it imports nothing heavy.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import files, schedule
from engine.log import tracking


def as_argv(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            words.append(flag if value else f"--no{flag[1:]}")
        elif isinstance(value, list | tuple):
            words += [flag, *map(str, value)]
        else:
            words.append(f"{flag}={value}")
    return words


@dataclass(frozen=True)
class Launch:
    recipe: str
    source: str  # the recipe's text, for a node that lacks the file
    directory: str
    ranks: int
    fixed: dict[str, Any]  # settings

    def argv(self, sampled: dict[str, Any]) -> list[str]:
        return as_argv(schedule.apply_precedence(self.fixed | sampled)[0])


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _start(launch: Launch, argv: list[str], scratch: Path) -> list[subprocess.Popen[bytes]]:
    """The ranks, with the variables that `deepspeed` would set, and a port of their own."""
    recipe = Path(launch.recipe)
    if not recipe.is_file() or recipe.read_text() != launch.source:
        (recipe := scratch / recipe.name).write_text(launch.source)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": launch.ranks, "LOCAL_SIZE": launch.ranks}
    options: dict[str, Any] = {"cwd": launch.directory if os.path.isdir(launch.directory) else scratch}
    with (scratch / "output.log").open("ab") as output:
        options |= {"stdout": output, "stderr": output, "preexec_fn": _die_with_parent, "start_new_session": True}
        envs = (shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(launch.ranks))
        command = [sys.executable, str(recipe), *argv]
        return [
            subprocess.Popen(command, env=os.environ | {k: str(v) for k, v in env.items()}, **options) for env in envs
        ]


def metrics_of(manifest: dict[str, Any]) -> dict[str, Any]:
    """The evaluation alone, so the training loss can't get in its way. The first dev set's has bare names too."""
    first = next(iter(manifest["metrics"])).partition("/")[0] + "/"
    bare = {key.removeprefix(first): value for key, value in manifest["metrics"].items() if key.startswith(first)}
    metric, sign = manifest["best"]["metric"], manifest["best"]["sign"]
    ranking = {"metric": metric, "score": sign * manifest["metrics"][metric]}  # Ray maximises the score
    progress = {"step": manifest["step"], "total_steps": manifest["settings"]["total_steps"]}
    return bare | manifest["metrics"] | ranking | progress


def _steps(run: Path) -> list[int]:
    return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))


def _report(run: Path, step: int, scratch: Path, tune: Any, notes: dict[str, float]) -> None:
    """Hand Ray a run folder that resumes from `step`. The run keeps every checkpoint, and only this deletes any."""
    manifest = json.loads((run / f"checkpoint-{step}/manifest.json").read_bytes())
    needed = {step, manifest["best"].get("step", step)}
    if manifest["metrics"]:
        evaluation = sum("lr" not in row and 0 < row["step"] <= step for row in tracking.read_metrics(run))
        with tempfile.TemporaryDirectory(dir=scratch) as staged:
            for name in ("config.json", "metrics.jsonl"):
                shutil.copyfile(run / name, Path(staged, name))
            for name in (f"checkpoint-{kept}" for kept in needed):
                shutil.copytree(run / name, Path(staged, name), copy_function=files.link_or_copy)
            tune.report(
                metrics_of(manifest) | notes | {"evaluation": evaluation},
                checkpoint=tune.Checkpoint.from_directory(staged),
            )
    for old in (old for old in _steps(run) if old < step and old not in needed):
        shutil.rmtree((run / f"checkpoint-{old}").rename(scratch / "reported"))


def run_trial(sampled: dict[str, Any], launch: Launch) -> None:
    from ray import tune

    with tempfile.TemporaryDirectory(dir=os.getcwd()) as name:
        scratch, run = Path(name), Path(name, "run")
        if checkpoint := tune.get_checkpoint():
            checkpoint.to_directory(str(run))
        reported, began, notes = max(_steps(run), default=-1), time.monotonic(), dict[str, float]()
        ranks = _start(launch, [*launch.argv(sampled), "--keep=0", "--save-every=None", f"--out={run}"], scratch)
        try:
            while True:
                codes = [rank.poll() for rank in ranks]
                if (run / "config.json").exists():
                    notes.setdefault("start_up_s", time.monotonic() - began)
                for step in (step for step in _steps(run) if step > reported):
                    _report(run, step, scratch, tune, notes)  # this is where Ray stops a trial, by an exception
                    reported = step
                if None not in codes or any(codes):
                    break
                time.sleep(0.1)
        finally:
            for rank in ranks:
                if rank.poll() is None:
                    os.killpg(rank.pid, signal.SIGKILL)
                rank.wait()
        if any(codes):
            lines = (scratch / "output.log").read_text(errors="replace").strip().splitlines()
            raise RuntimeError("\n".join([f"the run ended with code {next(filter(None, codes))}", *lines[-25:]]))
