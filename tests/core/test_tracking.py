"""The real trackers, offline; plots; and the screen."""

import contextlib
import json
import os
import sys
from unittest.mock import patch

from engine import cli, log
from engine.log import tracking

import pytest
import rig
from PIL import Image


@contextlib.contextmanager
def broken_tensorboard():
    with patch("torch.utils.tensorboard.SummaryWriter.add_scalar", side_effect=OSError("disk on fire")):
        yield


def test_a_resumed_run_continues_its_trackers_and_is_plotted(model, rows, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    out = tmp_path / "name"
    base = {
        "model": model("bert"),
        "train": rows[0],
        "dev": rows[1],
        "max_steps": 4,
        "log": ["tensorboard", "wandb"],
        "out": out,
    }
    *tracked, failing = rig.launch(
        2,
        base | {"stop_at": 2},
        base,
        base | {"out": tmp_path / "other", "log": "tensorboard", "patches": broken_tensorboard},
    )
    assert not any("switched off" in outcome.output for outcome in tracked), tracked[0].output
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    losses = {row["step"]: row["loss"] for row in rig.history(out) if "loss" in row}
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert {event.step: event.value for event in events.Scalars("loss")} == pytest.approx(losses)
    settings, files = json.loads((out / "config.json").read_text()), list(out.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{settings['run_id']}.wandb"}
    assert all(
        part.encode() in files[0].read_bytes()
        for part in (settings["project"], settings["trains"], "lora_rank", "dev/AP")
    )
    assert (
        failing.output.count("tensorboard failed and is switched off: disk on fire") == 1
        and (failing.out / "checkpoint-4").exists()
    )

    cli.main(["plot", str(out), str(failing.out), "--out", str(tmp_path / "plot.png")])
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "plot.png").getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # both runs are drawn


@pytest.mark.slow
def test_trackers_honour_their_own_settings(tmp_path, monkeypatch):
    import wandb

    def started(out, **variables):
        out.mkdir()
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        folders = {"WANDB_CACHE_DIR": str(tmp_path), "WANDB_CONFIG_DIR": str(tmp_path)}
        settings = {"project": "ours", "run_id": "id1", "trains": "a little", "log": ["tensorboard", "wandb"]}
        with patch.dict(os.environ, offline | folders | variables):
            tracker = tracking.Tracker(out, settings, 0, {})
            found = wandb.run.project, wandb.run.name, wandb.run.id, wandb.run.notes, wandb.run.tags
            tracker.write(1, {"loss": 1.0})
            tracker.close()
            wandb.teardown()
        return found

    monkeypatch.chdir(tmp_path)
    assert started(tmp_path / "plain") == ("ours", "plain", "id1", "a little", ())
    assert list(tmp_path.glob("plain/wandb/offline-run-*")) and list(tmp_path.glob("plain/tensorboard/events*"))

    names = {"WANDB_PROJECT": "p", "WANDB_NAME": "n", "WANDB_RUN_ID": "id2", "WANDB_NOTES": "x", "WANDB_TAGS": "a,b"}
    places = {"WANDB_DIR": str(tmp_path / "w"), "TENSORBOARD_LOGGING_DIR": str(tmp_path / "t")}
    assert started(tmp_path / "set", **names, **places) == ("p", "n", "id2", "x", ("a", "b"))
    assert list(tmp_path.glob("w/wandb/offline-run-*")) and list(tmp_path.glob("t/set-id1/events*"))
    assert os.listdir(tmp_path / "set") == ["metrics.jsonl"]

    (tmp_path / "settings").write_text("[default]\nproject = from-a-file\n")
    assert started(tmp_path / "filed")[:2] == ("from-a-file", "filed")


@pytest.mark.parametrize("terminal", [True, False])
def test_one_bar_on_a_terminal_and_plain_lines_in_a_file(terminal, capsys):
    with patch.object(sys.stdout, "isatty", lambda: terminal):
        outer, inner = log.Progress("step", 2), log.Progress("evaluating", 5)
        outer.advance(1, "loss 0.5")
        inner.advance(3)
        outer.close()
    output = capsys.readouterr().out
    assert (
        ("evaluating 3/5" in output and "\n" not in output)
        if terminal
        else output == "step 1/2, loss 0.5, 00:00 left\n"
    )
