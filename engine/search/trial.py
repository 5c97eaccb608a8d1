"""One trial: an ordinary run in fresh processes, watched through its run folder.

Ray's workers import this file, so it imports nothing heavy.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import files, schedule
from engine.launching import rank_variables

_PR_SET_PDEATHSIG = 1
_OUTPUT = "output.log"  # of all ranks, in a trial's scratch folder


def as_argv(settings: dict[str, Any]) -> list[str]:
    """The words of a command line that gives these settings."""
    words = []
    for name, value in settings.items():
        dashed = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{dashed}" if value else f"--no-{dashed}")
        elif isinstance(value, list | tuple):
            words += [f"--{dashed}", *map(str, value)]
        else:
            words.append(f"--{dashed}={value}")
    return words


@dataclass(frozen=True)
class Launch:
    """What all trials of a search have in common."""

    recipe: str  # its path
    source: str  # its text, for a node that lacks the file
    directory: str  # where the ranks work
    ranks: int
    fixed: dict[str, Any]  # the settings that are not searched

    def argv(self, sampled: dict[str, Any]) -> list[str]:
        """The recipe's flags for one trial."""
        settings, _notices = schedule.apply_precedence(self.fixed | sampled)
        return as_argv(settings)


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def _running(launch: Launch, argv: list[str], scratch: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    """The recipe's ranks. None of them outlives the block."""
    recipe = Path(launch.recipe)
    if not recipe.is_file() or recipe.read_text(encoding="utf-8") != launch.source:
        recipe = scratch / recipe.name
        recipe.write_text(launch.source, encoding="utf-8")
    ranks = []
    try:
        with (scratch / _OUTPUT).open("ab") as output:
            for variables in rank_variables(launch.ranks):
                rank = subprocess.Popen(
                    [sys.executable, recipe, *argv],
                    env=os.environ | variables,
                    cwd=launch.directory if os.path.isdir(launch.directory) else scratch,
                    stdout=output,
                    stderr=output,
                    preexec_fn=_die_with_parent,
                    start_new_session=True,
                )
                ranks.append(rank)
        yield ranks
    finally:
        for rank in ranks:
            if rank.poll() is None:
                os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()


def metrics_of(manifest: dict[str, Any]) -> dict[str, Any]:
    """What Ray is told of a checkpoint: its evaluation alone, so that the training loss can't get in the way.

    The first dev set's metrics have bare names too. Ray maximises `score`.
    """
    metrics = manifest["metrics"]
    first_set = next(iter(metrics)).partition("/")[0] + "/"
    bare = {key.removeprefix(first_set): value for key, value in metrics.items() if key.startswith(first_set)}
    best = manifest["best"]
    return {
        **bare,
        **metrics,
        "metric": best["metric"],
        "score": best["sign"] * metrics[best["metric"]],
        "step": manifest["step"],
        "total_steps": manifest["settings"]["total_steps"],
    }


class _Reporter:
    """Hands Ray each evaluation, with a run folder that resumes from there.

    The run keeps every checkpoint, so that none is gone before it is reported. Only this deletes any.
    """

    def __init__(self, run: Path, scratch: Path) -> None:
        self.run = run
        self.scratch = scratch
        self.began = time.monotonic()
        self.start_up_s: float | None = None
        self.reported = {manifest["step"] for manifest in self._manifests()}  # of the checkpoints that are still here

    def _manifests(self) -> list[dict[str, Any]]:
        found = []
        for path in self.run.glob("checkpoint-*/manifest.json"):
            with suppress(FileNotFoundError):  # the run is saving that step anew
                found.append(json.loads(path.read_bytes()))
        # A long reference pass saves step 0 before it is evaluated, and again after.
        settled = [manifest for manifest in found if manifest["step"] or manifest["metrics"]]
        return sorted(settled, key=lambda manifest: manifest["step"])

    def catch_up(self) -> None:
        """Report what the run has saved since the last call. This is where Ray stops a trial, by an exception."""
        if self.start_up_s is None and (self.run / "config.json").exists():
            self.start_up_s = time.monotonic() - self.began
        for manifest in self._manifests():
            step = manifest["step"]
            if step in self.reported:
                continue
            needed = {step, manifest["best"].get("step", step)}
            if manifest["metrics"]:
                self._report(manifest, needed)
            for old in self.reported - needed:
                moved = (self.run / f"checkpoint-{old}").rename(self.scratch / "reported")  # never half a checkpoint
                shutil.rmtree(moved)
            self.reported = needed

    def _evaluations_up_to(self, step: int) -> int:
        """ASHA's time unit: the evaluations after step 0, up to the one at `step`, which may not be in the log yet."""
        *lines, _unfinished = (self.run / "metrics.jsonl").read_bytes().split(b"\n")
        evaluated = {row["step"] for row in map(json.loads, lines) if "lr" not in row} | {step}
        return sum(0 < one <= step for one in evaluated)

    def _report(self, manifest: dict[str, Any], needed: set[int]) -> None:
        from ray import tune

        notes = {"evaluation": self._evaluations_up_to(manifest["step"]), "start_up_s": self.start_up_s}
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            copy = Path(name)
            for path in self.run.glob("[!.]*"):
                if path.is_file():
                    shutil.copyfile(path, copy / path.name)
            for step in needed:
                checkpoint = f"checkpoint-{step}"
                shutil.copytree(self.run / checkpoint, copy / checkpoint, copy_function=files.link_or_copy)
            tune.report(metrics_of(manifest) | notes, checkpoint=tune.Checkpoint.from_directory(name))


def run_trial(sampled: dict[str, Any], launch: Launch) -> None:
    """What Ray calls for each trial, and again for one that goes on from its checkpoint. Stored searches name it."""
    from ray import tune

    with tempfile.TemporaryDirectory(dir=os.getcwd()) as name:
        scratch = Path(name)
        run = scratch / "run"
        checkpoint = tune.get_checkpoint()
        if checkpoint:
            checkpoint.to_directory(str(run))

        reporter = _Reporter(run, scratch)
        argv = [*launch.argv(sampled), "--keep=0", "--save-every=None", f"--out={run}"]
        with _running(launch, argv, scratch) as ranks:
            while True:
                codes = [rank.poll() for rank in ranks]  # first, so that all that an ended run has saved is seen
                reporter.catch_up()
                failures = [code for code in codes if code]
                if failures or None not in codes:
                    break
                time.sleep(0.1)

        if failures:
            lines = (scratch / _OUTPUT).read_text(errors="replace").strip().splitlines()
            raise RuntimeError("\n".join([f"the run ended with code {failures[0]}", *lines[-25:]]))
