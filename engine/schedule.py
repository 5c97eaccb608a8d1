"""Epochs, steps, warm-up and the learning rate. Pure functions of the settings, never of the ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

WINS_OVER = {"max_steps": "epochs", "warmup_steps": "warmup_ratio"}


def _ceil(value: float) -> int:
    return math.ceil(round(value, 9))  # 0.07 * 100 is 7 steps, though the float product exceeds 7


def steps_per_epoch(n: int, batch_size: int) -> int:
    """A short last batch is a step of its own."""
    return -(-n // batch_size)


def epochs_to_steps(epochs: float, n: int, batch_size: int) -> int:
    """Rounded up to a whole step."""
    return _ceil(epochs * steps_per_epoch(n, batch_size))


def steps_to_epochs(steps: int, n: int, batch_size: int) -> float:
    """The inverse of `epochs_to_steps`."""
    return steps / steps_per_epoch(n, batch_size)


def warmup_ratio_to_steps(ratio: float, total_steps: int) -> int:
    """Rounded up to a whole step."""
    return _ceil(ratio * total_steps)


def warmup_steps_to_ratio(steps: int, total_steps: int) -> float:
    """The inverse of `warmup_ratio_to_steps`."""
    return steps / total_steps


def apply_precedence(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Drop `epochs` where `max_steps` is set and `warmup_ratio` where `warmup_steps` is, with a notice for each."""
    kept = dict(settings)
    notices = []
    for winner, loser in WINS_OVER.items():
        if kept.get(winner) is not None and kept.pop(loser, None) is not None:
            notices.append(f"--{winner} {kept[winner]} wins over --{loser} {settings[loser]}".replace("_", "-"))
    return kept, notices


def defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for what is not set: one epoch, a tenth of it warm-up."""
    found = {}
    if settings.get("max_steps") is None and settings.get("epochs") is None:
        found["epochs"] = 1.0
    if settings.get("warmup_steps") is None and settings.get("warmup_ratio") is None:
        found["warmup_ratio"] = 0.1
    return found


@dataclass(frozen=True)
class Plan:
    """A run's length and learning-rate schedule. Step N is the Nth update, counted from 1."""

    n: int
    batch_size: int
    total_steps: int
    warmup_steps: int = 0
    schedule: str = "linear"

    @property
    def steps_per_epoch(self) -> int:
        """A short last batch is a step of its own."""
        return steps_per_epoch(self.n, self.batch_size)

    def lr_factor(self, step: int) -> float:
        """The share of the peak rate that update `step` uses. It is never zero, so no step is wasted."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]


def plan(n: int, settings: Mapping[str, Any]) -> Plan:
    """The plan for `n` examples. `settings` has `batch_size`, and any of the flags for length, warm-up and schedule."""
    given = {key: value for key, value in settings.items() if value is not None} | defaults(settings)
    batch_size = given["batch_size"]
    total = given["max_steps"] if "max_steps" in given else epochs_to_steps(given["epochs"], n, batch_size)
    warmup = given["warmup_steps"] if "warmup_steps" in given else warmup_ratio_to_steps(given["warmup_ratio"], total)
    return Plan(n, batch_size, total, warmup, given.get("schedule", "linear"))
