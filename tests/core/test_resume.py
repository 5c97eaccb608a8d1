"""What may change on resume, what may not, and what a release has stored."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path
from unittest.mock import patch

from engine import batches, cli, files, state
from engine.config import flags
from recipes import lora_rerank

import deepspeed
import pytest
import rig
import tiny
import torch
from safetensors.torch import save_file

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def base(model, rows, tmp_path):
    # A larger eps keeps Adam from blowing rounding noise up into whole steps.
    options = {"model": model("bert"), "train": rows[0], "batch_size": 4, "max_steps": 4, "lr": 0.01, "eps": 1e-3}
    return options | {"lora_rank": 3, "group_size": 3, "weight_decay": 0.1, "dropout": 0, "out": tmp_path / "run"}


def test_between_every_pair_of_stages_with_another_rank_count(base, tmp_path):
    rig.launch(
        2,
        base | {"out": tmp_path / "whole"},
        *(base | {"zero": s, "stop_at": 2, "out": tmp_path / f"{s}"} for s in range(4)),
    )
    moves = {1: [], 3: []}
    for old, new in itertools.product(range(4), repeat=2):
        out = shutil.copytree(tmp_path / f"{old}", tmp_path / f"{old}-{new}")
        moves[3 if (old + new) % 4 == 1 else 1].append(
            {"out": out, "zero": new, "micro_tokens": 40, "offload": old == new == 2}
        )
    for outcome in (outcome for ranks, many in moves.items() for outcome in rig.launch(ranks, *many)):
        assert "resuming at step 2" in outcome.output
        for kind in ("master/", "exp_avg/", "exp_avg_sq/"):
            found, expected = (
                {k: t for k, t in rig.tensors(out / "last").items() if k.startswith(kind)}
                for out in (outcome.out, tmp_path / "whole")
            )
            rig.assert_close(found, expected, 1e-4, outcome.out)
        assert [row["lr"] for row in rig.history(outcome.out)] == pytest.approx([0.01, 0.01, 0.01 * 2 / 3, 0.01 / 3])


@contextlib.contextmanager
def fp16_allowed():
    with patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True):
        yield


@contextlib.contextmanager
def small_buckets():
    with patch.object(state.shards, "BUCKET_BYTES", 9000):
        yield


@pytest.mark.slow
def test_bit_identical_in_every_precision_with_offload_and_in_shards(base, model, tmp_path):
    cases = [{"zero": stage, "precision": "bf16"} for stage in range(4)] + [{"zero": 0}, {"zero": 2, "offload": True}]
    cases += [{"zero": 2, "precision": "fp16", "patches": fp16_allowed, "max_steps": 8, "stop_at": 5}]
    cases += [
        {"zero": 3, "offload": True, "full": True, "lora_rank": None, "model": model("llama"), "patches": small_buckets}
    ]
    many = []
    for at, case in enumerate(cases):
        options = base | {"dropout": 0.1, "stop_at": 2} | case
        many += [
            options | {"out": tmp_path / f"{at}"},
            *(options | {"out": tmp_path / f"{at}{end}", "stop_at": None} for end in ("", "-whole")),
        ]
    rig.launch(2, *many)
    for at in range(len(cases)):
        rig.assert_same_run(tmp_path / f"{at}", tmp_path / f"{at}-whole")
    halves = json.loads((tmp_path / "6/last/manifest.json").read_text())
    assert halves["adam_step"] > 0 and halves["loss_scaler"]["cur_iter"] == 8
    assert {t.dtype for t in rig.tensors(tmp_path / "3/last", "adapter*").values()} == {torch.bfloat16}
    sharded = tmp_path / "7/last"
    loaded = tiny.stock(sharded)
    assert (
        len(list(sharded.glob("model-*.safetensors"))) > 2 and loaded.lm_head.weight is loaded.model.embed_tokens.weight
    )
    rig.assert_close(dict(loaded.named_parameters()), rig.tensors(sharded, "model*"), 0)


def test_what_may_change_and_what_may_not(base, model, rows, tmp_path):
    out, moved = base["out"], shutil.copy(rows[0], tmp_path / "moved.jsonl")
    other = tiny.write(tmp_path / "other.jsonl", tiny.groups(9, seed=5))
    refusals = {"--lr was 0.01, is 0.5": {"lr": 0.5}, "the data was 9 rows": {"train": other}}
    refusals |= {"the base model was": {"model": model("bert", seed=1)}, "--seed was 0, is 1": {"seed": 1}}
    refusals |= {
        "--init-from was None": {"init_from": out / "first"},
        "--best-metric ndcg is not": {"best_metric": "ndcg"},
    }
    free = {"train": moved, "eval_every": 1, "save_every": 1, "keep": 1, "grad_checkpoint": True, "dev_queries": 3}
    _, *refused, resumed = rig.launch(
        1,
        base | {"stop_at": 2, "dev": rows[1]},
        *({"out": out} | change for change in (*refusals.values(), free)),
        ok=False,
    )
    for message, outcome in zip(refusals, refused, strict=True):
        assert message in outcome.error
    assert resumed.error is None and "the evaluation has changed" in resumed.output and (out / "checkpoint-0").exists()
    saved = json.loads((out / "config.json").read_text())
    assert (saved["lr"], saved["lora_rank"], saved["eval_every"]) == (0.01, 3, 1)  # omitted flags keep their values


def test_starting_from_a_checkpoint_or_an_adapter(base, adapter, tmp_path):
    renamed, last = shutil.copytree(adapter("bert"), tmp_path / "renamed"), base["out"] / "last"
    weights = rig.tensors(renamed)
    key = next(key for key in weights if "query.lora_A" in key)
    save_file(
        {k.replace("query", "quarry") if k == key else k: t for k, t in weights.items()},
        renamed / "adapter_model.safetensors",
    )
    borrowed = shutil.copytree(adapter("bert"), tmp_path / "borrowed")
    _, continued, wider, started, misnamed = rig.launch(
        2,
        base,
        {"resume_from": last, "lr": 1e-4, "epochs": 1, "zero": 3, "out": tmp_path / "continued"},
        {"resume_from": last, "lora_rank": 4, "out": tmp_path / "wider"},
        base | {"init_from": borrowed, "zero": 3, "stop_at": 1, "out": tmp_path / "started"},
        base | {"init_from": renamed, "out": tmp_path / "misnamed"},
        ok=False,
    )
    rig.assert_close(rig.tensors(continued.out / "first"), rig.tensors(last), 0)
    assert json.loads((continued.out / "last/manifest.json").read_text())["adam_step"] == 4 + 3
    assert "lora_A.default.weight has shape (3, 16), not (4, 16)" in wider.error
    rig.assert_close(rig.tensors(started.out / "first", "adapter*"), weights, 0)
    assert f"missing key {key}" in misnamed.error and "unexpected key" in misnamed.error and "quarry" in misnamed.error
    shutil.rmtree(borrowed)
    resumed, handed_on = rig.launch(
        1, {"out": started.out}, {"resume_from": started.out / "last", "out": tmp_path / "on"}
    )
    assert "resuming at step 1" in resumed.output
    assert json.loads((handed_on.out / "last/adapter_config.json").read_text())["lora_alpha"] == 5


def test_a_run_of_format_1_resumes(tmp_path):
    out = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    (outcome,) = rig.launch(
        2,
        {
            "out": out,
            "model": FIXTURE / "model",
            "train": FIXTURE / "rows.jsonl",
            "dev": FIXTURE / "rows.jsonl",
            "zero": 3,
        },
    )
    assert "resuming at step 2" in outcome.output and "evaluation has changed" not in outcome.output
    rig.assert_close(rig.tensors(out / "last", "adapter*"), rig.tensors(FIXTURE, "expected*"), 1e-4)


def test_a_run_is_saved_with_its_values_and_hands_on_neither_a_time_limit_nor_trust(model, rows, tmp_path):
    (template := tmp_path / "template").write_text(tiny.TEMPLATE, encoding="utf-16")
    out, spelt = tmp_path / "run", {"epochs": 1, "warmup_ratio": 0.1, "lora_alpha": 32, "max_length": 256}
    options = {"model": model("llama"), "train": rows[0], "batch_size": 4, "template": template, "allow_pickle": True}
    (stopped,) = rig.launch(1, options | {"out": out, "max_minutes": 1e-6}, ok=False)
    assert "stopped by --max-minutes" in stopped.error
    assert json.loads((out / "config.json").read_text()).items() >= (spelt | {"template": tiny.TEMPLATE}).items()
    template.unlink()
    rig.launch(1, spelt | {"out": out}, {"resume_from": out / "last", "max_steps": 1, "out": tmp_path / "on"})
    assert rig.history(out)[-1]["step"] == 3
    assert not json.loads((tmp_path / "on/config.json").read_text())["allow_pickle"]


@contextlib.contextmanager
def breaks_after_step_2():
    every = batches.Steps.__iter__
    with patch.object(batches.Steps, "__iter__", lambda steps: itertools.islice(every(steps), 2)):
        yield


def test_a_run_that_its_recipe_ended_early_is_finished(base, capsys):
    _, again = rig.launch(2, base | {"patches": breaks_after_step_2}, base)
    assert "this run is finished, at step 2" in again.output and len(rig.history(again.out)) == 2
    cli.main(["inspect", str(again.out)])
    assert ", finished, saved at step 2 of 4" in capsys.readouterr().out


def test_damaged_side_files_do_not_stop_a_resume(base, tmp_path, capsys):
    out = base["out"]
    whole, _ = rig.launch(1, base | {"out": tmp_path / "whole"}, base | {"stop_at": 2})
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lr": 1}\n\0\0{"st\n')
    (out / "config.json").write_text("")
    cli.main(["inspect", str(out)])
    assert "unfinished, saved at step 2 of 4" in capsys.readouterr().out
    (resumed,) = rig.launch(1, {"out": out})
    assert "metrics.jsonl:4 is damaged" in resumed.output
    rig.assert_same_run(out, whole.out)


def test_a_finished_run_takes_more_steps_and_an_unfinished_one_does_not(base):
    _, early, _, shorter, longer, by_epochs = rig.launch(
        1,
        base | {"stop_at": 2},
        base | {"max_steps": 6},
        base,
        base | {"max_steps": 3},
        base | {"max_steps": 6},
        {"out": base["out"], "epochs": 3},
        ok=False,
    )
    assert "--max-steps was 4, is 6" in early.error and "--max-steps was 4, is 3" in shorter.error
    assert "lengthened to 6 steps" in longer.output and "lengthened to 9 steps" in by_epochs.output
    rates = [row["lr"] / 0.01 for row in rig.history(base["out"])]
    assert rates == pytest.approx([1, 1, 2 / 3, 1 / 3, 2 / 5, 1 / 5, 3 / 8, 2 / 8, 1 / 8])


def test_jobs_that_are_shorter_than_an_evaluation_still_advance(base, rows, tmp_path):
    base |= {"dev": rows[1], "eval_every": 1, "max_steps": 3}
    whole, *jobs = rig.launch(1, base | {"out": tmp_path / "whole"}, *[base | {"max_minutes": 1e-6}] * 3, ok=False)
    assert [job.error for job in jobs] == [*(f"stopped by --max-minutes, with step {at} saved" for at in (1, 2)), None]
    rig.assert_same_run(base["out"], whole.out)


@contextlib.contextmanager
def hashed_files():
    seen, digest = [], files.file_digest

    def noting(path):
        if "run" in path.parts and path.suffix == ".safetensors":
            seen.append(path.stat().st_ino)
        return digest(path)

    with patch.object(files, "file_digest", noting):
        yield seen


def test_a_resume_hashes_each_file_once_and_plans_its_memory_again(base, rows):
    base |= {"dev": rows[1], "keep": 0}
    rig.launch(1, base | {"stop_at": 2, "zero": 2})
    planned = flags.parse(lora_rerank.Config, ["--out", str(base["out"])]).planned
    assert planned == ("micro_tokens", "grad_checkpoint", "compile")
    (resumed,) = rig.launch(1, base | {"patches": hashed_files})
    assert "ZeRO-2" in resumed.output and len(resumed.seen) == len(set(resumed.seen)) >= 6
