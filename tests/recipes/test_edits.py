"""The manual's edits of a recipe, on 2 ranks at ZeRO-3: each is killed, resumed, and held to plain PyTorch."""

import contextlib
from collections import Counter
from unittest.mock import patch

from engine import checkpoint, cli
from engine.errors import UserError
from engine.rerank.inputs import InputBuilder

import edits
import pytest
import reference
import rig
import tiny
import torch
from safetensors.torch import load_file

PAGE = "your-own-recipe.md"
OPTIMIZERS = {
    "sgd": "SGD(parameters, momentum=0.9)",
    "amsgrad": "AdamW(parameters, amsgrad=True, eps=1e-3)",
    "rmsprop": "RMSprop(parameters, momentum=0.5, centered=True, eps=1e-3)",
    "nadam": "NAdam(parameters, eps=1e-3)",
    "adafactor": "Adafactor(parameters)",
    "muon": "Muon(parameters)",
}


@pytest.fixture
def base(model, adapter, rows):
    start = {"model": model("bert"), "init_from": adapter("bert"), "train": rows[0], "zero": 3, "micro_tokens": 70}
    return start | {"batch_size": 9, "max_steps": 4, "save_every": 2, "keep": 0, "lr": 0.01, "eps": 1e-3, "clip": 0}


def with_optimizer(folder, name):
    text = edits.edited(folder, "lora_rerank", PAGE, "Another optimizer").read_text()
    path = folder / f"{name}.py"
    path.write_text(text.replace(OPTIMIZERS["sgd"], OPTIMIZERS[name]))
    return path


def unbroken_and_resumed(folder, *many):
    """The outcome of each without a break. Each is also killed after step 3, and must resume to the same."""
    broken = [options | {"out": folder / f"broken-{at}"} for at, options in enumerate(many)]
    for options in broken:
        rig.kill_after_step(3, options, log=folder / "log")
    whole = [options | {"out": folder / f"whole-{at}"} for at, options in enumerate(many)]
    outcomes = rig.launch(2, *whole, *broken)
    for unbroken, resumed in zip(outcomes[: len(many)], outcomes[len(many) :], strict=True):
        assert "resuming at step 2" in resumed.output
        rig.assert_same_run(resumed.out, unbroken.out)
    return outcomes[: len(many)]


def plain_training(base, name, rates=(1, 1, 2 / 3, 1 / 3)):
    stock = reference.trainable(base["model"], base["init_from"])
    trained = {name: p for name, p in stock.named_parameters() if p.requires_grad}
    optimizer = eval(f"torch.optim.{OPTIMIZERS[name]}", {"torch": torch, "parameters": list(trained.values())})
    for rate in rates:
        optimizer.param_groups[0].update(lr=base["lr"] * rate, weight_decay=0)
        reference.ranking_loss(reference.scorer(stock, base["model"]), tiny.groups(9)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {f"master/model.{name}": p.detach() for name, p in trained.items()}


def masters(out):
    return {name: t for name, t in rig.tensors(out / "last", "optimizer").items() if name.startswith("master/")}


@pytest.mark.slow
def test_any_torch_optimizer(base, tmp_path):
    names = ("sgd", "amsgrad", "rmsprop")
    outcomes = unbroken_and_resumed(tmp_path, *(base | {"recipe": with_optimizer(tmp_path, name)} for name in names))
    for name, outcome in zip(names, outcomes, strict=True):
        rig.assert_close(masters(outcome.out), plain_training(base, name), 1e-4, name)


@pytest.mark.slow
def test_optimizers_with_counters_or_whole_matrices_and_a_change_of_optimizer(base, model, adapter, tmp_path):
    def run(name, out, **more):
        return base | {"recipe": with_optimizer(tmp_path, name), "out": tmp_path / out} | more

    causal = {"model": model("llama"), "init_from": adapter("llama"), "template": tiny.TEMPLATE}  # all are matrices
    cases = {"nadam": {"zero": 2}, "adafactor": {"zero": 0} | causal, "muon": {"zero": 0} | causal}
    rig.launch(2, *(run(name, name, stop_at=2, **own) for name, own in cases.items()), run("sgd", "other", stop_at=2))
    *resumed, changed, sliced = rig.launch(
        1,
        *(run(name, name, **own | {"zero": 0}) for name, own in cases.items()),
        run("rmsprop", "other"),
        run("muon", "sliced", **causal),
        ok=False,
    )
    for (name, own), outcome in zip(cases.items(), resumed, strict=True):
        rig.assert_close(masters(outcome.out), plain_training(base | own, name), 2e-3 if name == "muon" else 1e-4, name)
    assert "holds the state of SGD with momentum, not of RMSprop" in changed.error
    assert "Muon needs whole matrices, and ZeRO-3" in sliced.error


@pytest.mark.slow
def test_deepspeeds_muon_at_every_stage(base, tmp_path):
    muon = base | {"recipe": edits.edited(tmp_path, "lora_rerank", PAGE, "Muon")}
    outcomes = unbroken_and_resumed(tmp_path, *(muon | {"zero": stage} for stage in range(4)))
    rig.launch(2, muon | {"zero": 2, "out": tmp_path / "moved", "stop_at": 2})
    (moved,) = rig.launch(3, muon | {"zero": 3, "out": tmp_path / "moved"})
    start, expected = rig.tensors(outcomes[0].out / "first", "optimizer"), masters(outcomes[0].out)
    for outcome in (*outcomes[1:], moved):
        change = {name: t - start[name] for name, t in masters(outcome.out).items() if "lora_" in name}
        rig.assert_close(change, {name: expected[name] - start[name] for name in change}, 0.1, outcome.out)


@pytest.mark.slow
def test_own_state_a_logged_value_and_a_head(base, rows, tmp_path, capsys):
    remembering = edits.edited(tmp_path, "lora_rerank", PAGE, "State of your own", "One more logged value")
    with_head = edits.edited(tmp_path, "lora_rerank", PAGE, "A head beside the model")
    own, headed = unbroken_and_resumed(
        tmp_path, base | {"recipe": remembering}, base | {"recipe": with_head, "dev": rows[1], "eval_every": 2}
    )
    (every_step,) = rig.launch(1, base | {"out": tmp_path / "plain", "save_every": 1, "zero": 0, "micro_tokens": 999})
    average = {}
    for step in (1, 2, 3, 4):
        for name, weight in rig.tensors(every_step.out / f"checkpoint-{step}", "adapter*").items():
            average[name] = average.get(name, weight).lerp(weight, 0.1)
        if step == 2:  # a checkpoint has its own step's state, though it is written later
            saved = rig.tensors(own.out / "checkpoint-2", "state")
            rig.assert_close({name.removeprefix("average/"): t for name, t in saved.items()}, average)
    rig.assert_close(load_file(tmp_path / "broken-0/average.safetensors"), average)

    score = reference.scorer(tiny.stock(base["model"], base["init_from"]), base["model"])
    scores = [[score(row["query"], doc).item() for doc in row["pos"] + row["neg"]] for row in tiny.groups(9)]
    assert rig.history(own.out)[0]["gap"] == pytest.approx(sum(max(one) - min(one) for one in scores) / 9, rel=1e-4)

    first, last = (rig.tensors(headed.out / alias, "beside") for alias in ("first", "last"))
    assert checkpoint.trained_beside(headed.out / "last") == sorted(first) and len(first) == 4
    assert not torch.equal(first["head.0.weight"], last["head.0.weight"])
    assert "head.0.weight" in headed.output and "beside.safetensors" in headed.output
    onward = base | {"init_from": headed.out / "last", "max_steps": 1}
    with_it, without = rig.launch(
        2, onward | {"recipe": with_head, "out": tmp_path / "a"}, onward | {"out": tmp_path / "b"}, ok=False
    )
    rig.assert_close(rig.tensors(with_it.out / "first", "beside"), last, 0)
    assert "that this model lacks: head.0.bias" in without.error
    cli.main(["export", str(headed.out / "last"), "--out", str(tmp_path / "export"), "--allow-mismatch"])
    assert "beside.safetensors" in capsys.readouterr().out
    rig.assert_close(rig.tensors(tmp_path / "export", "beside"), last, 0)


@contextlib.contextmanager
def encoded_queries():
    seen, encode = [], InputBuilder.encode
    with patch.object(InputBuilder, "encode", lambda self, group: seen.append(group.query.text) or encode(self, group)):
        yield seen


@pytest.mark.slow
def test_a_weight_for_each_file_and_patience_across_a_resume(base, rows, tmp_path):
    weighted = edits.edited(tmp_path, "lora_rerank", PAGE, "Your own sampler")
    patient = edits.edited(tmp_path, "lora_rerank", PAGE, "Stop when evaluations bring no gain")
    few = tiny.write(tmp_path / "few.jsonl", [row | {"query": "few"} for row in tiny.groups(2, seed=3)])
    mixing = base | {"recipe": weighted, "train": [rows[0], few], "shares": [1, 3]}
    idle = base | {"recipe": patient, "dev": rows[1], "eval_every": 2, "max_steps": 20, "lr": 1e-12}
    _, stopped = unbroken_and_resumed(tmp_path, mixing, idle)
    counting = mixing | {"out": tmp_path / "counted", "max_steps": 30, "zero": 0, "patches": encoded_queries}
    counted, again = rig.launch(1, counting | {"save_every": 99}, idle | {"out": stopped.out})
    assert Counter(counted.seen)["few"] / len(counted.seen) == pytest.approx(0.75, abs=0.1)
    assert "the recipe ended the run at step 6 of 20" in stopped.output
    assert rig.history(stopped.out)[-1]["step"] == 6 and "this run is finished, at step 6" in again.output


WRONG_ORDERS = {
    "call engine.step() first": (
        "            engine.step()\n",
        "            checkpoints.save(step.number, state.snapshot(engine))\n",
    ),
    "call resume(engine) first": (
        "    done = checkpoints.resume(engine)\n",
        "    checkpoints.save(0, state.snapshot(engine))\n",
    ),
    "save before finish": ("    log.say(checkpoints.summary())\n", "    checkpoints.save(4, state.snapshot(engine))\n"),
    "was the best, and was not saved": (
        "        if checkpoints.save_is_due(step, every=cfg.save_every, minutes=10):\n",
        "        return\n",
    ),
    "can't be restored in place": ("    done = checkpoints.resume(engine)\n", "    checkpoints.remember('count', 0)\n"),
    "as a copy of a ZeRO-3 parameter is": (
        "    done = checkpoints.resume(engine)\n",
        "    checkpoints.remember('copies', [p.clone() for p in model.parameters()])\n",
    ),
    "the ranks drew different examples": ("    steps = task.steps(", "    sampler.seed = world.rank\n"),
    "nothing says whether dev/wer should rise or fall": (
        "            checkpoints.record(step, scores,",
        "            scores = {'dev/wer': 0.5}\n",
    ),
}


def _with_a_line(folder, name, before, line):
    text = (rig.ROOT / "recipes/lora_rerank.py").read_text()
    assert text.count(before) == 1
    (folder / f"{name}.py").write_text(text.replace(before, line + before))
    return folder / f"{name}.py"


def test_what_would_lose_or_falsify_a_run_is_refused(base, rows, tmp_path):
    many = [
        base | {"recipe": _with_a_line(tmp_path, f"wrong{at}", *edit), "dev": rows[1], "out": tmp_path / f"{at}"}
        for at, edit in enumerate(WRONG_ORDERS.values())
    ]
    for message, outcome in zip(WRONG_ORDERS, rig.launch(2, *many, ok=False), strict=True):
        assert message in outcome.error


def test_a_resume_under_an_edited_recipe_shows_the_difference_and_goes_on(base, tmp_path):
    out = tmp_path / "run"
    line = "            summed = summed * 40\n"
    edited = _with_a_line(tmp_path, "edited", "            engine.backward(", line)
    _, changed, same = rig.launch(
        1,
        base | {"out": out, "stop_at": 1},
        *(base | {"out": out, "recipe": edited, "stop_at": at} for at in (2, None)),
    )
    assert "the recipe has changed" in changed.output and f"\n+{line}" in changed.output
    assert "the recipe has changed" not in same.output and rig.history(out)[-1]["step"] == 4
    assert (out / "recipe-0.py").read_text() == (rig.ROOT / "recipes/lora_rerank.py").read_text()
    assert (out / "recipe-1.py").read_text() == edited.read_text() and len(list(out.glob("*.py"))) == 2


def killed_before_its_second_save():
    def stop(checkpoints):
        checkpoints.wait()
        raise UserError("as if killed")

    return rig.after_step(1, stop)


def test_momentum_from_another_run_survives_a_resume_at_step_0(base, tmp_path):
    base |= {"recipe": with_optimizer(tmp_path, "sgd"), "zero": 1}
    onward = base | {"init_from": None, "resume_from": tmp_path / "source/last"}
    _, whole, _, resumed = rig.launch(
        1,
        base | {"out": tmp_path / "source"},
        onward | {"out": tmp_path / "whole"},
        onward | {"out": tmp_path / "run", "patches": killed_before_its_second_save},
        onward | {"out": tmp_path / "run"},
        ok=False,
    )
    assert "resuming at step 0" in resumed.output
    rig.assert_same_run(resumed.out, whole.out)
