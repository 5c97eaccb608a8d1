"""Where metrics go: metrics.jsonl, and the trackers that were asked for. Rank 0 only."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine import files
from engine.errors import require
from engine.log import screen

METRICS = "metrics.jsonl"
CLIENTS = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's metrics.jsonl, less a last line that a kill cut short."""
    path, rows = folder / METRICS, []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        try:
            rows.append({"step": (row := json.loads(line.strip(b"\0")))["step"], **row})
        except (ValueError, KeyError, TypeError):
            screen.warn(f"{path}:{number} is damaged, and is passed over")
    return rows


def _line(row: dict[str, Any]) -> str:
    """JSON has no NaN, so what is not finite is null."""
    return (
        json.dumps({key: value if value is None or math.isfinite(value) else None for key, value in row.items()}) + "\n"
    )


def _tensorboard(folder: Path, settings: dict[str, Any], step: int) -> tuple[Callable, Callable]:
    # purge_step hides what a killed run logged after its last checkpoint.
    writer = require(CLIENTS["tensorboard"], "tensorboard").SummaryWriter(folder / "tensorboard", purge_step=step + 1)
    writer.add_text("settings", "    " + files.to_json(settings).replace("\n", "\n    "), step)

    def send(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return send, writer.close


def _wandb(folder: Path, settings: dict[str, Any], step: int) -> tuple[Callable, Callable]:
    names = {"project": settings["project"], "name": folder.name, "id": settings["run_id"], "notes": settings["trains"]}
    run = require("wandb", "wandb").init(dir=folder, resume="allow", settings={"silent": True}, **names)
    run.config.update(settings, allow_val_change=True)
    run.define_metric("*", step_metric="step")  # its own counter can't go back to a checkpoint
    return lambda step, values: run.log({"step": step, **values}), run.finish


class Tracker:
    """Appends rows from `step` on, having dropped those that came after the checkpoint of that step."""

    def __init__(self, folder: Path, settings: dict[str, Any], step: int, evaluation: dict[str, float]) -> None:
        self.path = folder / METRICS
        rows = [row for row in read_metrics(folder) if row["step"] < step or (row["step"] == step and "lr" in row)]
        files.write_text(self.path, "".join(map(_line, rows + [{"step": step, **evaluation}] * bool(evaluation))))
        self.clients: dict[str, tuple[Callable, Callable]] = {}
        for name in settings["log"]:
            if client := self._try(name, {"tensorboard": _tensorboard, "wandb": _wandb}[name], folder, settings, step):
                self.clients[name] = client

    def _try(self, name: str, call: Callable, *args: Any) -> Any:
        try:
            return call(*args)
        except Exception as error:  # a tracker's failure never ends training
            self.clients.pop(name, None)
            screen.warn(f"{name} failed and is switched off: {error}")

    def write(self, step: int, values: dict[str, Any]) -> None:
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        with self.path.open("a") as file:
            file.write(_line({"step": step, **values}))
        for name, (send, _) in list(self.clients.items()):
            self._try(name, send, step, finite)

    def close(self) -> None:
        for name, (_, close) in list(self.clients.items()):
            self._try(name, close)
