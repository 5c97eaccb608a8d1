"""Kills, damage, full disks, bad gradients and failing ranks."""

import contextlib
import errno
import fcntl
import functools
import os
import pathlib
import shutil
import signal
import time
from unittest.mock import patch

from benchmarks.ranks import Job
from engine import checkpoint, cli, state
from engine.checkpoint import folder, store
from engine.distributed import StopRequests, failures, stalls
from recipes import lora_rerank

import pytest
import rig
import torch
from safetensors.torch import save_file

from tests.core.test_promises import peak_at_step_2


@pytest.fixture
def base(model, rows, tmp_path):
    options = {
        "model": model("bert"),
        "train": rows[0],
        "dev": rows[1],
        "batch_size": 4,
        "max_steps": 4,
        "lora_rank": 2,
    }
    return options | {"save_every": 1, "keep": 1, "zero": 2, "out": tmp_path / "run"}


def fails(options, patches, ranks=2):
    """The exit codes and the output of a job that goes wrong."""
    log = options["out"].with_suffix(".log")
    return Job(_patched, options, patches, ranks=ranks, log=log).finish(60)[0], log.read_text()


def _patched(options, patches):
    failures._WATCH_SECONDS = 0.25
    with patches():
        rig.call(**options)


@contextlib.contextmanager
def during_save(owner, name, nth, fault):
    """Call `fault` after the nth call of a function within the save of step 2."""
    original, calls, armed = getattr(owner, name), [], []

    def faulty(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.extend(armed)
        if armed and len(calls) == nth:
            fault()
        return result

    with (
        patch.object(owner, name, faulty),
        rig.after_step(2, lambda checkpoints: (checkpoints.wait(), armed.append(1))),
    ):
        yield


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


def phase(name, fault=die):
    owner, function, nth = {
        "gathered": (state.shards, "gather", 1),
        "weights written": (store, "write_tensors", 1),
        "sealed": (store, "seal", 1),
        "committed": (pathlib.Path, "rename", 1),
        "last moved away": (pathlib.Path, "rename", 2),
        "being pruned": (pathlib.Path, "rename", 5),
    }[name]
    return during_save(owner, function, nth, fault)


@pytest.mark.slow
def test_a_kill_in_any_phase_of_a_save_loses_nothing(base, tmp_path):
    names = ("gathered", "weights written", "sealed", "committed", "last moved away", "being pruned")
    for name in names:
        codes, _ = fails(base | {"out": tmp_path / name}, functools.partial(phase, name))
        assert codes[0] == -signal.SIGKILL and codes[1], name
        assert all(store.verify(path) for path in folder.checkpoints(tmp_path / name).values())
    whole, *resumed = rig.launch(2, base, *(base | {"out": tmp_path / name} for name in names))
    for at, outcome in enumerate(resumed):
        assert f"resuming at step {1 if at < 3 else 2}" in outcome.output
        rig.assert_same_run(outcome.out, whole.out)
        assert sorted(os.listdir(outcome.out)) == sorted(os.listdir(whole.out))


@pytest.mark.parametrize("full", [False, True])
def test_a_full_disk_ends_all_ranks_with_the_cause_and_deletes_nothing(base, full):
    codes, output = fails(
        base | {"full": full, "lora_rank": None}, functools.partial(phase, "weights written", no_space)
    )
    assert codes == [1, 1] and output.count("No space left on device while writing") == 1 and "Traceback" not in output
    assert store.verify(base["out"] / "checkpoint-1") and not list(base["out"].glob("*checkpoint-2"))


def rank_1_raises():
    return rig.after_step(2, lambda checkpoints: 1 / 0 if checkpoints.world.rank else time.sleep(600))


def test_a_failing_rank_ends_the_job_with_its_reason(base):
    codes, output = fails(base, rank_1_raises)
    assert codes == [1, 1] and output.count("ZeroDivisionError") == 1 and "rank 1 failed" in output


def out_of_memory():
    return rig.after_step(1, lambda run: torch.empty(1 << 60, dtype=torch.uint8))


def test_out_of_memory_says_what_to_change(base):
    codes, output = fails(base, out_of_memory)
    assert codes == [1, 1] and output.count("lower --micro-tokens") == 1 and "Traceback" not in output


@contextlib.contextmanager
def slow_rank_and_slow_disk(out):
    seen, snapshot, write = [], state.snapshot, store.write_tensors

    def late(engine):
        if engine.global_rank == 1 and engine.global_steps == 1:
            time.sleep(0.2)
            assert not (out / "checkpoint-1").exists()  # nothing is published before this rank's state is in
        return snapshot(engine)

    def held(path, content, **options):
        if "-checkpoint-1-" in path.parents[1].name:  # training goes on meanwhile, or this would never end
            seen.append(rig.wait_for(lambda: len(rig.history(out)) > 2, 20))
        write(path, content, **options)

    with patch.object(state, "snapshot", late), patch.object(store, "write_tensors", held):
        yield seen


def test_saves_wait_for_every_rank_and_training_does_not_wait_for_the_disk(base, tmp_path):
    slow, plain = rig.launch(
        2,
        base | {"patches": functools.partial(slow_rank_and_slow_disk, base["out"]), "keep": 0},
        base | {"out": tmp_path / "plain", "keep": 0},
    )
    assert slow.seen == [True, True]
    rig.assert_close(rig.tensors(slow.out / "checkpoint-1"), rig.tensors(plain.out / "checkpoint-1"), 0)


def test_damage_is_named_and_passed_over_and_foreign_files_survive(base, tmp_path, capsys):
    out = base["out"]
    whole, _ = rig.launch(1, base | {"out": tmp_path / "whole"}, base | {"stop_at": 3, "keep": 0})
    os.truncate(out / "checkpoint-3/optimizer.safetensors", 100)
    (out / "checkpoint-2/manifest.json").write_text(
        (out / "checkpoint-2/manifest.json").read_text().replace('"step": 2', '"step": 7')
    )
    for note in ("checkpoint-1/notes.txt", "last/notes.txt", "checkpoint-old/notes.txt"):
        (out / note).parent.mkdir(exist_ok=True)
        (out / note).write_text("mine")
    with pytest.raises(SystemExit):
        cli.main(["inspect", str(out)])
    assert "checkpoint-3/optimizer.safetensors fails its checksum" in capsys.readouterr().out
    (resumed,) = rig.launch(1, base)
    assert "passing over checkpoint-3" in resumed.output and "passing over checkpoint-2" in resumed.output
    rig.assert_same_run(out, whole.out)
    assert len(list(out.glob("damaged-*"))) >= 3 and len(list(out.rglob("notes.txt"))) == 3
    cli.main(["inspect", str(out)])
    assert capsys.readouterr().out.endswith("no problems\n")


def test_a_whole_alias_is_resumed_and_a_lost_best_starts_anew(base, tmp_path):
    out, options = base["out"], base | {"patches": peak_at_step_2, "eval_every": 2}
    rig.launch(1, options)
    last = rig.tensors(out / "last")
    shutil.rmtree(out / "checkpoint-4")
    os.truncate(out / "checkpoint-2/optimizer.safetensors", 100)  # and so best/, which is a link to it
    (again,) = rig.launch(1, options)
    assert all(part in again.output for part in ("this run is finished", "passing over best", "best starts anew"))
    rig.assert_close(rig.tensors(out / "best"), last, 0)


def test_a_live_run_and_a_foreign_folder_are_refused(base, model, tmp_path):
    foreign = shutil.copytree(model("bert"), tmp_path / "model")
    base["out"].mkdir()
    with (base["out"] / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        live, other = rig.launch(2, base, base | {"out": foreign}, ok=False)
    assert "another run is live" in live.error and "choose another --out" in other.error
    assert (foreign / "config.json").read_text() == (model("bert") / "config.json").read_text()


@contextlib.contextmanager
def infinite_on_rank_1(steps):
    loss, step = lora_rerank.loss, [1]
    with (
        patch.object(
            lora_rerank,
            "loss",
            lambda *args: loss(*args) * (torch.inf if step[0] in steps and os.environ["RANK"] == "1" else 1),
        ),
        rig.after_step(1, lambda run: step.insert(0, 2)),
        rig.after_step(2, lambda run: step.insert(0, 3)),
    ):
        yield


def test_a_non_finite_update_is_skipped_everywhere_and_several_end_the_run(base, tmp_path):
    cases = [(stage, precision) for stage in range(4) for precision in ("fp32", "bf16")]
    once = base | {"keep": 0, "max_steps": 3, "dev": None, "patches": functools.partial(infinite_on_rank_1, [2])}
    always = base | {"max_steps": 20, "patches": functools.partial(infinite_on_rank_1, [2, 3])}
    *skipped, ended = rig.launch(
        2, *(once | {"zero": s, "precision": p, "out": tmp_path / f"{s}{p}"} for s, p in cases), always, ok=False
    )
    for outcome in skipped:
        before, after, later = (rig.tensors(outcome.out / f"checkpoint-{step}") for step in (1, 2, 3))
        rig.assert_close(after, before, 0, outcome.out)
        assert [row.get("skipped") for row in rig.history(outcome.out)] == [
            None,
            1,
            None,
        ] and "is skipped" in outcome.output
        assert all(t.isfinite().all() for t in later.values()) and any(
            not torch.equal(later[k], after[k]) for k in later
        )
    assert "5 updates in a row" in ended.error


@contextlib.contextmanager
def time_runs_out():
    made, enter = [], StopRequests.__enter__
    with (
        patch.object(StopRequests, "__enter__", lambda stop: made.append(stop) or enter(stop)),
        rig.after_step(2, lambda _: setattr(made[0], "deadline", time.time() + made[0].longest_gap / 2)),
    ):
        yield


@contextlib.contextmanager
def signal_in_the_last_evaluation():
    with rig.after_step(4, lambda run: os.kill(os.getpid(), signal.SIGTERM)):
        yield


def test_the_time_limit_and_a_signal_during_evaluation(base, tmp_path):
    rare = base | {"save_every": 100}
    timed, interrupted, resumed, whole = rig.launch(
        2,
        rare | {"patches": time_runs_out},
        rare | {"patches": signal_in_the_last_evaluation},
        rare,
        rare | {"out": tmp_path / "whole"},
        ok=False,
    )
    assert (
        timed.error == "stopped by --max-minutes, with step 2 saved"
        and interrupted.error == "stopped by SIGTERM, with step 4 saved"
    )
    rig.assert_same_run(resumed.out, whole.out)
    assert checkpoint.store.verify(resumed.out / "last")["metrics"]


def test_inspect_flags_anyones_bad_adapter(adapter, tmp_path, capsys):
    theirs = shutil.copytree(adapter("llama"), tmp_path / "theirs")
    cli.main(["inspect", str(theirs)])
    assert "LORA adapter, rank 3" in capsys.readouterr().out
    weights = rig.tensors(theirs)
    a, b, c = [key for key in weights if "lora_B" in key][:3]
    save_file(
        weights | {a: torch.empty(0), b: weights[b] * torch.nan, c: weights[c] * 0},
        theirs / "adapter_model.safetensors",
    )
    with pytest.raises(SystemExit):
        cli.main(["inspect", str(theirs)])
    output = capsys.readouterr().out
    assert all(
        f"{kind}: 1 of the tensors, such as {key}" in output
        for kind, key in (("empty", a), ("not finite", b), ("never trained", c))
    )


@contextlib.contextmanager
def rank_1_is_stuck():
    with (
        patch.object(stalls, "REPORT_SECONDS", 1),
        rig.after_step(2, lambda checkpoints: (checkpoints.wait(), time.sleep(600 * checkpoints.world.rank))),
    ):
        yield


@pytest.mark.slow
def test_a_stuck_rank_is_named_and_the_job_ends_with_its_last_checkpoint_whole(base):
    codes, output = fails(base | {"stall_minutes": 0.1}, rank_1_is_stuck)
    assert codes == [1, 1] and output.count("rank 1 is stuck") == 1
    assert store.verify(base["out"] / "last")["step"] == 1


def rank_1_runs_out_of_memory():
    loss = lora_rerank.loss

    def failing(*args):
        if os.environ["RANK"] == "1":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss(*args)

    return patch.object(lora_rerank, "loss", failing)


def test_out_of_memory_on_several_ranks_gives_the_flag_and_its_value(base):
    codes, output = fails(base | {"micro_tokens": 200}, rank_1_runs_out_of_memory)
    assert codes == [1, 1] and output.count("run the same command with --micro-tokens 100") == 1
