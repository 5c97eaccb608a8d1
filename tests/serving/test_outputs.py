"""No command loses data: not to its `--out`, a kill, a full disk or a new evaluation."""

import errno
import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys

from engine import cli, files, outputs
from engine.checkpoint import folder, store
from engine.errors import UserError

import pytest
import rig
import tiny

PAIR = {"query": "a cat", "document": "fish"}


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")


@pytest.fixture
def tree(tmp_path):
    touch(tmp_path, "model/config.json", "model/model.safetensors", "model/1_Pooling/config.json")
    touch(tmp_path, "run/config.json", "run/metrics.jsonl", "run/best/adapter_config.json")
    touch(tmp_path, "beir/corpus.jsonl", "beir/qrels/train.tsv", "parts/deep/1.jsonl", "rows.jsonl", "earlier.jsonl")
    touch(tmp_path, "hub/blobs/0a", "hub/snapshot/config.json")
    (tmp_path / "hub/snapshot/model.safetensors").symlink_to(tmp_path / "hub/blobs/0a")
    (tmp_path / "link").symlink_to(tmp_path / "model/model.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("model/model.safetensors", "is a model"),
        ("model/1_Pooling/config.json", "is a model"),
        ("link", "is a model"),
        ("hub/snapshot/model.safetensors", "is a model"),
        ("run/metrics.jsonl", "is a run"),
        ("run/best/adapter_config.json", "is an adapter"),
        ("beir/qrels/train.tsv", "is a data set"),
        ("parts/deep/1.jsonl", "is read"),
        ("rows.jsonl", "one of the input files"),
        ("model", "is a folder"),
    ],
)
def test_no_file_of_a_model_a_run_or_a_data_set_is_replaced(tree, out, cause):
    with pytest.raises(UserError, match=cause):
        outputs.claim(tree / out, [tree / "parts", tree / "rows.jsonl", "owner/name", None])


@pytest.mark.parametrize("out", ["earlier.jsonl", "run/new.jsonl", "beir/new.jsonl", "/dev/null"])
def test_a_new_file_goes_anywhere_and_an_earlier_output_is_replaced(tree, out):
    outputs.claim(tree / out, [tree / "run", tree / "beir", tree / "rows.jsonl"])


def test_every_command_asks_the_guard_before_it_reads_anything(tree, capsys):
    model, rows, weights = (str(tree / name) for name in ("model", "rows.jsonl", "model/model.safetensors"))
    for words in (
        ["compare", model, model, "--data", rows, "--out", weights],
        ["predict", str(tree / "run/best"), "--data", rows, "--out", str(tree / "run/metrics.jsonl")],
        ["plot", str(tree / "run"), "--out", weights],
    ):
        with pytest.raises(SystemExit):
            cli.main(words)
        assert "would replace a file in" in capsys.readouterr().err
    qrels = tree / "beir/qrels/train.tsv"
    for outcome in rig.launch(
        1,
        {"recipe": "mine_negatives", "data": tree / "beir", "out": qrels},
        {"recipe": "score_rerank", "model": model, "data": rows, "qrels_out": weights},
        ok=False,
    ):
        assert "would replace a file in" in outcome.error


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], cwd=rig.ROOT, text=True, timeout=60, **options)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_standard_output_is_added_to_and_holds_no_log(name, tmp_path):
    code = f"""
from engine import files, outputs
outputs.claim({name!r})
print("log")
files.write_text({name!r}, "row\\n")
"""
    (tmp_path / "all.jsonl").write_text("earlier\n")
    with (tmp_path / "all.jsonl").open("a") as appended:
        assert python(code, stdout=appended, stderr=subprocess.PIPE).stderr == "log\n"
    assert (tmp_path / "all.jsonl").read_text() == "earlier\nrow\n"
    assert python(code, capture_output=True).stdout == "row\n"


def test_the_next_write_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    code = f"""
import os
from engine import files
with files.replacing({str(tmp_path / "killed")!r}, folder=True) as stage:
    (stage / "weights").touch()
    os.kill(os.getpid(), 9)
"""
    touch(tmp_path, ".staged-by-hand/notes")
    with files.replacing(tmp_path / "live", folder=True) as live:
        (live / "config").touch()
        assert python(code).returncode == -signal.SIGKILL
        assert len(list(tmp_path.rglob("weights"))) == 1
        with files.replacing(tmp_path / "next", folder=True):
            pass
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))
    assert left == [".staged-by-hand", ".staged-by-hand/notes", "live", "live/config", "next"]


def _with_small_files(commands):
    """Each command's exit code, where no file may grow beyond 8 KB."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))
    codes = []
    for words in commands:
        try:
            cli.main(list(map(str, words)))
        except SystemExit as ending:
            codes.append(ending.code)
    return codes


def test_a_failing_disk_is_one_line_in_export_and_in_indexing(model, tmp_path):
    rows = tiny.write(tmp_path / "rows.jsonl", [PAIR] * 500)
    commands = [
        ["export", model("bert"), "--out", tmp_path / "export"],
        ["predict", model("bert"), "--data", rows, "--out", tmp_path / "scores.jsonl"],
    ]
    assert rig.Job(_with_small_files, commands, log=tmp_path / "log", join=False).finish(120) == ([0], [[1, 1]])
    export, index = (tmp_path / "log").read_text().splitlines()[-2:]
    assert export == f"error: File too large while writing {tmp_path / 'export'}"
    assert index.startswith("error: ") and f"while writing {files.cache_dir('data')}" in index
    assert sorted(os.listdir(tmp_path)) == ["log", "rows.jsonl"]


def test_every_library_gives_the_same_message_on_a_full_disk():
    def fill_a_database():
        database = sqlite3.connect(":memory:")
        database.executescript("PRAGMA max_page_count = 2; CREATE TABLE t (x); INSERT INTO t VALUES (zeroblob(99999))")

    for write in (
        fill_a_database,
        lambda: tiny.tokenizer("bert").backend_tokenizer.save("/dev/full"),
        lambda: files.write_text("/dev/full", "text"),
    ):
        with (
            pytest.raises(OSError, match=r"^No space left on device while writing /dev/full$") as caught,
            files.disk_errors("/dev/full"),
        ):
            write()
        assert caught.value.errno == errno.ENOSPC


def test_an_export_inside_best_is_set_aside_when_best_moves_on(tmp_path):
    for step in (1, 2):
        touch(tmp_path, f"checkpoint-{step}/weights")
        store.seal(tmp_path / f"checkpoint-{step}", {"step": step})
    folder.point(tmp_path, "best", 1)
    touch(tmp_path, "best/export/model.safetensors")
    folder.point(tmp_path, "best", 2)
    assert sorted(os.listdir(tmp_path / "best")) == ["manifest.json", "weights"]
    assert (tmp_path / "from-best-at-step-1/export/model.safetensors").read_text() == "mine"


def test_the_former_best_is_kept_though_only_best_held_it(model, rows, tmp_path):
    out = tmp_path / "run"
    run = {"model": model("bert"), "train": rows[0], "dev": rows[0], "out": out, "max_steps": 4, "eval_every": 1}
    rig.launch(1, run | {"lr": 0.03, "metrics": "AP", "max_steps": 3, "best_direction": "min"})
    best = store.read_manifest(out / "best")["step"]
    assert best != 3
    weights = rig.tensors(out / "best")
    for path in folder.checkpoints(out).values():
        shutil.rmtree(path)
    rig.launch(1, run | {"metrics": "RR", "keep": 1})
    assert json.loads((out / "best/manifest.json").read_text())["best"]["metric"] == "dev/RR"
    assert store.verify(out / f"checkpoint-{best}")["step"] == best
    rig.assert_close(rig.tensors(out / f"checkpoint-{best}"), weights, 0)
