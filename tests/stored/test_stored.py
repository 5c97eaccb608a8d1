"""What each release left half-finished reaches the result that the release would have reached."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

from engine.checkpoint import store
from engine.config import flags
from engine.errors import UserError
from recipes import lora_sft

import pytest
import rig

from tests.stored import runs

RELEASE = "5eee48b"
FORMATS = {"format-1": (runs.FORMAT_1_FOLDER, runs.FORMAT_1), "format-2": (runs.FORMAT_2_FOLDER, runs.FORMAT_2)}


def work_in_a_copy(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def moved(own):
    """The flags with which a run is resumed at another path."""
    return {flag: own[flag] for flag in ("model", "train", "dev") if flag in own}


def assert_ends_as(out, expected):
    for alias in ("best", "last"):
        rig.assert_close(rig.tensors(out / alias, "[am]*"), rig.tensors(expected, alias), 1e-4, out.name)
    for found, released in zip(rig.history(out), rig.history(expected), strict=True):
        released = {name: value for name, value in released.items() if value is not None}  # a step with no target
        assert {name: found[name] for name in released} == pytest.approx(released, rel=1e-3, abs=1e-5), out.name


def copy_of_released(name, folder):
    path = folder / f"{name}.py"
    path.write_text(rig.released_recipe(RELEASE, path.name))
    return path


@pytest.mark.parametrize(
    ("version", "copied"),
    [("format-1", False), ("format-2", False), pytest.param("format-2", True, marks=pytest.mark.slow)],
)
def test_stored_runs_resume(version, copied, tmp_path, monkeypatch):
    stored, table = FORMATS[version]
    work_in_a_copy(stored, tmp_path, monkeypatch)
    many = {
        name: moved(own)
        | {"recipe": copy_of_released(recipe, tmp_path) if copied else recipe, "out": tmp_path / "runs" / name}
        for name, (recipe, own) in table.items()
    }
    for name, outcome in zip(many, rig.launch(2, *many.values(), ok=False), strict=True):
        if name == "no-data" and "the data was" in (outcome.error or "") and not runs.has_the_stored_library():
            continue
        assert not outcome.error, (name, outcome.error)
        assert "resuming at step 3" in outcome.output
        assert "best starts anew" not in outcome.output
        assert_ends_as(outcome.out, stored / "expected" / name)


def test_a_chat_run_that_both_releases_worked_on_resumes(tmp_path, monkeypatch):
    work_in_a_copy(runs.FORMAT_2_FOLDER, tmp_path, monkeypatch)
    options = moved(runs.CHATS) | {"model": runs.FORMAT_1_FOLDER / "llama", "recipe": "lora_sft"}
    (outcome,) = rig.launch(2, options | {"out": tmp_path / "runs/sft-from-format-1"})
    assert "resuming at step 4" in outcome.output
    assert_ends_as(outcome.out, runs.FORMAT_1_FOLDER / "expected/sft")


@pytest.mark.slow
@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_search_resumes(version, tmp_path, monkeypatch):
    stored, _ = FORMATS[version]
    work_in_a_copy(stored, tmp_path, monkeypatch)
    command = ("python", rig.ROOT / "recipes/tune_search.py", "--out", "runs/search", *runs.SEARCH)
    with rig.process(*command, log=tmp_path / "log", cwd=tmp_path) as search:
        assert search.wait(900) == 0, (tmp_path / "log").read_text()
    said = (tmp_path / "log").read_text()
    assert "resuming the search" in said
    assert said.count("step 0:") == 1  # only the second trial starts from nothing
    out, expected = tmp_path / "runs/search", stored / "expected/search"
    rig.assert_close(rig.tensors(out / "best", "adapter*"), rig.tensors(expected, "best"), 1e-3)
    found, released = (json.loads((folder / "trials.json").read_text())["trials"] for folder in (out, expected))
    for ours, theirs in zip(found, released, strict=True):
        assert ours | {"trial": ""} == pytest.approx(theirs | {"trial": ""})


@pytest.mark.parametrize("version", FORMATS)
def test_every_fixed_flag_has_a_value_in_every_stored_run(version):
    """A flag without one could be changed on a resume unnoticed. It needs a line in checkpoint/upgrade.py."""
    stored, table = FORMATS[version]
    for name, (recipe, _) in table.items():
        settings = store.read_manifest(stored / "runs" / name / "last")["settings"]
        fixed = {spec.name for spec in fields(rig.recipe(recipe).Config) if not spec.metadata.get("free")}
        assert fixed - settings.keys() == set(), name


def test_a_newer_flag_is_refused_on_a_resume(tmp_path, monkeypatch):
    work_in_a_copy(runs.FORMAT_1_FOLDER, tmp_path, monkeypatch)
    options = moved(runs.CHATS) | {"recipe": "lora_sft", "out": "runs/sft", "parse_special_tokens": True}
    (outcome,) = rig.launch(1, options, ok=False)
    assert "--parse-special-tokens was False, is True" in outcome.error


@pytest.mark.parametrize("run", [runs.FORMAT_1_FOLDER / "runs/sft", runs.FORMAT_2_FOLDER / "runs/sft-from-format-1"])
def test_a_new_run_from_an_old_checkpoint_reads_by_todays_rules(run, tmp_path):
    cfg = flags.parse(lora_sft.Config, ["--resume-from", str(run / "last"), "--out", str(tmp_path / "new")])
    assert (cfg.raw_values, cfg.datasets_folders, cfg.day, cfg.assumed) == (False, False, None, ())
    assert (cfg.lora_rank, cfg.train_turn_ends) == (2, False)  # the adapter's shape stays


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(store, "FORMAT", store.FORMAT + 1)
        store.seal(tmp_path, {})
    with pytest.raises(UserError, match="upgrade zeroloop"):
        store.read_manifest(Path(tmp_path))
