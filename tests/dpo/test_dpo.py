"""lora_dpo.py on real ranks, against TRL's DPOTrainer."""

import contextlib
import os
import random
import shutil
import signal
from unittest.mock import patch

from engine import cli
from engine.checkpoint import store
from engine.dpo.reference import Reference
from engine.sampler import MegaBatchSampler, mega_batches

import edits
import peft
import pytest
import rig
import tiny
import torch
from chats import assistant
from transformers import AutoTokenizer

STEADY = {"lr": 0.01, "schedule": "constant", "warmup_steps": 0, "eps": 1e-3, "beta": 0.3}


def conversations(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": [assistant(tiny.sentence(rng))]}
        for row in tiny.chats(count, seed + 1)
    ]


def texts(count):
    rng = random.Random(0)
    return [{name: " " + tiny.sentence(rng) for name in ("prompt", "chosen", "rejected")} for _ in range(count)]


def trl_run(model, tokenizer, rows, folder, steps, batch_size, **settings):
    """The trainer, after the steps that our recipe takes. It reads the rows itself."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    order = [rows[at] for batch in mega_batches(MegaBatchSampler(len(rows), batch_size), 0, steps) for at in batch]
    config = DPOConfig(
        str(folder),
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,  # it takes the mean of its batches' means
        max_steps=steps,
        learning_rate=STEADY["lr"],
        adam_epsilon=STEADY["eps"],
        beta=STEADY["beta"],
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trainer = DPOTrainer(model, args=config, train_dataset=Dataset.from_list(order), processing_class=tokenizer)
    trainer.train()
    return trainer


def column(rows, name):
    return [row[name] for row in rows if name in row]


@pytest.mark.slow
def test_every_steps_loss_is_that_of_trl(model, adapter, tmp_path):
    def edited(heading):
        return edits.edited(tmp_path, "lora_dpo", "chat.md", heading)

    from_sft = {"model": model("llama"), "init_from": adapter("llama")}
    cases = [
        (conversations(6), from_sft | {"zero": 3, "micro_tokens": 150}, {}),
        (texts(6), {"model": model("gpt2"), "zero": 2, "max_length": 14}, {"max_length": 14}),
        (conversations(6), {"model": model("qwen3"), "full": True, "zero": 3}, {}),
        (conversations(6), from_sft | {"recipe": edited("IPO"), "fast": False}, {"loss_type": ["ipo"]}),
        (texts(6), from_sft | {"recipe": edited("A length-normalised loss")}, {"loss_type": ["sigmoid_norm"]}),
    ]
    many = []
    for at, (rows, ours, _) in enumerate(cases):
        data = tiny.write(tmp_path / f"rows{at}", rows)
        common = {"recipe": "lora_dpo", "train": data, "dev": data, "max_steps": 4, "batch_size": 3}
        many.append(STEADY | common | ours | {"out": tmp_path / f"run{at}"})

    for (rows, ours, theirs), outcome in zip(cases, rig.launch(2, *many), strict=True):
        stock = tiny.stock(ours["model"])
        if not ours.get("full"):
            stock = peft.PeftModel.from_pretrained(stock, outcome.out / "first", is_trainable=True)
        trainer = trl_run(stock, AutoTokenizer.from_pretrained(ours["model"]), rows, tmp_path / "trl", 4, 3, **theirs)
        found = rig.history(outcome.out)
        expected = trainer.state.log_history
        assert len(set(column(found, "loss"))) == 4
        names = {"loss": "loss", "reward_margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
        for name, their_name in names.items():
            assert column(found, name) == pytest.approx(column(expected, their_name), abs=1e-4), (name, ours)
        # Step 1's margins are 0 but for rounding.
        assert column(found, "reward_accuracy")[1:] == pytest.approx(column(expected, "rewards/accuracies")[1:])
        evaluated = trainer.evaluate(trainer.train_dataset)
        for name, their_name in (names | {"reward_accuracy": "rewards/accuracies"}).items():
            assert found[-1][f"dev/{name}"] == pytest.approx(evaluated[f"eval_{their_name}"], abs=1e-4), (name, ours)


@pytest.mark.slow
def test_gradients_are_the_same_on_any_layout_and_a_weight_is_a_repeated_row(model, adapter, tmp_path):
    rows = conversations(4)
    common = rig.GRADIENTS | {"recipe": "lora_dpo", "model": model("llama"), "init_from": adapter("llama")}
    repeated = common | {"train": tiny.write(tmp_path / "repeated", [*rows, rows[0]])}
    weighted = common | {"train": tiny.write(tmp_path / "weighted", [rows[0] | {"weight": 2}, *rows[1:]])}
    layouts = [{"zero": 0}, {"zero": 1, "micro_tokens": 16}, {"zero": 2}, {"zero": 3, "grad_checkpoint": True}]
    many = [repeated | layout | {"out": tmp_path / f"run{at}"} for at, layout in enumerate(layouts)]
    (alone,) = rig.launch(1, repeated | {"out": tmp_path / "alone", "fast": False})
    for outcome in rig.launch(2, *many, weighted | {"out": tmp_path / "other"}):
        rig.assert_close(rig.gradients(outcome.out), rig.gradients(alone.out), 1e-5, outcome.out)


@contextlib.contextmanager
def counting(stop_after=None):
    """Lists the pairs whose reference is computed. With `stop_after`, a signal comes once so many are."""
    computed = []
    score = Reference.score

    def watched(reference, rows, indices, check):
        for index, scored in zip(indices, score(reference, rows, indices, check), strict=True):
            if check.__name__ != "check_midway":  # which an evaluation passes
                computed.append(rows.place(index))
                if len(computed) == stop_after:
                    os.kill(os.getpid(), signal.SIGUSR1)
            yield scored

    with patch.object(Reference, "score", watched):
        yield computed


def stopped_in_the_pass():
    return counting(stop_after=1)


@pytest.mark.slow
def test_a_resume_is_exact_and_computes_no_reference_twice(model, adapter, tmp_path):
    start = shutil.copytree(adapter("llama"), tmp_path / "sft")
    train = tiny.write(tmp_path / "train", conversations(16))
    common = STEADY | {"recipe": "lora_dpo", "model": model("llama"), "init_from": start, "zero": 3}
    common |= {"train": train, "dev": tiny.write(tmp_path / "dev", conversations(3, 5))}
    common |= {"batch_size": 8, "epochs": 3, "micro_tokens": 16, "save_every": 2, "out": tmp_path / "run"}
    unbroken, *jobs = rig.launch(
        2,
        common | {"patches": counting, "out": tmp_path / "unbroken"},
        common | {"patches": stopped_in_the_pass},
        common | {"patches": counting, "stop_at": 1},
        ok=False,
    )
    assert "with step 0 saved" in jobs[0].error and 0 < len(jobs[0].seen) < 16
    assert len(unbroken.seen) == len(set(unbroken.seen)) == 19
    assert jobs[0].seen + jobs[1].seen == unbroken.seen

    shutil.rmtree(start)
    rig.kill_after_step(3, common, log=tmp_path / "log")
    (resumed,) = rig.launch(2, common | {"patches": counting})
    assert "resuming at step 2" in resumed.output and resumed.seen == []
    rig.assert_same_run(resumed.out, unbroken.out)


@contextlib.contextmanager
def stopped_at_a_save_in_the_pass():
    with patch("engine.dpo.reference._MINUTES_BETWEEN_SAVES", 0), counting(stop_after=1) as computed:
        yield computed


@pytest.mark.slow
def test_a_lengthened_run_and_a_new_dev_set_keep_the_first_reference(model, tmp_path):
    common = STEADY | {"recipe": "lora_dpo", "model": model("llama"), "full": True, "zero": 3, "precision": "bf16"}
    common |= {"micro_tokens": 8, "batch_size": 2, "patches": counting}  # a pair a call, so that rounding is the same
    common |= {"train": tiny.write(tmp_path / "train", conversations(8)), "out": tmp_path / "run"}
    longer = common | {"max_steps": 4, "dev": tiny.write(tmp_path / "dev", conversations(3, 5))}
    short, stopped, lengthened, unbroken = rig.launch(
        2,
        common | {"max_steps": 2},
        longer | {"patches": stopped_at_a_save_in_the_pass},
        longer,
        longer | {"out": tmp_path / "whole"},
        ok=False,
    )
    assert "with step 2 saved" in stopped.error and stopped.seen and lengthened.seen
    assert sorted(short.seen + stopped.seen + lengthened.seen) == sorted(unbroken.seen)
    for name in ("loss", "reward_margin"):
        found, expected = (column(rig.history(outcome.out), name) for outcome in (lengthened, unbroken))
        assert found == pytest.approx(expected, abs=1e-4)
    assert rig.history(lengthened.out)[-1] == pytest.approx(rig.history(unbroken.out)[-1], abs=1e-4)


def test_from_an_sft_run_to_an_export(model, tmp_path):
    (tmp_path / "template").write_text("the moon" + tiny.CHAT)
    rows = conversations(4)
    data = tiny.write(tmp_path / "pairs", rows)
    sft = {"recipe": "lora_sft", "train": tiny.write(tmp_path / "chats", tiny.chats(4)), "out": tmp_path / "sft"}
    sft |= {"model": model("llama"), "chat_template": tmp_path / "template", "max_steps": 2, "lr": 0.01}
    dpo = STEADY | {"recipe": "lora_dpo", "model": model("llama"), "init_from": tmp_path / "sft/last"}
    dpo |= {"train": data, "dev": data, "max_steps": 3, "out": tmp_path / "dpo"}
    rig.launch(1, sft, dpo)
    for name, checkpoint in (("before", "sft/last"), ("after", "dpo/last")):
        cli.main(["export", str(tmp_path / checkpoint), "--out", str(tmp_path / name)])

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "after")
    assert tokenizer.chat_template.startswith("the moon")

    def mean_margin(folder):
        stock = tiny.stock(folder)

        def log_probability(messages):
            ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
            return -stock(ids, labels=ids).loss.item() * (ids.numel() - 1)

        chosen, rejected = ([row["prompt"] + row[side] for row in rows] for side in ("chosen", "rejected"))
        return (sum(map(log_probability, chosen)) - sum(map(log_probability, rejected))) / len(rows)

    history = rig.history(tmp_path / "dpo")
    assert (history[0]["dev/reward_accuracy"], history[0]["dev/reward_margin"]) == (0.5, 0)
    gain = STEADY["beta"] * (mean_margin(tmp_path / "after") - mean_margin(tmp_path / "before"))
    assert gain > 0.1 and history[-1]["dev/reward_margin"] == pytest.approx(gain, abs=1e-3)


@pytest.mark.slow
def test_a_search_over_beta(model, tmp_path):
    data = tiny.write(tmp_path / "pairs", conversations(4))
    recipe = rig.ROOT / "recipes/lora_dpo.py"
    options = rig.words({"recipe": recipe, "space": "beta=0.2", "search": "grid", "out": tmp_path / "search"})
    fixed = rig.words({"model": model("llama"), "train": data, "dev": data, "max_steps": 2, "lr": 0.01})
    with rig.process("python", "recipes/tune_search.py", *options, "--", *fixed, log=tmp_path / "log") as search:
        assert search.wait(600) == 0, (tmp_path / "log").read_text()
    best = store.verify(tmp_path / "search/best")
    assert (best["settings"]["beta"], best["best"]["metric"]) == (0.2, "dev/reward_accuracy")
    assert best["metrics"]["dev/reward_accuracy"] > 0.5
