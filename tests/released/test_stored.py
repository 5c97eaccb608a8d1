"""Today's recipes take what 5b01386 left half-finished to the result that it would have reached."""

import json

from engine import models
from engine.config import flags
from recipes import prompt_tune
from released import runs, stored_runs

import pytest
import rig
import tiny


def test_stored_runs_resume(tmp_path, monkeypatch):
    stored_runs.work_in_a_copy(tmp_path, monkeypatch)
    many = []
    for name, (recipe, own) in runs.RUNS.items():
        moved = {flag: own[flag] for flag in ("model", "train", "dev")}
        many.append(moved | {"recipe": recipe, "out": tmp_path / "runs" / name})
    for name, outcome in zip(runs.RUNS, rig.launch(2, *many), strict=True):
        assert "resuming at step 3" in outcome.output
        assert "best starts anew" not in outcome.output
        stored_runs.assert_ends_as_released(outcome.out, name)


@pytest.mark.slow
def test_a_stored_search_resumes(tmp_path, monkeypatch):
    stored_runs.work_in_a_copy(tmp_path, monkeypatch)
    command = ("python", rig.ROOT / "recipes/tune_search.py", "--out", "runs/search", *runs.SEARCH)
    with rig.process(*command, log=tmp_path / "log", cwd=tmp_path) as search:
        assert search.wait(900) == 0, (tmp_path / "log").read_text()
    said = (tmp_path / "log").read_text()
    assert "resuming the search" in said
    assert said.count("step 0:") == 1  # only the second trial starts from nothing
    out, expected = tmp_path / "runs/search", stored_runs.STORED / "expected/search"
    rig.assert_close(rig.tensors(out / "best", "adapter*"), rig.tensors(expected, "best"), 1e-3)
    found, released = (json.loads((folder / "trials.json").read_text())["trials"] for folder in (out, expected))
    for ours, theirs in zip(found, released, strict=True):
        assert ours | {"trial": ""} == pytest.approx(theirs | {"trial": ""})


def test_a_stored_run_is_warned_of_what_a_new_one_is_refused_for(tmp_path, monkeypatch, capsys):
    stored_runs.work_in_a_copy(tmp_path, monkeypatch)
    stored = flags.parse(prompt_tune.Config, ["--out", "runs/prompt", "--precision", "fp16"])
    models.ready(tiny.build("t5"), stored)
    assert "warning: T5ForConditionalGeneration overflows in fp16" in capsys.readouterr().out
