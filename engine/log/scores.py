"""An evaluation's values carry their direction, so that nothing has to guess it from a name."""

from collections.abc import Iterable, Mapping
from typing import Self, SupportsFloat


class Score(float):
    """A metric's value. A mean can keep its per-example values, for a paired significance test."""

    each: tuple[float, ...]  # the value of each example, in the same order at every evaluation; () where unknown
    baselines: Mapping[str, "Score"]  # other systems' scores on the same examples, by name

    def __new__(cls, value: SupportsFloat | str = 0.0) -> Self:
        score = super().__new__(cls, value)
        score.each = value.each if isinstance(value, Score) else ()
        score.baselines = value.baselines if isinstance(value, Score) else {}
        return score

    @classmethod
    def mean_of(cls, each: Iterable[SupportsFloat], baselines: Mapping[str, "Score"] | None = None) -> Self:
        """The mean of one value for each example."""
        values = tuple(map(float, each))
        score = cls(sum(values) / len(values))
        score.each = values
        score.baselines = dict(baselines or {})
        return score


class HigherIsBetter(Score):
    """A value such as an accuracy: `{"dev/accuracy": HigherIsBetter(0.9)}`."""


class LowerIsBetter(Score):
    """A value such as a loss or an error rate."""
