from engine import schedule
from engine.sampler import MegaBatchSampler, deal, split

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st


@given(st.lists(st.booleans(), min_size=1, max_size=120), st.integers(1, 17), st.integers(0, 99), st.integers(0, 3))
def test_each_row_once_a_short_batch_last_and_the_other_rows_spread(text_only, size, seed, epoch):
    sampler = MegaBatchSampler(len(text_only), size, seed, text_only)
    sampler.set_epoch(epoch)
    batches = list(sampler)
    assert batches == list(sampler) and len(batches) == len(sampler)
    assert sorted(sum(batches, [])) == list(range(len(text_only)))
    assert all(len(batch) == size for batch in batches[:-1])
    others = [sum(not text_only[at] for at in batch) for batch in batches]
    assert np.count_nonzero(others) == min(len(batches), text_only.count(False))
    assert max(others[:-1], default=0) - min(others[:-1], default=0) <= 1


def test_the_order_follows_the_seed_and_the_epoch():
    first, later, other = MegaBatchSampler(50, 8, 0), MegaBatchSampler(50, 8, 0), MegaBatchSampler(50, 8, 1)
    assert list(first) == list(later)
    later.set_epoch(1)
    assert list(later) != list(first) != list(other) != list(later)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=60), st.integers(1, 8))
def test_ranks_finish_within_one_example_of_each_other(costs, ranks):
    shares = deal(costs, ranks)
    loads = [sum(costs[at] for at in share) for share in shares]
    assert sorted(sum(shares, [])) == list(range(len(costs))) and max(loads) - min(loads) <= max(costs)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 90)), max_size=40), st.integers(1, 400), st.integers(0, 50))
def test_micro_batches_keep_the_budget_and_little_padding(shapes, budget, at_least):
    bins = split(shapes, budget, at_least)
    assert sorted(sum(bins, [])) == list(range(len(shapes))) and len(bins) == max(at_least, len(split(shapes, budget)))
    assert all(bins) or all(len(members) <= 1 for members in bins)
    for rows, widths in (zip(*(shapes[at] for at in members), strict=True) for members in bins if len(members) > 1):
        assert sum(rows) * max(widths) <= budget and max(widths) <= 1.5 * min(widths) + 8


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 500), st.data())
def test_epochs_steps_and_warm_up_convert_both_ways(n, size, steps, data):
    assert schedule.epochs_to_steps(3, n, size) == 3 * len(list(MegaBatchSampler(n, size)))
    assert schedule.epochs_to_steps(schedule.steps_to_epochs(steps, n, size), n, size) == steps
    warmup = data.draw(st.integers(0, steps))
    assert schedule.warmup_ratio_to_steps(schedule.warmup_steps_to_ratio(warmup, steps), steps) == warmup


@pytest.mark.parametrize(
    ("name", "after"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_rates(name, after):
    plan = schedule.plan(9, {"batch_size": 4, "epochs": 2, "warmup_steps": 2, "warmup_ratio": 0.9, "schedule": name})
    assert [plan.lr_factor(step) for step in range(1, plan.total_steps + 1)] == pytest.approx(
        [0.5, 1, *after], abs=1e-6
    )


def test_steps_win():
    settings, notices = schedule.apply_precedence({"epochs": 3, "max_steps": 7, "warmup_ratio": 0.5, "warmup_steps": 0})
    assert settings == {"max_steps": 7, "warmup_steps": 0}
    assert notices == ["--max-steps 7 wins over --epochs 3", "--warmup-steps 0 wins over --warmup-ratio 0.5"]
    assert schedule.apply_precedence({"epochs": 3, "max_steps": None}) == ({"epochs": 3, "max_steps": None}, [])
