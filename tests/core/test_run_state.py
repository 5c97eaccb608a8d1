"""Which evaluation is the best."""

import math

from engine.checkpoint.run_state import RunState
from engine.log import HigherIsBetter, LowerIsBetter

import pytest


def best_of(values, direction="auto", run_state=None):
    run_state = run_state or RunState()
    for step, value in enumerate(values, run_state.step + 1):
        run_state.advance_to(step)
        run_state.record({"dev/nll": value}, None, direction)
    return run_state


@pytest.mark.parametrize(
    ("kind", "direction", "step"),
    [(LowerIsBetter, "auto", 3), (HigherIsBetter, "auto", 2), (float, "min", 3), (LowerIsBetter, "max", 2)],
)
def test_the_direction_is_the_flags_or_else_the_reporters(kind, direction, step):
    assert best_of(map(kind, [math.nan, 3, 1, 1, math.nan]), direction).best["step"] == step


def test_a_stored_direction_holds_until_another_is_stated():
    stored = best_of([1, 3], "max")
    assert best_of([2], run_state=stored).best["step"] == 2
    assert best_of([LowerIsBetter(5)], run_state=stored).best["step"] == 4 and stored.former_best == [2]


@pytest.mark.parametrize(("metric", "step"), [(None, 1), ("y", 2)])
def test_a_second_record_in_one_step_adds_to_the_first(metric, step):
    run_state = RunState()
    for at, (x, y) in enumerate([(5, 1), (4, 3), (3, 2)], 1):
        run_state.advance_to(at)
        run_state.record({"a/x": HigherIsBetter(x)}, metric, "auto")
        assert run_state.record({"b/y": HigherIsBetter(y)}, metric, "auto")
    assert (run_state.best["step"], run_state.former_best) == (step, [])
    assert run_state.first == {"step": 1, "a/x": 5, "b/y": 1} and list(run_state.best["metrics"]) == ["a/x", "b/y"]
