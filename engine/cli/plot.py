"""`zeroloop plot`: loss, learning rate and dev metrics of one or several runs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from engine.errors import UserError, require
from engine.log import tracking

import numpy as np


def plot(runs: Sequence[Path], out: Path) -> None:
    histories = [tracking.read_metrics(run) for run in runs]
    for run in (run for run, rows in zip(runs, histories, strict=True) if not rows):
        raise UserError(f"{run} has no rows in {tracking.METRICS}")
    evaluated = [key for rows in histories for row in rows if "lr" not in row for key in row if key != "step"]
    keys = list(dict.fromkeys(["loss", "lr", *evaluated]))
    across = 2 if len(keys) in (2, 4) else 3
    down = -(-len(keys) // across)
    figure = require("matplotlib.figure", "plot").Figure((4 * across, 2.8 * down), layout="constrained")
    axes = [figure.add_subplot(down, across, at + 1) for at in range(len(keys))]
    root, legend = os.path.commonpath([run.absolute().parent for run in runs]), {}
    for number, (run, rows) in enumerate(zip(runs, histories, strict=True)):
        manifest, colour = run / "best/manifest.json", f"C{number % 10}"
        best = json.loads(manifest.read_bytes()).get("step") if manifest.exists() else None
        for key, axis in zip(keys, axes, strict=True):
            steps, values = ([row[name] for row in rows if row.get(key) is not None] for name in ("step", key))
            if key == "loss" and (span := len(values) // 10) > 1:  # a running mean, over the raw values
                axis.plot(steps, values, color=colour, alpha=0.2)
                values = [np.mean(values[max(0, at - span + 1) : at + 1]) for at in range(len(values))]
            (line,) = axis.plot(
                steps, values, color=colour, marker="." if key in evaluated or len(steps) == 1 else None
            )
            if key in evaluated and best in steps:
                axis.plot(best, values[steps.index(best)], "*", color=colour, markersize=14)
        legend[line] = (
            f"{os.path.relpath(run, root)} (★ best: step {best})" if best is not None else os.path.relpath(run, root)
        )
    for key, axis in zip(keys, axes, strict=True):
        axis.set_title({"lr": "learning rate"}.get(key, key), parse_math=False)
        axis.set_xlabel("step")
        axis.xaxis.get_major_locator().set_params(integer=True)
        axis.grid(alpha=0.3)
    for text in figure.legend(legend, legend.values(), loc="outside lower center", ncols=2, frameon=False).get_texts():
        text.set_parse_math(False)
    try:
        figure.savefig(out, dpi=110, format=out.suffix[1:].lower() or "png")
    except ValueError as error:
        raise UserError(f"--out {out}: {error}") from None
