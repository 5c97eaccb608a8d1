"""lora_grpo.py against TRL, on any layout, and with rewards that go wrong."""

import contextlib
import functools
import json
import os
from decimal import Decimal
from unittest.mock import patch

from engine.sampler import MegaBatchSampler
from engine.sft import rollouts
from engine.sft.reward_task import RewardTask
from recipes import lora_grpo

import edits
import peft
import pyarrow
import pytest
import rig
import tiny
from pyarrow import parquet
from transformers import AutoTokenizer

ROWS = [{"question": " ".join(tiny.WORDS[at : 2 * at + 1]), "answer": at} for at in range(6)]
LONGEST = 10


def by_letters(row, text):
    """The first row's answers all get the same."""
    return row["answer"] and len(text) % 3


@contextlib.contextmanager
def watched(reward=by_letters):
    """Gives each step's answers by the row's number, and the tokens that went through backward."""
    seen = {"answers": [], "trained": 0}
    start, batch, load = rollouts.Rollout.__init__, rollouts.Rollout._batch, RewardTask.load_base

    def noting(self, groups, *more):
        start(self, groups, *more)
        own = {group.prompt.row["answer"]: [answer.ids for answer in group.answers] for group in groups}
        seen["answers"].append({row: ids for theirs in self.world.gather(own) for row, ids in theirs.items()})

    def counting(self, micro_batch):
        made = batch(self, micro_batch)
        seen["trained"] += int(made.weights.sum())
        return made

    def with_many_ends(self):  # so that a random model's answers end at different lengths
        base, tokens = load(self)
        base.generation_config.eos_token_id = list(range(0, 384, 8)) + [4]
        return base, tokens

    with (
        patch.object(lora_grpo, "reward", reward),
        patch.object(rollouts.Rollout, "__init__", noting),
        patch.object(rollouts.Rollout, "_batch", counting),
        patch.object(RewardTask, "load_base", with_many_ends),
    ):
        yield seen


@pytest.fixture
def base(model, adapter, tmp_path):
    data = tiny.write(tmp_path / "rows.jsonl", ROWS)
    options = {"recipe": "lora_grpo", "model": model("llama"), "init_from": adapter("llama"), "train": data}
    return options | {"group_size": 4, "max_new_tokens": LONGEST, "patches": watched, "out": tmp_path / "run"}


def trl_step(base, answers, folder, **settings):
    """GRPOTrainer's loss and gradient for one step on these answers."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(base["model"], pad_token="<pad>")
    stock = peft.PeftModel.from_pretrained(tiny.stock(base["model"]), base["init_from"], is_trainable=True)
    rows = [{"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in ROWS]

    def reward(answer, completion_ids, **_):
        texts = [tokenizer.decode(ids[:-1] if ids[-1] % 8 == 0 or ids[-1] == 4 else ids) for ids in completion_ids]
        return [float(by_letters({"answer": own}, text)) for own, text in zip(answer, texts, strict=True)]

    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=4 * len(ROWS),
        num_generations=4,
        max_steps=1,
        shuffle_dataset=False,
        max_grad_norm=0,
        adam_beta1=0.0,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = GRPOTrainer(stock, reward, config, Dataset.from_list(rows), processing_class=tokenizer)
    if "ref" in stock.peft_config:  # TRL's reference would be the starting adapter, and ours is the base
        stock.delete_adapter("ref")
    given = [ids for row in ROWS for ids in answers[row["answer"]]]
    with patch.object(trainer, "_generate_single_turn", lambda *_, **__: (given, None, None)):
        trainer.train()
    state = trainer.optimizer.state
    gradients = {name: state[weight]["exp_avg"] for name, weight in stock.named_parameters() if weight in state}
    return trainer.state.log_history[0], gradients


@pytest.mark.slow
def test_on_the_same_answers_loss_and_gradient_are_trls(base, tmp_path):
    cases = [({}, {"zero": 2, "micro_tokens": 40}), ({"beta": 0.5, "temperature": 0.7}, {"zero": 3})]
    many = [base | rig.GRADIENTS | both | ours | {"out": tmp_path / str(at)} for at, (both, ours) in enumerate(cases)]
    for (both, _), outcome in zip(cases, rig.launch(2, *many), strict=True):
        logged, expected = trl_step(base, outcome.seen["answers"][0], tmp_path / "trl", **both)
        (found,) = rig.history(outcome.out)
        assert (found["loss"], found["reward"]) == pytest.approx((logged["loss"], logged["reward"]), abs=1e-5)
        rig.assert_close(rig.gradients(outcome.out), expected, 1e-4)


def test_the_same_answers_on_any_layout_and_after_a_stop(base, tmp_path):
    base |= {"dev": base["train"], "max_steps": 3, "batch_size": 3, "lr": 0.01, "eps": 1e-3, "show_answers": 2}
    (alone,) = rig.launch(1, base)
    sharded = base | {"zero": 3, "micro_tokens": 16, "out": tmp_path / "sharded"}
    stopped, resumed = rig.launch(2, sharded | {"stop_at": 1}, sharded | {"zero": 1, "fast": False})
    assert stopped.seen["answers"] + resumed.seen["answers"] == alone.seen["answers"]
    for found, expected in zip(rig.history(resumed.out), rig.history(alone.out), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)
    answers = [ids for step in alone.seen["answers"] for group in step.values() for ids in group]
    assert {1, LONGEST} < set(map(len, answers)) and "answers cut" in alone.output  # some are empty, and some are cut
    assert alone.output.count("the answer to") == 2 * 3 and "warning" not in alone.output.partition("step 0:")[2][:900]


def nothing(row, text):
    return 0


def test_a_group_with_equal_rewards_costs_no_backward_pass(base, tmp_path):
    base |= {"max_steps": 1, "batch_size": 6}
    flat = base | {"patches": functools.partial(watched, nothing), "out": tmp_path / "flat"}
    mixed, flat = rig.launch(1, base, flat)
    (answers,) = mixed.seen["answers"]
    assert 0 < mixed.seen["trained"] <= sum(len(ids) for row, group in answers.items() if row for ids in group)
    assert flat.seen["trained"] == 0 and rig.history(flat.out)[0]["grad_norm"] == 0 and "warning" not in flat.output


LAST_ROW = list(MegaBatchSampler(len(ROWS), 2))[2][1]


def raising(row, text):
    return 1 / (row["answer"] != LAST_ROW) * by_letters(row, text)


def infinite(row, text):
    return float("nan") if row["answer"] == LAST_ROW else by_letters(row, text)


def test_a_reward_that_fails_is_named_on_every_rank_and_the_run_is_saved(base, tmp_path):
    base |= {"batch_size": 2}
    many = [
        base | {"patches": functools.partial(watched, f), "out": tmp_path / f.__name__} for f in (raising, infinite)
    ]
    *failed, mended = rig.launch(2, *many, base | {"out": tmp_path / "raising"}, ok=False)
    for outcome, cause in zip(failed, ("ZeroDivisionError", "the reward is nan"), strict=True):
        assert cause in outcome.error and f"rows.jsonl:{LAST_ROW + 1}" in outcome.error
    assert json.loads((tmp_path / "infinite/last/manifest.json").read_text())["step"] == 2
    assert "resuming at step 2" in mended.output and not mended.error


@pytest.mark.slow
def test_qlora_and_the_manuals_distillation_train(base, model, tmp_path):
    base |= {"max_steps": 2, "batch_size": 3, "init_from": None}
    distilling = edits.edited(tmp_path, "lora_grpo", "chat.md", "On-policy distillation")
    student = base | {"recipe": distilling, "teacher": model("qwen3"), "patches": contextlib.nullcontext, "zero": 3}
    student |= {"max_steps": 8, "batch_size": 6, "lr": 0.05, "out": tmp_path / "student"}
    quantised, student = rig.launch(2, base | {"quantize": "nf4", "beta": 0.1}, student)
    assert all(row["grad_norm"] > 0 for row in rig.history(quantised.out))
    losses = [row["loss"] for row in rig.history(student.out)]
    assert losses[-1] < losses[0]  # the loss is the sampled KL divergence from the teacher


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("48 / 2 = 24, so 72.", "48+24 = <<48+24=72>>72\n#### 72", 1),
        ("72, not 24", 72, 0),
        ("It costs $1,250.00", "1250", 1),
        ("10-3", "3", 1),
        ("it is -3", "3", 0),
        ("1,2", 2, 1),
        ("", 0, 0),
        ("0.00001", 1e-05, 1),
        ("5", 1e-05, 0),
        ("about .5", "0.5", 1),
        ("about .5", "5", 0),
        ("So it is...5", "5", 1),
        ("−3", "3", 0),
        ("-$5", "-5", 1),
    ],
)
def test_the_shipped_reward(text, answer, expected):
    assert lora_grpo.reward({"answer": answer}, text) == expected


@pytest.mark.parametrize("answer", ["3/4", "four", [3, 7], "2 or 4"])
def test_the_shipped_reward_refuses_an_answer_that_is_not_one_number(answer):
    with pytest.raises(ValueError, match="not one number"):
        lora_grpo.reward({"answer": answer}, "4")


def test_doubtful_rows_are_refused_as_in_sft_and_any_other_field_reaches_the_reward(base, tmp_path):
    row = {"question": "cat", "answer": "3"}
    bare = tiny.write(tmp_path / "bare.jsonl", [{"prompt": "cat dog", "answer": "3"}])
    weighted = tiny.write(tmp_path / "weighted.jsonl", [row | {"weight": 0}])
    exact = tmp_path / "exact.parquet"
    parquet.write_table(pyarrow.Table.from_pylist([row | {"answer": Decimal("2.50")}]), exact)
    many = [base | {"train": train, "dev": train, "dry_run": True} for train in (bare, weighted, exact)]
    bare, weighted, exact = rig.launch(1, *many, ok=False)
    assert "--accept no-template" in bare.error and "weight is not read" in weighted.error
    assert not exact.error and "2.50" in exact.output


def test_rows_that_cannot_be_rewarded_are_refused_before_the_model_loads(base, tmp_path):
    lacking = tiny.write(tmp_path / "lacking.jsonl", [{"messages": [{"role": "user", "content": "cat"}]}])
    many = base | {"train": lacking}, base | {"max_length": LONGEST + 12}
    for outcome, cause in zip(rig.launch(1, *many, ok=False), ("no answer", "the prompt has"), strict=True):
        assert cause in outcome.error and not os.path.exists(base["out"])
