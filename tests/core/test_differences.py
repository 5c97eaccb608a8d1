"""Paired statistics, and the closing table that shows them."""

import math
import pickle
import re

from engine.checkpoint import store
from engine.checkpoint.run_state import RunState
from engine.log import HigherIsBetter, LowerIsBetter, Score
from engine.log.differences import paired

import pytest
import rig
import tiny

# The extra hours of sleep of ten patients under two drugs, from Student (1908); R ships them as `sleep`.
FIRST_DRUG = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
SECOND_DRUG = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def test_students_own_data_give_the_published_values():
    found = paired(FIRST_DRUG, SECOND_DRUG)
    assert (found.change, found.low, found.high) == pytest.approx((1.58, 0.7001142, 2.4598858))
    assert found.p == pytest.approx(0.002833, abs=1e-6)
    assert (found.rises, found.ties, found.falls) == (9, 1, 0)
    assert found.verdict == "can be told from noise (p = 0.003)"


def test_what_a_t_test_cannot_judge_is_not_called_a_gain():
    same = paired([0.3, 0.5], [0.1 + 0.2, 0.5])
    assert (same.p, same.low, same.high, same.ties, same.is_clear) == (1, 0, 0, 2, False)
    lone = paired([0], [1])
    assert (lone.interval, lone.p_value, lone.is_clear) == ("none", "none", False)
    few = paired([0] * 40, [1] * 4 + [0] * 36)
    assert few.p < 0.05 and few.verdict == "cannot be told from noise, as only 4 of 40 values changed"
    assert paired([0] * 6, [1] * 6).verdict == "can be told from noise (p < 0.001)"
    assert paired([0] * 6, [1, -1] * 3).verdict == "cannot be told from noise (p = 1.000)"
    with pytest.raises(ValueError):
        paired([0], [1, 2])


def test_a_score_keeps_its_terms_when_it_is_wrapped_again_or_sent_to_another_rank():
    score = pickle.loads(pickle.dumps(LowerIsBetter(Score.mean_of([1, 2], {"b": Score.mean_of([3, 5])}))))
    assert (type(score), score, score.each, score.baselines["b"].each) == (LowerIsBetter, 1.5, (1, 2), (3, 5))


def state_after(*evaluations):
    run_state = RunState()
    for step, records in enumerate(evaluations):
        run_state.advance_to(step)
        for scores in records:
            run_state.record(scores, "b", "auto")
    return run_state


def test_the_table_pairs_the_best_with_the_first_and_with_each_baseline():
    def evaluation(values):
        baselines = {"a placebo": Score.mean_of([0] * 10)}
        return [{"a": LowerIsBetter.mean_of(values), "n": 1.0}, {"b": HigherIsBetter.mean_of(values, baselines)}]

    run_state = state_after(evaluation(FIRST_DRUG), evaluation(SECOND_DRUG), evaluation([0] * 10))
    assert [re.split(r"\s{2,}", line.strip()) for line in run_state.before_and_after().splitlines()] == [
        ["before (step 0)", "after (step 1)", "change", "95% interval"],
        ["a", "0.7500", "2.3300", "+1.5800", "+0.7001 to +2.4599"],
        ["n", "1.0000", "1.0000"],
        ["b", "0.7500", "2.3300", "+1.5800", "+0.7001 to +2.4599"],
        ["against a placebo", "0.0000", "2.3300", "+2.3300", "+0.8977 to +3.7623"],
    ]
    assert run_state.verdicts()[0] == "b against step 0: +1.5800, which can be told from noise (p = 0.003)"


@pytest.mark.parametrize("first", [HigherIsBetter(0), *map(HigherIsBetter.mean_of, ([0, 0, 0], [0, math.nan]))])
def test_without_terms_to_pair_the_table_has_no_interval(first):
    run_state = state_after([{"b": first}], [{"b": HigherIsBetter.mean_of([1, 2])}])
    assert run_state.before_and_after().splitlines()[0].endswith("after (step 1)")
    assert run_state.verdicts() == []


@pytest.mark.slow
def test_the_closing_table_survives_a_resume(model, rows, tmp_path):
    lists = []
    for row in tiny.groups(9):
        labels = [1] * len(row["pos"]) + [0] * len(row["neg"])
        scores = [float(at == len(row["pos"])) + label / 2 for at, label in enumerate(labels)]  # one negative leads
        lists.append({"query": row["query"], "docs": row["pos"] + row["neg"], "labels": labels})
        lists[-1]["retriever_scores"] = scores
    dev = tiny.write(tmp_path / "dev.jsonl", lists)
    base = {"model": model("bert"), "train": rows[0], "dev": dev, "max_steps": 12, "eval_every": 6, "lr": 0.02}
    broken = base | {"out": tmp_path / "broken"}
    whole, _, resumed, finished = rig.launch(
        2, base | {"out": tmp_path / "whole"}, broken | {"stop_at": 2}, broken, broken
    )

    def closing(outcome):
        return outcome.output[outcome.output.index("before (step 0)") :].splitlines()[:-1]

    assert closing(whole) == closing(resumed) == closing(finished)
    table = "\n".join(closing(whole))
    assert re.search(r"dev/nDCG@10 .* [+-]\d\.\d{4} to [+-]\d", table) and "dev/nDCG@10 against step 0: +" in table
    assert re.search(r"dev/RR@10 .*\n  against the retriever's order +0\.5000 ", table)
    assert store.FIRST_BY_EXAMPLE in store.verify(resumed.out / "last")["files"]
