"""How a search ends: a table of the trials, the best weights, and the command that makes them again."""

import json
import math
import shlex
import shutil
from pathlib import Path
from typing import Any

from engine import files, log
from engine.checkpoint import store
from engine.errors import UserError
from engine.search.trial import Launch


def narrator(tune: Any) -> Any:
    """A Ray callback that prints a line for each evaluation."""

    class Narrator(tune.Callback):
        def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_: Any) -> None:
            name = result["metric"]
            log.say(f"trial-{trial.trial_id}, step {result['step']}: {name} {result[name]:.4f}")

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            log.warn(f"trial-{trial.trial_id} has failed; the others go on")

    return Narrator()


def _row(result: Any) -> dict[str, Any]:
    """How far a trial got, and its best evaluation, whose checkpoint Ray has kept."""
    row = {"trial": Path(result.path).name, **(result.config or {}), "state": "failed" if result.error else "not run"}
    reports = [(kept, metrics) for kept, metrics in result.best_checkpoints or () if math.isfinite(metrics["score"])]
    if reports:
        checkpoint, best = max(reports, key=lambda report: (report[1]["score"], -report[1]["step"]))
        steps, total = max(best["step"], (result.metrics or {}).get("step", 0)), best["total_steps"]
        row["state"] = "failed" if result.error else "finished" if steps == total else "stopped"
        row |= {"steps": steps, "best step": best["step"], best["metric"]: best[best["metric"]]}
        row |= {"score": best["score"], "checkpoint": checkpoint}
    return row


def conclude(results: Any, launch: Launch, out: Path) -> None:
    found = [(_row(result), result) for result in results]
    found.sort(key=lambda pair: -pair[0].get("score", -math.inf))
    rows = [{key: value for key, value in row.items() if key not in ("score", "checkpoint")} for row, _ in found]
    log.say(f"\n{log.records(rows)}\n")
    for row, result in found:
        if result.error:
            _, said, cause = (text := str(result.error).strip()).partition("\nerror: ")
            log.warn(f"{row['trial']} failed: {cause if said else text.splitlines()[-1]}")
    if not found or "score" not in found[0][0]:
        if not any(result.checkpoint for result in results):  # nothing to lose, so a mended command may start anew
            results.filesystem.delete_dir(results.experiment_path)
            (out / "search.json").unlink()
        raise UserError("no trial reported an evaluation: a trial needs to run, and to have --dev data")
    winner, result = found[0]
    if not winner["best step"]:
        log.warn("step 0 is still the best: no trial improved on it")
    with winner["checkpoint"].as_directory() as run, store.staged(out / "best") as stage:
        shutil.copytree(Path(run, f"checkpoint-{winner['best step']}"), stage, dirs_exist_ok=True)
        resolved = json.loads(Path(run, "config.json").read_bytes())
    # The layout decides the rounding. The run may pick another best than Ray did, so it keeps every checkpoint.
    again = {name: resolved[name] for name in ("precision", "zero", "micro_tokens", "grad_checkpoint")}
    again |= {"out": out / "again", "keep": 0}
    command = shlex.join(
        ["deepspeed", f"--num_gpus={launch.ranks}", launch.recipe, *launch.argv(result.config | again)]
    )
    files.write_text(out / "trials.json", files.to_json({"trials": rows, "command": command}))
    log.say(
        f"the best weights are in {out / 'best'}; this remakes them, as checkpoint-{winner['best step']}:\n{command}"
    )
