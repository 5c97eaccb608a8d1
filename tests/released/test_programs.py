"""Programs written against 5b01386 run on today's engine. `recipes/` holds them as they were released."""

import json
import runpy
import subprocess
from pathlib import Path

from engine.config import flags
from released import runs, stored_runs

import peft
import pytest
import rig
import tiny
import transformers

RECIPES = Path(__file__).parent / "recipes"


def test_the_copies_are_the_released_files():
    for name in ("lora_rerank", "lora_sft", "prompt_tune", "mine_negatives", "score_rerank", "tune_search"):
        released = subprocess.check_output(["git", "show", f"5b01386:recipes/{name}.py"], cwd=rig.ROOT)
        assert (RECIPES / f"{name}.py").read_bytes() == released


def test_released_recipes_stop_resume_and_end_as_they_did(tmp_path, monkeypatch):
    stored_runs.work_in_a_copy(tmp_path, monkeypatch)
    many = []
    for name, (recipe, own) in runs.RUNS.items():
        options = runs.SHARED | own | {"recipe": RECIPES / f"{recipe}.py", "out": tmp_path / "new" / name}
        many += [options | {"stop_at": 3}, options]
    outcomes = rig.launch(2, *many)
    for name, stopped, resumed in zip(runs.RUNS, outcomes[::2], outcomes[1::2], strict=True):
        assert stopped.error == "stopped by SIGUSR1, with step 3 saved"
        assert "resuming at step 3" in resumed.output
        stored_runs.assert_ends_as_released(resumed.out, name)


def test_released_mining_scoring_and_the_manuals_recipe(model, rows, tmp_path):
    mining = {"recipe": RECIPES / "mine_negatives.py", "data": rows[0], "teacher": model("bert"), "margin": -99}
    scoring = {"recipe": RECIPES / "score_rerank.py", "model": model("bert"), "data": rows[1]}
    own = {"recipe": RECIPES / "bi_encoder.py", "model": model("bert"), "train": rows[0], "dev": rows[0]}
    mined, scored, todays, trained = rig.launch(
        2,
        mining | {"out": tmp_path / "mined"},
        scoring | {"out": tmp_path / "scored"},
        scoring | {"out": tmp_path / "todays", "recipe": "score_rerank"},
        own | {"out": tmp_path / "own", "epochs": 4, "lr": 0.01, "dropout": 0, "zero": 3, "temperature": 0.1},
    )
    written = [json.loads(line) for line in mined.out.open()]
    assert len(written) == 9
    assert all(len(row["neg"]) == len(row["neg_scores"]) > 0 for row in written)
    assert scored.result == todays.result
    assert scored.out.read_text() == todays.out.read_text()
    losses = [row["loss"] for row in rig.history(trained.out) if "loss" in row]
    assert losses[-1] < losses[0]


def test_the_released_trainer_script(model, adapter, tmp_path):
    adapted = peft.PeftModel.from_pretrained(tiny.stock(model("llama")), adapter("llama"), is_trainable=True)
    data = [{"input_ids": [20 + at, 9], "labels": [20 + at, 9]} for at in range(7)]
    settings = transformers.TrainingArguments(str(tmp_path), save_strategy="no", use_cpu=True)
    trainer = runpy.run_path(str(RECIPES / "in_a_trainer.py"))["MyTrainer"](adapted, settings, train_dataset=data)
    trainer.train()
    trainer.save_adapter(tmp_path / "ours")
    adapted.save_pretrained(tmp_path / "theirs")
    rig.assert_close(rig.tensors(tmp_path / "ours"), rig.tensors(tmp_path / "theirs"), 0)


@pytest.mark.parametrize("name", ["lora_rerank", "lora_sft", "prompt_tune", "mine_negatives", "score_rerank"])
def test_todays_recipes_have_every_released_flag(name):
    released, todays = (rig.recipe(where).Config for where in (RECIPES / f"{name}.py", name))
    assert released.__dataclass_fields__.keys() <= todays.__dataclass_fields__.keys()
    assert flags.given(todays, ["--precision", "fp32"]) == {"precision": "fp32"}
