"""What a search shows: a line for each evaluation, and at its end a table, the best weights and their command."""

import json
import math
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from engine import files, log
from engine.checkpoint import store
from engine.errors import UserError
from engine.search import definition
from engine.search.trial import Launch

if TYPE_CHECKING:
    from ray.tune import Callback, Checkpoint, Result
    from ray.tune.experiment import Trial

_LAYOUT = ("precision", "zero", "micro_tokens", "grad_checkpoint")  # the automatic settings that decide the rounding


def narrator(tune: ModuleType) -> "Callback":
    """A Ray callback that prints a line for each evaluation."""
    callback: Any = tune.Callback

    class Narrator(callback):
        def on_trial_result(
            self, iteration: int, trials: list["Trial"], trial: "Trial", result: dict[str, Any], **_: object
        ) -> None:
            name = result["metric"]
            log.say(f"trial-{trial.trial_id}, step {result['step']}: {name} {result[name]:.4f}")

        def on_trial_error(self, iteration: int, trials: list["Trial"], trial: "Trial", **_: object) -> None:
            log.warn(f"trial-{trial.trial_id} has failed; the others go on")

    return Narrator()


@dataclass(frozen=True)
class _Evaluation:
    """One that a trial reported, and whose run folder Ray has kept."""

    run: "Checkpoint"
    report: dict[str, Any]  # see trial.metrics_of


def _best_evaluation(result: "Result") -> _Evaluation | None:
    """The earliest of those with the highest score."""
    kept = [_Evaluation(run, report) for run, report in result.best_checkpoints or () if math.isfinite(report["score"])]
    return max(kept, key=lambda one: (one.report["score"], -one.report["step"]), default=None)


def _score(result: "Result") -> float:
    best = _best_evaluation(result)
    return best.report["score"] if best else -math.inf


def _row(result: "Result") -> dict[str, Any]:
    """A trial's settings, how far it got, and its best evaluation."""
    row = {"trial": Path(result.path).name, **(result.config or {})}
    best = _best_evaluation(result)
    if best is None:
        return row | {"state": "failed" if result.error else "not run"}
    steps = max(best.report["step"], result.metrics.get("step", 0))
    if result.error:
        state = "failed"
    elif steps == best.report["total_steps"]:
        state = "finished"
    else:
        state = "stopped"
    metric = best.report["metric"]
    return row | {"state": state, "steps": steps, "best step": best.report["step"], metric: best.report[metric]}


def _cause(error: Exception) -> str:
    """The run's own message for bad input, or else the last line of its output."""
    text = str(error).strip()
    _, found, message = text.partition("\nerror: ")
    return message if found else text.splitlines()[-1]


def _forget(results: list["Result"], out: Path) -> None:
    """Remove a search that has saved nothing, so that a corrected command can reuse its folder."""
    for experiment, filesystem in {str(Path(result.path).parent): result.filesystem for result in results}.items():
        filesystem.delete_dir(experiment)
    (out / definition.FILE).unlink()


def _publish(best: _Evaluation, target: Path) -> dict[str, Any]:
    """Copy its checkpoint to `target` atomically. Returns the settings that its run resolved."""
    with best.run.as_directory() as run, store.replacing(target) as stage:
        checkpoint = Path(run, f"checkpoint-{best.report['step']}")
        store.verify(checkpoint)
        shutil.copytree(checkpoint, stage, dirs_exist_ok=True)
        return json.loads(Path(run, "config.json").read_bytes())


def conclude(results: Iterable["Result"], launch: Launch, out: Path) -> None:
    """Print the trials, best first, and write `best/` and `trials.json` into `out`."""
    ranked = sorted(results, key=_score, reverse=True)
    rows = [_row(result) for result in ranked]
    log.say(f"\n{log.records(rows)}\n")
    for row, result in zip(rows, ranked, strict=True):
        if result.error:
            log.warn(f"{row['trial']} failed: {_cause(result.error)}")

    best = _best_evaluation(ranked[0]) if ranked else None
    if best is None:
        if not any(result.checkpoint for result in ranked):
            _forget(ranked, out)
        raise UserError("no trial reported an evaluation: a trial needs to run, and to have --dev data")
    step = best.report["step"]
    if step == 0:
        log.warn("step 0 is still the best: no trial improved on it")

    resolved = _publish(best, out / "best")
    settings = ranked[0].config | {name: resolved[name] for name in _LAYOUT}
    settings |= {"out": out / "again", "keep": 0}  # the run may pick another best than Ray did, so it keeps them all
    command = shlex.join(["deepspeed", f"--num_gpus={launch.ranks}", launch.recipe, *launch.argv(settings)])
    files.write_text(out / "trials.json", files.to_json({"trials": rows, "command": command}))
    log.say(f"the best weights are in {out / 'best'}; this remakes them, as checkpoint-{step}:\n{command}")
