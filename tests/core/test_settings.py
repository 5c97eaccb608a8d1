"""Flags, defaults, DeepSpeed files, targets, and what is refused."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.ranks import Job
from engine import cli, command_line, files
from engine.checkpoint import folder
from engine.cli import commands
from engine.config import flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.errors import UserError, require
from engine.models import lora
from engine.patterns import matches
from recipes import lora_dpo, lora_rerank, lora_sft, prompt_tune

import pytest
import rig
import tiny

TRAINER_FILE = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale_window": 1000},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.003, "betas": [0.8, 0.9], "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 2},
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
        "zero_quantized_weights": True,
    },
    "gradient_accumulation_steps": 4,
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
}


@pytest.fixture(autouse=True)
def _away_from_stored_runs(tmp_path, monkeypatch):
    """With no --out, the flags take the settings of a run in ./runs, such as the one that `make rerank` leaves."""
    monkeypatch.chdir(tmp_path)


def parse(line, recipe=lora_rerank):
    return flags.parse(recipe.Config, line.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning-rat 1", "unknown flag --learning-rat"),
        ("--learning-rate 1", "here that is --lr"),
        ("--learning_rate=1", "here that is --lr"),
        ("--full --lora-rank 8", "--lora-rank"),
        ("stray", "stray follows no flag"),
        ("--lora-rnak 1", "did you mean --lora-rank?"),
        ("--lr fast", "--lr"),
        ("--batch-size 1.5", "--batch-size takes a value of the form INT"),
        ("--train a --train b", "--train is given twice"),
        ("--full --lora-targets query", "--full trains no adapter"),
        (f"--seed {2**70}", "--seed must be"),
        ("--zero 4", "--zero"),
        ("--lr nan", "--lr must be above 0"),
        ("--dropout 1", "--dropout must be"),
        ("--group-size 1", "--group-size must be 2 or more"),
        ("--listwise 3 --loss bce", "needs --loss softmax"),
        ("--metrics Best@3", "--metrics"),
        ("--ds-config nowhere.json", "--ds-config nowhere.json"),
    ],
)
def test_a_bad_flag_is_one_line(line, message):
    with pytest.raises(UserError) as refusal:
        parse(line)
    assert message in str(refusal.value) and "\n" not in str(refusal.value)


def test_switches_lists_and_the_launchers_own_flag():
    cfg = parse("--local_rank=1 --grad-checkpoint --train a b --no-fast --max_steps 3")
    assert (cfg.grad_checkpoint, cfg.train, cfg.fast, cfg.max_steps) == (True, ("a", "b"), False, 3)
    assert parse("--no-grad-checkpoint").grad_checkpoint is False and parse("").grad_checkpoint is None


def test_a_value_may_be_dash_h():
    assert parse("--instruction -h").instruction == "-h"
    for line in ("-h", "--full -h", "--lr 1 -h", "--lr=1 -h"):
        with pytest.raises(SystemExit, match="0"):
            parse(line)


@pytest.mark.parametrize("line", ["ckpt --out o --onnx", "--out o ckpt --onnx", "--out=o --onnx ckpt"])
def test_a_commands_positional_may_stand_anywhere(line):
    assert command_line.given(commands.Export, line.split()) == {
        "checkpoint": Path("ckpt"),
        "out": Path("o"),
        "onnx": True,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "there is no command train"),
        ("copy lora", "choose from lora_dpo"),
        ("inspect", "PATH must be given"),
        ("inspect a b", "PATH is a value of the form PATH, unlike: a b"),
        ("export ckpt", "--out must be given"),
        ("export ckpt --out o --precison bf16", "did you mean --precision?"),
        ("predict ckpt --data a --out o --task talk", "--task takes"),
    ],
)
def test_a_bad_command_is_one_line(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    (said,) = capsys.readouterr().err.splitlines()
    assert message in said


def test_a_yaml_file_holds_flags_and_the_command_line_overrides_it(tmp_path, capsys):
    lines = ["lr: 1e-4", "max-steps: 7", "train: a.jsonl", "betas: [0.8, 0.9]", "fast: false", "zero: 3", "suffix: no"]
    (tmp_path / "a.yaml").write_text("\n".join([*lines, "stall_minutes: null", "allow_pickle: true"]))
    typed = "--lr 1e-4 --train a.jsonl --betas 0.8 0.9 --no-fast --zero 3 --suffix no --stall-minutes None"
    assert replace(parse("--config a.yaml"), config=None) == parse(f"{typed} --max-steps 7")
    assert "--allow-pickle is not taken from a.yaml" in capsys.readouterr().out
    cfg = parse("--lr 0.5 --config a.yaml --epochs 2")
    assert (cfg.lr, cfg.epochs, cfg.max_steps) == (0.5, 2, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: 1", "--config a.yaml: unknown flag --learning-rate: here that is --lr"),
        ("run_id: abc", "unknown flag --run-id"),
        ("lr: fast", "--lr takes"),
        ("lr: {a: 1}", "lr must be a value or a list"),
        ("lr: [", "--config a.yaml: while parsing"),
        ("- lr", "write a flag on each line"),
        ("config: a.yaml", "another --config"),
        ('{"run_id": "abc", "beta": 0.1}', "this recipe has no --beta"),
    ],
)
def test_a_bad_config_file_is_refused(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse("--config a.yaml")


def test_a_runs_config_repeats_it_in_a_new_folder(model, rows, tmp_path):
    options = {"model": model("bert"), "train": rows[0], "dev": rows[1], "batch_size": 4, "seed": 3, "lora_rank": 2}
    repeat = {"config": tmp_path / "first/config.json", "out": tmp_path / "second"}
    first, _, second = rig.launch(
        1, options | {"allow_pickle": True, "out": tmp_path / "first"}, repeat | {"stop_at": 1}, repeat
    )
    assert "resuming at step 1" in second.output
    rig.assert_same_run(second.out, first.out)
    before, after = (folder.read_config(outcome.out) for outcome in (first, second))
    assert {name for name in before if before[name] != after[name]} - {"assumed"} == {
        "run_id",
        "out",
        "config",
        "allow_pickle",
    }


def test_what_a_run_left_to_its_default_follows_the_flags_over_its_config(model, tmp_path):
    options = {"recipe": "lora_sft", "model": model("llama"), "train": tiny.write(tmp_path / "chats", tiny.chats(2))}
    rig.launch(1, options | {"out": tmp_path / "left"}, options | {"lr": 0.5, "lora_alpha": 3, "out": tmp_path / "set"})

    def rate_and_alpha(run, more="", recipe=lora_sft):
        cfg = parse(f"--config {tmp_path / run}/config.json --out {tmp_path}/new {more}", recipe)
        return cfg.lr, cfg.lora_alpha

    assert rate_and_alpha("left") == (1e-3, 32)
    assert rate_and_alpha("left", "--lora-rank 64") == rate_and_alpha("left", recipe=lora_dpo) == (None, None)
    assert rate_and_alpha("left", "--full")[0] is None
    assert rate_and_alpha("set", "--lora-rank 64") == (0.5, 3)


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_an_older_runs_config_repeats_it_and_reads_other_data_by_todays_rules(version):
    (path, *_) = sorted((rig.ROOT / "tests/stored" / version).glob("runs/*sft*/config.json"))
    again = parse(f"--config {path} --out new", lora_sft)
    assert again.lr == json.loads(path.read_text())["lr"] and "unread-fields" in again.accept
    other = parse(f"--config {path} --out new --train other.jsonl", lora_sft)
    assert other.lr == again.lr and not other.accept and not other.ignore_fields


def test_runs_are_named_from_their_settings():
    assert str(run_path(parse(""))) == "runs/ms-marco-MiniLM-L6-v2-embedded/lora-r16"
    assert (
        str(run_path(parse("--full --train x/gsm8k.jsonl --suffix ../b", lora_sft)))
        == "runs/SmolLM2-135M-Instruct-gsm8k/sft-full-.._b"
    )
    assert (
        str(run_path(parse("--prefix a --train sst2/train.tsv --kind residual", prompt_tune)))
        == "runs/a-all-MiniLM-L6-v2-sst2/residual-20-mlp128"
    )


def test_chat_runs_and_rerankers_have_their_own_default_folders_and_a_stored_run_keeps_its_own():
    line = "--model m --train t.jsonl"
    former = run_path(parse(line))
    assert run_path(parse(line, lora_sft)) == former.with_name("sft-lora-r16")
    (former / "last").mkdir(parents=True)
    for recipe, expected in ((lora_rerank, "sft-lora-r16"), (lora_sft, "lora-r16")):
        saved = vars(parse(f"{line} --out elsewhere", recipe)) | {"run_id": "x"}
        (former / "config.json").write_text(files.to_json(saved))
        assert run_path(parse(line, lora_sft)).name == expected


def test_help_is_grouped_and_states_defaults(capsys):
    with pytest.raises(SystemExit):
        flags.given(lora_rerank.Config, ["--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert all(part in text for part in ("training options", "lora options", "--lora-rank", "(default: 16)"))


def test_the_command_starts_without_torch_and_copies_recipes(tmp_path, monkeypatch):
    code = "import sys; from engine import cli\ntry: cli.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], timeout=60, cwd=rig.ROOT).returncode == 0
    cli.main(["copy", "lora_sft"])
    assert (tmp_path / "lora_sft.py").read_text() == (rig.ROOT / "recipes/lora_sft.py").read_text()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["copy", "lora_sft"])
    with pytest.raises(UserError, match=r"pip install '\.\[plot\]'"):
        require("a_module_that_is_absent", "plot")


def test_a_trainer_file_is_honoured_and_the_rest_is_named(model, rows, tmp_path):
    (file := tmp_path / "ds.json").write_text(json.dumps(TRAINER_FILE))
    (outcome,) = rig.launch(
        2, {"model": model("bert"), "train": rows[0], "ds_config": file, "max_steps": 3, "out": tmp_path / "run"}
    )
    assert "ZeRO-3" in outcome.output and [row["lr"] for row in rig.history(outcome.out)] == [0.0015, 0.003, 0.003]
    assert all(
        key in outcome.output.partition("not honoured")[2]
        for key in ("gradient_accumulation_steps", "zero_quantized_weights")
    )
    cfg = parse(f"--ds-config {file} --lr 0.1")
    assert (cfg.lr, cfg.betas, cfg.offload) == (0.1, (0.8, 0.9), True)
    assert parse(f"--ds-config {file} --warmup-ratio 0").warmup_steps is None
    assert deepspeed_config(cfg)["zero_optimization"]["stage3_max_live_parameters"] == 1e9


def test_targets():
    gpt2, bert = tiny.build("gpt2"), tiny.build("bert")
    assert len(lora.find_targets(gpt2)) == 8 and "lm_head" not in lora.find_targets(gpt2)
    assert "classifier" not in lora.find_targets(bert)
    assert lora.find_targets(bert, ["layer.1.attention.self"]) == [
        f"bert.encoder.layer.1.attention.self.{n}" for n in ("query", "key", "value")
    ]
    assert not matches("layer.11.query", ["layer.1"])
    with pytest.raises(UserError, match="--lora-targets q_proj matches nothing"):
        lora.find_targets(bert, ["query", "q_proj"])


def test_settings_that_cannot_train_are_refused(model, adapter, rows, tmp_path):
    base = {"model": model("bert"), "train": rows[0], "out": tmp_path / "run"}
    tiny.build("bert").save_pretrained(tmp_path / "bare")
    (tmp_path / "empty").mkdir()
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": "3"}}')
    (tmp_path / "typo.json").write_text('{"zero_optimization": {"reduce_bucket_sise": 5}}')
    (tmp_path / "adapter_config.json").write_text("{")
    narrow = shutil.copytree(model("bert"), tmp_path / "narrow")
    (narrow / "config.json").write_text((narrow / "config.json").read_text().replace('size": 23', 'size": 24'))
    cases = {
        "reduce_bucket_sise": {"ds_config": tmp_path / "typo.json"},
        "is no config of PEFT's": {"init_from": tmp_path},
        "leave out --lora-rank": {"init_from": adapter("bert"), "lora_rank": 8},
        "do not have the sizes that its config gives": {"model": narrow},
        "--answers has no use": {"answers": "yes"},
        "is no causal LM": {"recipe": "lora_sft", "train": tiny.write(tmp_path / "texts", [{"text": "a cat"}])},
        "the metrics say nothing": {"dev": tiny.write(tmp_path / "positives", [{"query": "q", "pos": ["a", "b"]}])},
        "no tokenizer files": {"model": tmp_path / "bare"},
        "'3' is no value for --zero": {"ds_config": tmp_path / "ds.json"},
        "--zero 0 can't train": {"zero": 0, "offload": True},
        "more than the 256 positions": {"max_length": 999},
        "does not suit": {"scorer": "yes-no"},
        "needs a teacher's scores": {"loss": "kl"},
        "--hot-modules nothing matches nothing": {"hot_modules": "nothing"},
        "is not one of dev/nDCG@10": {"dev": rows[1], "best_metric": "recall"},
        "check the name": {"model": tmp_path / "no/such/model"},
        "--allow-pickle": {"model": tmp_path / "empty"},
        "for vision-language models": {"tower": "lora"},
    }
    for message, outcome in zip(
        cases, rig.launch(2, *(base | change for change in cases.values()), ok=False), strict=True
    ):
        assert message in str(outcome.error), outcome.output


def _train(options):
    rig.call(**options)


def test_bad_rows_are_reported_once_before_the_model_loads(tmp_path):
    data, log = (
        tiny.write(tmp_path / "rows.jsonl", [*tiny.groups(2), {"query": "q", "pos": [[1]], "neg": []}]),
        tmp_path / "log",
    )
    codes, _ = Job(_train, {"train": data, "model": tmp_path / "never/read"}, ranks=2, log=log).finish(60)
    assert codes == [2, 2]
    assert (
        log.read_text()
        == f"error: {data}:3: a positive must be text, not [1]\nmend these rows, or use --skip-bad-rows\n"
    )


@pytest.mark.parametrize(
    ("entries", "precision"),
    [
        ({"bf16": {"enabled": False}}, "fp32"),
        ({"fp16": {"enabled": False}}, "fp32"),
        ({"bf16": {"enabled": False}, "fp16": {"enabled": "auto"}}, "fp32"),
        ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": False}}, "auto"),
        ({"bf16": {"enabled": True}}, "bf16"),
        ({"bf16": {"enabled": False}, "fp16": {"enabled": True}}, "fp16"),
        ({}, "auto"),
    ],
)
def test_a_deepspeed_files_precision(entries, precision, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(entries))
    assert parse(f"--ds-config {tmp_path / 'ds.json'}").precision == precision


def test_sharding_within_a_host_alone_is_refused(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}}')
    with pytest.raises(UserError, match="zero_hpz_partition_size is not supported"):
        parse(f"--ds-config {tmp_path / 'ds.json'}")
