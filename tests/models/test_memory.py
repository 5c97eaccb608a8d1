"""The counted footprint against what real models save, and the plans that follow from it."""

from engine.config import Options, memory
from engine.models import footprint
from engine.packing import Packer, Tokens, varlen
from recipes import lora_sft

import numpy as np
import peft
import pytest
import rig
import torch
import transformers as T

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LENGTH = 48
THIN = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 6, "vocab_size": 64, "pad_token_id": 0}
FAMILIES = {  # each in the proportions of its published models
    "bert": {"intermediate_size": 256},
    "modernbert": {"intermediate_size": 96},
    "llama": {"intermediate_size": 224, "num_key_value_heads": 1, "head_dim": 16},
    "qwen2": {"intermediate_size": 336, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32},
    "gemma": {"intermediate_size": 512, "num_key_value_heads": 1, "head_dim": 16},
    "deberta-v2": {"intermediate_size": 256, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "gpt2": {},
}


def measured(model, cfg):
    """The bytes that the whole model saves of a token in a real forward pass, as the recipes run it."""
    if not cfg.full:
        lora = peft.LoraConfig(r=cfg.lora_rank, target_modules="all-linear", lora_dropout=cfg.dropout)
        peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    packer = Packer(model.config, True, CPU)
    packer.install(model)
    rng = np.random.default_rng(0)
    inputs, _ = packer.collate(
        [Tokens(np.r_[at, rng.integers(64, size=LENGTH - 1)], np.arange(LENGTH)) for at in range(4)]
    )
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.train()(**inputs)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(storage.nbytes() for at, storage in saved.items() if at not in weights) / (4 * LENGTH)


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in FAMILIES]
    + [("qwen3", {"full": True}), ("bert", {"dropout": 0.1}), ("llama", {"precision": "fp32"})],
)
def test_the_count_is_within_a_tenth_of_what_a_model_saves(family, options):
    cfg = lora_sft.Config(**{"precision": "bf16", "dropout": 0.0, "lora_rank": 2, "max_length": LENGTH} | options)
    config = T.AutoConfig.for_model(family, **THIN | FAMILIES[family])
    config.update({key: cfg.dropout for key in vars(config) if key.endswith(("dropout", "dropout_prob", "pdrop"))})
    model = T.AutoModel.from_config(config, dtype={"bf16": torch.bfloat16, "fp32": torch.float32}[cfg.precision])
    config.architectures = [type(model).__name__]
    counted = footprint.count(config, model.num_parameters(), cfg, CPU)
    assert counted.layers * counted.saved == pytest.approx(measured(model, cfg), rel=0.1)
    assert counted.trained == pytest.approx(model.num_parameters(only_trainable=True), rel=0.05)


def qwen3_4b(cfg, monkeypatch):
    monkeypatch.setattr(varlen, "can_run", lambda *_: True)
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    return footprint.count(T.Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes), 4_022_468_096, cfg, CUDA)


@pytest.mark.parametrize(
    ("options", "ranks", "gigabytes", "stage", "recompute"),
    [
        ({}, 1, 80, 1, False),
        ({}, 1, 16, 1, True),  # one rank gains nothing by a higher stage
        ({}, 8, 16, 3, True),
        ({"quantize": "nf4"}, 8, 6, 2, True),
        ({"full": True}, 8, 80, 2, False),
        ({"max_length": 32768}, 1, 80, 1, True),
        ({"micro_tokens": 32768}, 1, 80, 1, True),
    ],
)
def test_the_plan_fits_the_device(monkeypatch, options, ranks, gigabytes, stage, recompute):
    cfg = lora_sft.Config(**{"precision": "bf16", "max_length": 512} | options)
    plan = memory.plan(cfg, qwen3_4b(cfg, monkeypatch), ranks, gigabytes * 1e9)
    assert (plan.zero, plan.grad_checkpoint) == (stage, recompute)
    assert 0.5 < plan.total / plan.memory < 0.9 or "max_length" in options or "micro_tokens" in options
    assert plan.total < 0.9 * plan.memory


@pytest.mark.parametrize("kind", ["t5", "bart", "idefics3", "qwen2_vl", "distilbert"])
def test_other_shapes_of_model_are_counted_too(model, kind):
    config, cfg = T.AutoConfig.from_pretrained(model(kind)), Options(precision="fp32", max_length=16)
    assert footprint.count(config, 1000, cfg, CPU).saved != 45 * 16 * 4


def test_a_model_that_the_packer_pads_is_planned_as_padded(monkeypatch):
    monkeypatch.setattr(varlen, "can_run", lambda *_: True)
    sizes = THIN | FAMILIES["llama"] | {"architectures": ["LlamaForCausalLM"]}
    growing = T.LlamaConfig(**sizes, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert Packer(growing, True, CPU).family is None

    def saved(config, fast):
        return footprint.count(config, 1000, lora_sft.Config(precision="bf16", max_length=512, fast=fast), CUDA).saved

    assert saved(growing, True) == saved(growing, False) > saved(T.LlamaConfig(**sizes), True)


def test_a_model_that_cannot_be_counted_is_estimated_and_the_user_is_told(capsys):
    config, cfg = T.LlamaConfig(architectures=["ItsOwnCode"]), Options(precision="bf16")
    assert footprint.count(config, 7e9, cfg, CPU) == memory.Footprint.assumed(cfg, 7e9, 4096, 32)
    assert "can't be counted" in "".join(capsys.readouterr())


def test_a_dry_run_prints_the_plan(model, rows, tmp_path):
    (outcome,) = rig.launch(1, {"model": model("bert"), "train": rows[0], "dry_run": True, "out": tmp_path})
    for words in ("ZeRO-1", "2048 tokens a micro-batch", "checkpointing off", "weights", "optimizer", "activations"):
        assert words in outcome.output
