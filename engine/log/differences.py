"""Whether two means over the same examples differ by more than chance: Student's paired t-test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LEVEL = 0.05  # the significance level; confidence intervals cover 1 - LEVEL
# By chance alone, five examples all move the same way once in 16 times, whatever the t-test makes of their sizes.
FEWEST_CHANGES = 6
_DECIMALS = 12  # beyond these, a change is rounding


@dataclass(frozen=True)
class Difference:
    """How a mean changes from `before` to `after`. With one example there is no interval and no p-value."""

    before: float
    after: float
    low: float | None
    high: float | None
    p: float | None
    rises: int  # the examples whose value is higher after
    ties: int
    falls: int

    @property
    def change(self) -> float:
        """After minus before."""
        return self.after - self.before

    @property
    def is_clear(self) -> bool:
        """Whether it is significant."""
        return self.p is not None and self.p < LEVEL and self.rises + self.falls >= FEWEST_CHANGES

    @property
    def interval(self) -> str:
        """As a table shows it."""
        return "none" if self.low is None else f"{self.low:+.4f} to {self.high:+.4f}"

    @property
    def p_value(self) -> str:
        """As a table shows it."""
        if self.p is None:
            return "none"
        return "<0.001" if self.p < 0.001 else f"{self.p:.3f}"

    @property
    def verdict(self) -> str:
        """Ends a sentence whose subject is the difference."""
        changed = self.rises + self.falls
        if changed < FEWEST_CHANGES:
            return f"cannot be told from noise, as only {changed} of {changed + self.ties:,} values changed"
        p = f"p = {self.p_value}".replace("= <", "< ")
        return f"{'can' if self.is_clear else 'cannot'} be told from noise ({p})"


def changes(before: Sequence[float], after: Sequence[float]) -> np.ndarray:
    """For each example, after minus before."""
    return np.subtract(after, before, dtype=np.float64).round(_DECIMALS)


def paired(before: Sequence[float], after: Sequence[float]) -> Difference:
    """From the finite values of the same examples, in the same order."""
    from scipy import stats  # which is slow to import

    if len(before) != len(after) or not len(before):
        raise ValueError(f"{len(before)} values can't be paired with {len(after)}")
    deltas = changes(before, after)
    low = high = p = None
    if np.ptp(deltas) > 0:
        test = stats.ttest_1samp(deltas, 0)
        low, high = map(float, test.confidence_interval(1 - LEVEL))
        p = float(test.pvalue)
    elif len(deltas) > 1:  # the test would divide by a spread of 0
        low = high = float(deltas[0])
        p = 0.0 if deltas[0] else 1.0
    return Difference(
        before=float(np.mean(before)),
        after=float(np.mean(after)),
        low=low,
        high=high,
        p=p,
        rises=int(np.sum(deltas > 0)),
        ties=int(np.sum(deltas == 0)),
        falls=int(np.sum(deltas < 0)),
    )
