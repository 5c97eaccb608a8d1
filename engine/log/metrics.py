"""What a loop logs: values that it adds up over a step's calls and ranks, and its evaluations."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from engine.distributed import World
from engine.log import screen, tracking

import torch
from torch import Tensor


@dataclass(frozen=True)
class History:
    """Where a run's log is and how far it has got. `Checkpoints.history` gives that of a run folder."""

    folder: Path
    total_steps: int
    step: int = 0  # rows after this one are dropped: the steps are about to be taken again
    evaluation: Mapping[str, float] = field(default_factory=dict)  # of that step, if it had one
    counts: dict[str, int] = field(default_factory=dict)  # of the whole run so far; `Metrics` adds to it
    settings: Mapping[str, Any] = field(default_factory=dict)  # for the trackers; its `log` key names them


class Metrics:
    """Writes metrics.jsonl, the trackers and the progress bar. `log` is collective."""

    def __init__(self, history: History, world: World) -> None:
        self.history = history
        self.world = world
        self.tracker = None
        if world.rank == 0:
            self.tracker = tracking.Tracker(history.folder, history.settings, history.step, history.evaluation)
        self.progress = screen.Progress("step", history.total_steps, history.step)
        self.step_began = time.monotonic()
        self._sums: dict[str, Tensor | float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()
        if kind is None:
            self.say_what_was_cut()

    def add(self, **values: Tensor | float) -> None:
        """Add to this step's row. Each value is summed over the calls and the ranks, and a GPU is not waited for."""
        for name, value in values.items():
            number = value.detach().sum(dtype=torch.float32) if isinstance(value, Tensor) else value
            self._sums[name] = self._sums.get(name, 0.0) + number

    def discard(self) -> None:
        """Drop the sums of a step that will be retried."""
        self._sums.clear()

    def log(self, step: int, counts: Mapping[str, int], lr: float, **values: float) -> dict[str, float]:
        """Write and return a step's row: the sums, then `values` as rank 0 has them. `counts` is the step's own."""
        sums = self.world.total({name: float(value) for name, value in self._sums.items()})
        self.discard()
        for name, count in counts.items():
            self.history.counts[name] = self.history.counts.get(name, 0) + count
        now = time.monotonic()
        speed = counts.get("tokens", 0) / (now - self.step_began)
        self.step_began = now
        row = sums | {"lr": float(lr)} | {name: float(value) for name, value in values.items()}
        row["tokens_per_s"] = speed
        if self.tracker:
            self.tracker.write(step, row)
        shown = [f"{name} {value:.4f}" for name, value in sums.items()]
        self.progress.advance(1, ", ".join([*shown, f"{speed:,.0f} tokens/s"]))
        return row

    def log_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        """Write and print an evaluation's row."""
        if self.tracker:
            self.tracker.write(step, {name: float(value) for name, value in scores.items()})
        screen.say(f"step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
        self.step_began = time.monotonic()
        self.progress.restart_clock()

    def say_what_was_cut(self) -> None:
        """Print the run's truncation counts, if there are any."""
        counts = dict(self.history.counts)
        tokens = counts.pop("tokens", 0)
        if counts:
            listing = ", ".join(f"{count:,} {name}" for name, count in counts.items())
            advice = " (--max-length sets the limit)" if "tokens cut" in counts else ""
            screen.say(f"trained on {tokens:,} tokens; {listing}{advice}")

    def close(self) -> None:
        """End the bar and the trackers."""
        self.progress.close()
        if self.tracker:
            self.tracker.close()
