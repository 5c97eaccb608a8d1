"""Where a run stands: its step, and its first and best evaluations. Each checkpoint's manifest holds this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from engine import log
from engine.errors import UserError


def improves(value: float, record: float, sign: int) -> bool:
    """Whether `value` beats `record`, where a `sign` of 1 means that more is better. Any number beats NaN."""
    if math.isnan(record):
        return not math.isnan(value)
    return sign * value > sign * record


def _chosen_key(scores: Mapping[str, float], asked: str | None) -> str | None:
    """`asked` may leave out the dev set's name. Without it, the first score counts."""
    return next((key for key in scores if asked in (None, key, key.partition("/")[2])), None)


@dataclass
class Standing:
    """A field that is added here needs a default, which older checkpoints then get."""

    step: int = 0
    ended: bool = False  # by the recipe, before the last step
    counts: dict[str, int] = field(default_factory=dict)  # tokens, and what was cut
    metrics: dict[str, float] = field(default_factory=dict)  # of this step, if it was evaluated
    first: dict[str, float] = field(default_factory=dict)  # the earliest comparable evaluation, with its step
    best: dict[str, Any] = field(default_factory=dict)  # step, metric, sign (1: more is better), metrics
    best_basis: str = ""  # the Identity.evaluation_digest under which `best` was found
    former_best: list[int] = field(default_factory=list)  # best steps under other evaluations, which pruning spares

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        """As a checkpoint of any format has it."""
        return cls(**{spec.name: manifest[spec.name] for spec in fields(cls) if spec.name in manifest})

    def advance_to(self, step: int) -> None:
        """An evaluation belongs to its step alone."""
        if step != self.step:
            self.step = step
            self.metrics = {}

    def start_best_anew(self) -> None:
        """Forget evaluations that later ones can't be compared with."""
        log.warn(f"the evaluation has changed, so best starts anew; checkpoint-{self.best['step']} is kept")
        self.former_best.append(self.best["step"])
        self.best = {}
        self.metrics = {}
        self.first = {}

    def _sign(self, key: str, value: float, direction: str) -> int:
        if direction != "auto":
            return 1 if direction == "max" else -1
        if isinstance(value, log.HigherIsBetter | log.LowerIsBetter):
            return 1 if isinstance(value, log.HigherIsBetter) else -1
        if self.best.get("metric") == key:
            return self.best["sign"]
        raise UserError(
            f"nothing says whether {key} should rise or fall: give --best-direction max or min, "
            "or report it as log.HigherIsBetter(value) or log.LowerIsBetter(value)"
        )

    def record(self, scores: Mapping[str, float], metric: str | None, direction: str) -> bool:
        """Add to this step's evaluation. Returns whether it has `metric` by now, which picks the best."""
        merged = {**self.metrics, **scores}
        key = _chosen_key(merged, metric)
        sign = self._sign(key, merged[key], direction) if key else 0
        if key and self.best and (self.best["metric"], self.best["sign"]) != (key, sign):
            self.start_best_anew()
        self.metrics = {name: float(value) for name, value in merged.items()}
        if self.first.get("step", self.step) == self.step:
            self.first = {"step": self.step, **self.metrics}
        if key is None:
            return False
        is_best_already = self.best.get("step", self.step) == self.step
        if is_best_already or improves(self.metrics[key], self.best["metrics"][key], sign):
            self.best = {"step": self.step, "metric": key, "sign": sign, "metrics": self.metrics}
        return True

    def before_and_after(self) -> str:
        """The first evaluation beside the best, as a table."""
        heading = ["", f"before (step {self.first['step']})", f"after (step {self.best['step']})"]
        rows = [[key, self.first.get(key, ""), value] for key, value in self.best["metrics"].items()]
        return log.table([heading, *rows])
