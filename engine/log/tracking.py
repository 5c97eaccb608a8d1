"""Where metrics go: metrics.jsonl, and the trackers that were asked for. Rank 0 only."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from engine import files
from engine.errors import require
from engine.log import screen

METRICS = "metrics.jsonl"
CLIENTS = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}  # the module that each tracker needs


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's metrics.jsonl, without a last line that a kill truncated. Training rows have `lr`."""
    path = folder / METRICS
    if not path.exists():
        return []
    rows = []
    *whole_lines, _ = path.read_bytes().split(b"\n")
    for number, line in enumerate(whole_lines, 1):
        try:
            row = json.loads(line.strip(b"\0"))
            rows.append({"step": row["step"], **row})
        except (ValueError, KeyError, TypeError):
            screen.warn(f"{path}:{number} is damaged, and is passed over")
    return rows


def _line(row: Mapping[str, float | None]) -> str:
    """JSON has no NaN, so what is not finite is null."""
    finite = {key: value if value is not None and math.isfinite(value) else None for key, value in row.items()}
    return json.dumps(finite) + "\n"


class _Client(NamedTuple):
    send: Callable[[int, dict[str, float]], object]
    close: Callable[[], object]


def _tensorboard(folder: Path, settings: Mapping[str, Any], step: int) -> _Client:
    shared = os.environ.get("TENSORBOARD_LOGGING_DIR")  # TensorBoard tells the runs in it apart by their folders
    events = Path(shared, f"{folder.name}-{settings['run_id']}").expanduser() if shared else folder / "tensorboard"
    # purge_step hides what a killed run logged after its last checkpoint.
    writer = require(CLIENTS["tensorboard"], "tensorboard").SummaryWriter(events, purge_step=step + 1)
    writer.add_text("settings", "    " + files.to_json(settings).replace("\n", "\n    "), step)

    def send(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return _Client(send, writer.close)


def _wandb(folder: Path, settings: Mapping[str, Any], step: int) -> _Client:
    wandb = require("wandb", "wandb")
    ours = {
        "project": settings["project"],
        "run_name": folder.name,
        "run_id": settings["run_id"],
        "run_notes": settings["trains"],
        "root_dir": str(folder),
        "resume": "allow",
        "silent": True,
    }
    # What is given to `init` would win over what the user has set, in WANDB_… variables or in W&B's own files.
    theirs = wandb.setup().settings.model_fields_set
    run = wandb.init(settings={name: value for name, value in ours.items() if name not in theirs})
    run.config.update(dict(settings), allow_val_change=True)
    run.define_metric("*", step_metric="step")  # its own counter can't go back to a checkpoint
    return _Client(lambda step, values: run.log({"step": step, **values}), run.finish)


_STARTERS = {"tensorboard": _tensorboard, "wandb": _wandb}


class Tracker:
    """Appends rows from `step` on, having dropped those that came after the checkpoint of that step.

    `evaluation` is what that checkpoint knows of the step's own. `settings["log"]` names the trackers.
    """

    def __init__(self, folder: Path, settings: Mapping[str, Any], step: int, evaluation: Mapping[str, float]) -> None:
        self.path = folder / METRICS
        rows = [row for row in read_metrics(folder) if row["step"] < step or (row["step"] == step and "lr" in row)]
        if evaluation:
            rows.append({"step": step, **evaluation})
        files.write_text(self.path, "".join(map(_line, rows)))
        self.clients: dict[str, _Client] = {}
        for name in settings.get("log", ()):
            try:
                self.clients[name] = _STARTERS[name](folder, settings, step)
            except Exception as error:
                self._switch_off(name, error)

    def _switch_off(self, name: str, error: Exception) -> None:
        """A tracker's failure never ends training."""
        self.clients.pop(name, None)
        screen.warn(f"{name} failed and is switched off: {error}")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Add one row everywhere."""
        with self.path.open("a") as file:
            file.write(_line({"step": step, **values}))
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        for name, client in list(self.clients.items()):
            try:
                client.send(step, finite)
            except Exception as error:
                self._switch_off(name, error)

    def close(self) -> None:
        """Let the trackers send what they still hold."""
        for name, client in list(self.clients.items()):
            try:
                client.close()
            except Exception as error:
                self._switch_off(name, error)
