"""`zeroloop plot`: loss, learning rate and dev metrics of one or several runs."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine import files
from engine.errors import UserError, require
from engine.log import tracking

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_MOST_POINTS = 4000  # of one line: a panel is some hundred pixels wide


@dataclass(frozen=True)
class _History:
    name: str
    colour: str
    rows: list[dict[str, Any]]
    best_step: int | None


def _history(run: Path, root: str, colour: str) -> _History:
    rows = tracking.read_metrics(run)
    if not rows:
        raise UserError(f"{run} has no rows in {tracking.METRICS}")
    name = os.path.relpath(run, root)
    best_step = None
    with suppress(OSError, ValueError, AttributeError):  # there is no best, or it is damaged
        best_step = json.loads((run / "best/manifest.json").read_bytes()).get("step")
    return _History(name if best_step is None else f"{name} (★ best: step {best_step})", colour, rows, best_step)


def running_mean(values: np.ndarray, span: int) -> np.ndarray:
    """For each value, the mean of the `span` values that end with it, or of as many as there are."""
    sums = np.cumsum(values, dtype=np.float64)
    sums[span:] = sums[span:] - sums[:-span]
    return sums / np.minimum(np.arange(1, len(values) + 1), span)


def _outline(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fewer points that look the same: the lowest and the highest of each stretch, so that no spike is lost."""
    if len(values) <= _MOST_POINTS:
        return steps, values
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), _MOST_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return steps[sorted(kept)], values[sorted(kept)]


def _draw(axes: "Axes", history: _History, key: str, is_evaluation: bool) -> "Line2D":
    rows = [row for row in history.rows if row.get(key) is not None]
    steps = np.array([row["step"] for row in rows])
    values = np.array([row[key] for row in rows])
    span = len(values) // 10
    if key == "loss" and span > 1:
        axes.plot(*_outline(steps, values), color=history.colour, alpha=0.2)
        values = running_mean(values, span)
    marker = "." if is_evaluation or len(steps) == 1 else None
    (line,) = axes.plot(*_outline(steps, values), color=history.colour, marker=marker)
    if is_evaluation:
        is_best = steps == history.best_step
        axes.plot(steps[is_best], values[is_best], "*", color=history.colour, markersize=14)
    return line


def plot(runs: Sequence[Path], out: Path) -> None:
    """Write a picture with a panel for each value, in the format that the suffix of `out` names."""
    root = os.path.commonpath([run.absolute().parent for run in runs])
    histories = [_history(run, root, f"C{number % 10}") for number, run in enumerate(runs)]
    evaluations = (row for history in histories for row in history.rows if "lr" not in row)
    evaluated = dict.fromkeys(key for row in evaluations for key in row if key != "step")
    keys = list(dict.fromkeys(["loss", "lr", *evaluated]))
    across = 2 if len(keys) in (2, 4) else 3
    down = math.ceil(len(keys) / across)
    figure = require("matplotlib.figure", "plot").Figure((4 * across, 2.8 * down), layout="constrained")
    for number, key in enumerate(keys, 1):
        axes = figure.add_subplot(down, across, number)
        lines = [_draw(axes, history, key, key in evaluated) for history in histories]
        axes.set_title("learning rate" if key == "lr" else key, parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    names = [history.name for history in histories]
    legend = figure.legend(lines, names, loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    with files.writing(out) as file:
        try:
            figure.savefig(file.buffer, dpi=110, format=out.suffix[1:].lower() or "png")
        except ValueError as error:
            raise UserError(f"--out {out}: {error}") from None
