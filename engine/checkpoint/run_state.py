"""A run's state: its step, and its first and best evaluations. Each checkpoint's manifest holds this."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from engine import log
from engine.errors import UserError
from engine.log.differences import Difference, paired

_FIRST_EVALUATION_KEY = ""  # in a manifest's `differences`; no baseline can have this name


def improves(value: float, best: float, sign: int) -> bool:
    """Whether `value` beats `best`, where a `sign` of 1 means that more is better. Any number beats NaN."""
    if math.isnan(best):
        return not math.isnan(value)
    return sign * value > sign * best


def _chosen_key(scores: Mapping[str, float], asked: str | None) -> str | None:
    """`asked` may leave out the dev set's name. Without it, the first score counts."""
    return next((key for key in scores if asked in (None, key, key.partition("/")[2])), None)


def _can_be_paired(before: Sequence[float], after: Sequence[float]) -> bool:
    return 0 < len(before) == len(after) and all(map(math.isfinite, [*before, *after]))


def _cells(difference: Difference) -> list[str]:
    return [f"{difference.change:+.4f}", difference.interval]


@dataclass
class RunState:
    """A field that is added here needs a default, which older checkpoints then get."""

    step: int = 0
    ended: bool = False  # by the recipe, before the last step
    counts: dict[str, int] = field(default_factory=dict)  # tokens, and what was cut
    metrics: dict[str, float] = field(default_factory=dict)  # of this step, if it was evaluated
    first: dict[str, float] = field(default_factory=dict)  # the earliest comparable evaluation, with its step
    best: dict[str, Any] = field(default_factory=dict)  # step, metric, sign (1: more is better), metrics, differences
    best_basis: str = ""  # the Identity.evaluation_digest under which `best` was found
    former_best: list[int] = field(default_factory=list)  # best steps under other evaluations, which pruning spares
    # Of this step: for a score and the name of a baseline, the fields of a `Difference`.
    differences: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The per-example values behind `first`. They are large, so they are stored outside the manifest.
    first_by_example: dict[str, Sequence[float]] = field(default_factory=dict)

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        """Read it from a checkpoint of any format."""
        return cls(**{spec.name: manifest[spec.name] for spec in fields(cls) if spec.name in manifest})

    def copy(self) -> Self:
        """A deep copy. The per-example values never change, so they are shared."""
        rest = copy.deepcopy(replace(self, first_by_example={}))
        return replace(rest, first_by_example=dict(self.first_by_example))

    def advance_to(self, step: int) -> None:
        """Move to `step`, and drop the previous step's evaluation."""
        if step != self.step:
            self.step = step
            self.metrics = {}
            self.differences = {}

    def reset_best(self) -> None:
        """Forget evaluations that later ones can't be compared with."""
        log.warn(f"the evaluation has changed, so best starts anew; checkpoint-{self.best['step']} is kept")
        self.former_best.append(self.best["step"])
        self.best = {}
        self.metrics = {}
        self.differences = {}
        self.first = {}
        self.first_by_example = {}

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
            self.reset_best()
        self.metrics = {name: float(value) for name, value in merged.items()}
        if self.first.get("step", self.step) == self.step:
            self.first = {"step": self.step, **self.metrics}
        for name, value in scores.items():
            self._note_differences(name, log.Score(value))
        if key is None:
            return False
        is_best_already = self.best.get("step", self.step) == self.step
        if is_best_already or improves(self.metrics[key], self.best["metrics"][key], sign):
            self.best = {"step": self.step, "metric": key, "sign": sign, "metrics": self.metrics}
            if self.differences:
                self.best["differences"] = dict(self.differences)
        return True

    def _note_differences(self, key: str, score: log.Score) -> None:
        """Compare a score with the first evaluation and with its baselines, where they have per-example values."""
        others: dict[str, Sequence[float]] = {name: baseline.each for name, baseline in score.baselines.items()}
        if self.first["step"] != self.step:
            others[_FIRST_EVALUATION_KEY] = self.first_by_example.get(key, ())
        elif score.each:
            self.first_by_example[key] = score.each
        self.differences.pop(key, None)
        for name, each in others.items():
            if _can_be_paired(each, score.each):
                self.differences.setdefault(key, {})[name] = asdict(paired(each, score.each))

    def _differences_of_the_best(self, key: str) -> dict[str, Difference]:
        stored = self.best.get("differences", {}).get(key, {})
        return {name: Difference(**values) for name, values in stored.items()}

    def before_and_after(self) -> str:
        """The first evaluation beside the best, as a table. A baseline has a row, with its own value as `before`."""
        heading = ["", f"before (step {self.first['step']})", f"after (step {self.best['step']})"]
        rows: list[list[object]] = [[*heading, "change", "95% interval"]]
        for key, value in self.best["metrics"].items():
            differences = self._differences_of_the_best(key)
            since_first = (
                _cells(differences.pop(_FIRST_EVALUATION_KEY)) if _FIRST_EVALUATION_KEY in differences else ["", ""]
            )
            rows.append([key, self.first.get(key, ""), value, *since_first])
            for name, difference in differences.items():
                rows.append([f"  against {name}", difference.before, value, *_cells(difference)])
        if "differences" not in self.best:
            rows = [row[: len(heading)] for row in rows]
        return log.table(rows)

    def verdicts(self) -> list[str]:
        """A sentence for each baseline: whether the best score differs from it significantly."""
        key = self.best["metric"]
        lines = []
        for name, difference in sorted(self._differences_of_the_best(key).items()):
            other = f"step {self.first['step']}" if name == _FIRST_EVALUATION_KEY else name
            lines.append(f"{key} against {other}: {difference.change:+.4f}, which {difference.verdict}")
        return lines
