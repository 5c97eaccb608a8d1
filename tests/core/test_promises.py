"""Every training recipe: any layout, exact resume, the best weights at the end, and stock PEFT."""

import contextlib
import json
from unittest.mock import patch

from engine import checkpoint
from engine.log import HigherIsBetter

import peft
import pytest
import reference
import rig
import tiny
import torch
import transformers

RECIPES = {
    "cross-encoder": ("bert", tiny.groups, {"group_size": 3}),
    "new head": ("bert-bare", tiny.groups, {"group_size": 3, "lora_bias": "lora_only"}),
    "yes-no": ("llama", tiny.groups, {"group_size": 3, "listwise": 3, "template": tiny.TEMPLATE}),
    "full": ("llama", tiny.groups, {"full": True, "template": tiny.TEMPLATE}),
    "sft": ("llama", tiny.chats, {"recipe": "lora_sft", "hot_modules": ["lora_*", "norm"]}),
    "residual prompt": (
        "t5",
        tiny.labelled,
        {"recipe": "prompt_tune", "kind": "residual", "mlp_size": 5, "n_tokens": 3},
    ),
    "combined prompt": (
        "bert",
        tiny.labelled,
        {"recipe": "prompt_tune", "kind": "combine", "n_comb_tokens": 4, "n_tokens": 3},
    ),
}


@contextlib.contextmanager
def peak_at_step_2():
    record = checkpoint.Checkpoints.record

    def with_a_peak(checkpoints, step, scores, *choice):
        found = dict(scores)
        scores.clear()
        scores.update({"dev/peak": HigherIsBetter(-abs(step - 2)), **found})
        record(checkpoints, step, scores, *choice)

    with patch.object(checkpoint.Checkpoints, "record", with_a_peak):
        yield


def stock_metric(name, base, folder, rows):
    """A metric of the logged kind, from stock libraries in a process with other random state."""
    torch.manual_seed(123)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if name == "full":
        return "dev/AP", reference.mean_average_precision(reference.scorer(tiny.stock(folder), folder), rows)
    if name in ("new head", "combined prompt"):
        options = {"num_labels": 1 if name == "new head" else 3, "ignore_mismatched_sizes": True}
        model = peft.PeftModel.from_pretrained(
            transformers.AutoModelForSequenceClassification.from_pretrained(base, **options), folder
        )
    else:
        model = tiny.stock(base, folder)
    if name == "sft":
        return "dev/loss", reference.chat_loss(model, tokenizer, rows).item()
    if "prompt" in name:
        return "dev/accuracy", sum(
            reference.classify(model, tokenizer, row["text"]) == row["label"] for row in rows
        ) / len(rows)
    return "dev/AP", reference.mean_average_precision(reference.scorer(model, base), rows)


VARIANTS = ("yes-no", "new head", "residual prompt", "full")  # of recipes that the quick tests run otherwise


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in VARIANTS else name for name in RECIPES]
)
def test_promises(name, model, tmp_path):
    kind, make, own = RECIPES[name]
    data = {
        "train": tiny.write(tmp_path / "train", make(9)),
        "dev": tiny.write(tmp_path / "dev", dev := make(13 if make is tiny.labelled else 5, seed=1)),
    }
    base = {"model": model(kind), "batch_size": 4, "epochs": 2, "lr": 0.02, "eval_every": 2, "save_every": 3, "keep": 1}
    base |= data | own | {"patches": peak_at_step_2, "micro_tokens": 80}
    noisy, calm = base | {"dropout": 0.1, "zero": 3}, base | {"dropout": 0, "eps": 1e-3}
    unbroken, *_, resumed, again, _ = rig.launch(
        2,
        noisy | {"out": tmp_path / "unbroken"},
        *(noisy | {"out": tmp_path / "broken", "stop_at": step} for step in (3, 4, None, None)),  # 3 ends an epoch
        calm | {"out": tmp_path / "moved", "zero": 2, "stop_at": 1},
    )
    rig.assert_same_run(resumed.out, unbroken.out)
    assert "resuming at step 4" in resumed.output and "this run is finished" in again.output

    moved, steady = rig.launch(
        1, *(calm | {"out": tmp_path / out, "zero": 0, "micro_tokens": 999} for out in ("moved", "steady"))
    )
    rig.assert_close(rig.tensors(moved.out / "last"), rig.tensors(steady.out / "last"), 1e-4)

    out = resumed.out
    assert sorted(path.name for path in out.glob("[!.]*/")) == ["best", "checkpoint-2", "checkpoint-6", "first", "last"]
    first, best, last = (rig.tensors(out / alias, "[am]*") for alias in ("first", "best", "last"))
    for outcome in (unbroken, resumed, again):
        rig.assert_close(outcome.live, best, 0)
    assert any(not torch.equal(best[key], last[key]) for key in best)
    if name in ("cross-encoder", "sft"):
        assert all(not torch.equal(first[key], last[key]) for key in first if key != "base_model.model.classifier.bias")
    for alias in ("best", "last"):
        key, value = stock_metric(name, model(kind), out / alias, dev)
        assert json.loads((out / alias / "manifest.json").read_text())["metrics"][key] == pytest.approx(value, abs=1e-5)
    assert {path.suffix for path in out.rglob("[!.]*.*")} <= {".json", ".jsonl", ".safetensors", ".jinja", ".py"}
