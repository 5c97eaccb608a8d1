"""What would give another result than was trained or asked for is refused, by every command alike."""

import json
import shutil
from unittest.mock import patch

from engine import cli, optim
from engine.config import Options, flags
from engine.embed import Embedder
from engine.errors import UserError
from engine.rerank import Reranker
from recipes import lora_sft

import pytest
import rig
import tiny

CHANGED = "differs from the base model"


@pytest.fixture(scope="module")
def runs(model, rows, tmp_path_factory):
    """For each task, its options and a checkpoint whose base model has since been overwritten."""
    folder = tmp_path_factory.mktemp("changed")
    tasks = {
        "lora_rerank": ("bert", rows[0]),
        "lora_embed": ("bert", rows[0]),
        "lora_sft": ("llama", tiny.write(folder / "chats.jsonl", tiny.chats(2))),
        "prompt_tune": ("bert", tiny.write(folder / "classes.jsonl", tiny.labelled(3))),
    }
    for kind in ("bert", "llama"):
        shutil.copytree(model(kind), folder / kind)
    options = {
        name: {"recipe": name, "model": folder / kind, "train": data, "max_steps": 1, "out": folder / name}
        for name, (kind, data) in tasks.items()
    }
    rig.launch(1, *options.values())
    for kind in ("bert", "llama"):
        shutil.copytree(model(kind, seed=1), folder / kind, dirs_exist_ok=True)
    return options


def refusal(capsys, *words):
    with pytest.raises(SystemExit):
        cli.main(list(map(str, words)))
    return capsys.readouterr().err


@pytest.mark.parametrize("task", ["lora_rerank", "lora_embed", "lora_sft", "prompt_tune"])
def test_predict_refuses_a_changed_base_model(task, runs, tmp_path, capsys):
    data = tiny.write(tmp_path / "texts.jsonl", [{"text": "a cat"}]) if task == "lora_embed" else runs[task]["train"]
    assert CHANGED in refusal(capsys, "predict", runs[task]["out"] / "last", "--data", data, "--out", tmp_path / "out")


def test_so_do_compare_and_python_and_the_right_base_gives_the_old_scores(runs, model, rows, tmp_path, capsys):
    last = runs["lora_rerank"]["out"] / "last"
    assert CHANGED in refusal(capsys, "compare", last, model("bert"), "--data", rows[1])
    with pytest.raises(UserError, match=CHANGED):
        Reranker(last)
    (right,) = Reranker(last, base=str(model("bert"))).score("a cat", ["fish"])
    assert "warning" not in capsys.readouterr().out

    data = tiny.write(tmp_path / "rows.jsonl", [{"query": "a cat", "document": "fish"}])
    cli.main(["predict", str(last), "--data", str(data), "--out", str(tmp_path / "out"), "--allow-mismatch"])
    assert CHANGED in capsys.readouterr().out
    assert json.loads((tmp_path / "out").read_text())["score"] != pytest.approx(right, abs=1e-3)


def test_so_does_init_from(runs, tmp_path):
    onward = [own | {"init_from": own["out"] / "last", "out": tmp_path / name} for name, own in runs.items()]
    *refused, allowed = rig.launch(1, *onward, onward[0] | {"allow_mismatch": True}, ok=False)
    assert all(CHANGED in outcome.error and "--allow-mismatch" in outcome.error for outcome in refused)
    assert allowed.error is None and CHANGED in allowed.output


def test_so_do_an_exported_adapter_and_a_wrong_base_that_is_named(runs, model, tmp_path, capsys):
    run, uploaded = runs["lora_sft"], tmp_path / "uploaded"
    cli.main(["export", str(run["out"] / "last"), "--adapter", "--base", str(model("llama")), "--out", str(uploaded)])
    words = "predict", uploaded, "--base", run["model"], "--data", run["train"], "--out", tmp_path / "out"
    assert CHANGED in refusal(capsys, *words)
    (onward,) = rig.launch(1, run | {"init_from": uploaded, "out": tmp_path / "onward"}, ok=False)
    assert CHANGED in onward.error


def test_another_tools_adapter_is_not_put_on_the_recipes_default_model(model, adapter, tmp_path):
    words = ["--init-from", str(adapter("llama")), "--out", str(tmp_path)]
    with pytest.raises(UserError, match="was trained on .*: give --model"):
        flags.parse(lora_sft.Config, words)
    assert flags.parse(lora_sft.Config, [*words, "--model", str(model("llama"))]).init_from


def test_a_model_with_no_word_on_pooling_embeds_only_when_asked(model, tmp_path):
    tiny.save_adapter(model("bert-bare"), tmp_path, task_type=None)
    for folder in (model("bert"), tmp_path):
        with pytest.raises(UserError, match=r"its pooling is a guess.*--allow-mismatch"):
            Embedder(folder)
    assert Embedder(model("bert"), allow_mismatch=True).encode(["a cat"]).shape == (1, 16)


@pytest.mark.parametrize(("key", "kind"), [("optimizer", "Lamb"), ("scheduler", "OneCycle")])
def test_a_deepspeed_file_may_not_name_an_optimizer_or_a_schedule_that_is_not_used(key, kind, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({key: {"type": kind}}))
    with pytest.raises(UserError, match=key):
        flags.parse(Options, ["--ds-config", str(tmp_path / "ds.json"), "--out", str(tmp_path / "run")])


def _train_without_the_head(options):
    def all_but_the_last(model, *args):
        return [{"params": [weight for weight in model.parameters() if weight.requires_grad][:-1], "lr": 0.1}]

    with patch.object(optim, "groups", all_but_the_last):
        return rig.scenario(**options).error


def test_a_weight_that_the_optimizer_lacks_is_refused(model, rows, tmp_path):
    (error,) = rig.on_ranks(1, _train_without_the_head, {"model": model("bert"), "train": rows[0], "out": tmp_path})
    assert "bias needs a gradient but is not in the optimizer" in error


def test_positives_alone_get_scores_and_no_metric(model, tmp_path):
    data = tiny.write(tmp_path / "rows.jsonl", [{"query": "a cat", "pos": ["a dog", "fish"]}])
    scoring = {"recipe": "score_rerank", "model": model("bert"), "data": data}
    refused, written = rig.launch(1, scoring, scoring | {"out": tmp_path / "run.trec"}, ok=False)
    assert "the metrics say nothing" in refused.error
    assert "AP" not in written.result and len(written.out.read_text().splitlines()) == 2
