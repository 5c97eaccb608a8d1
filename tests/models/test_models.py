"""Fetching and loading a base model, its adapter, and the start-up comparison. All in one process."""

import json
import random
import shutil
import socket
from dataclasses import dataclass
from unittest.mock import patch

from engine import distributed, log, models
from engine.config import Lora, Options
from engine.errors import UserError
from engine.models import adapters, lora
from engine.packing import FAMILIES, Packer, Tokens, varlen
from engine.packing.transfer import to_device

import families
import hub
import numpy as np
import peft
import pytest
import rig
import tiny
import torch
import transformers as T
from safetensors.torch import load_file, save_file

CPU = distributed.alone("cpu")
OLD, NEW = "a" * 40, "b" * 40


@dataclass(frozen=True, kw_only=True)
class Config(Lora, Options):
    precision: str = "fp32"


@pytest.fixture(autouse=True)
def _every_notice():
    log.warn_once.cache_clear()


def load(folder, auto=T.AutoModelForCausalLM, labels=(), **settings):
    cfg = Config(model=str(folder), **settings)
    return models.load(models.fetch(cfg, CPU), cfg, auto, labels), cfg


def adapted(folder, **settings):
    return lora.attach(*load(folder, **settings))


def edited(folder, target, tensors=None, **config):
    shutil.copytree(folder, target)
    (target / "config.json").write_text(json.dumps(json.loads((target / "config.json").read_text()) | config))
    save_file(load_file(folder / "model.safetensors") | (tensors or {}), target / "model.safetensors")
    return target


def test_new_weights_are_the_releases_and_the_hosts_draws_go_on_as_before():
    stored = rig.ROOT / "tests/stored/format-1"
    first = adapters.read_adapter(stored / "runs/yes-no/first")
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    model = adapted(stored / "llama", lora_rank=first.config.r)
    load(stored / "bert", T.AutoModelForSequenceClassification, ["a", "b", "c"])
    rig.assert_close(peft.get_peft_model_state_dict(model), first.tensors, 0)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert (np.random.get_state()[1] == before[2]).all()


def test_unused_and_random_weights_are_named(model, tmp_path, capsys):
    load(model("llama"))
    assert not capsys.readouterr().out
    load(model("bert-bare"), T.AutoModelForSequenceClassification, ["relevant"])
    unused, new = capsys.readouterr().out.splitlines()
    assert "does not use" in unused and "cls.predictions" in unused
    assert "random" in new and new.endswith("bert.pooler.dense, classifier")
    load(model("bert"), T.AutoModelForSequenceClassification, ["a", "b", "c"])
    assert [line.rpartition(": ")[2] for line in capsys.readouterr().out.splitlines()] == ["classifier"] * 2
    load(edited(model("llama"), tmp_path / "shallow", num_hidden_layers=1))
    assert "model.layers.*.mlp.down_proj" in capsys.readouterr().out


def test_a_head_that_only_the_models_own_code_knows_is_not_dropped(model, tmp_path):
    own = {"architectures": ["OwnRanker"], "auto_map": {"AutoModel": "own.OwnRanker"}}
    folder = edited(model("qwen3"), tmp_path / "own", {"projector.weight": torch.ones(2, 16)}, **own)
    with pytest.raises(UserError, match="OwnRanker, whose code --trust-remote-code runs.*projector"):
        load(folder)


def test_an_adapter_that_leaves_part_of_the_head_random_is_refused(model, adapter):
    base, cfg = load(model("bert-bare"), T.AutoModelForSequenceClassification, ["relevant"])
    with pytest.raises(UserError, match="neither the adapter nor its base model holds bert.pooler.dense"):
        lora.attach(base, cfg, adapters.read_adapter(adapter("bert")))


@pytest.mark.parametrize(
    ("token", "special", "refused"), [("zebra", False, True), ("<soft>", True, False), ("<turn>", True, True)]
)
def test_a_tokenizer_larger_than_the_embedding(tmp_path, capsys, token, special, refused):
    tokenizer = tiny.tokenizer("llama")
    tiny.build("llama", vocabulary=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.add_tokens([token], special_tokens=special)
    tokenizer.chat_template += "<turn>"
    tokenizer.save_pretrained(tmp_path)
    if refused:
        with pytest.raises(UserError, match=f"{len(tokenizer)} tokens and its embedding {len(tokenizer) - 1} rows"):
            load(tmp_path)
    else:
        load(tmp_path)
        assert f"no embedding for {token}" in capsys.readouterr().out


def test_for_text_a_tower_gets_no_lora_and_stays_in_a_full_runs_state(tmp_path):
    assert all(weight.requires_grad for weight in adapted(families.save("gemma3", tmp_path), full=True).parameters())
    model = adapted(tmp_path)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trained and all("language_model" in name for name in trained)


def test_t5_is_not_trained_in_fp16(model):
    base, cfg = load(model("t5"), T.AutoModelForSeq2SeqLM, precision="fp16")
    with pytest.raises(UserError, match="overflows in fp16.*--precision bf16"):
        models.ready(base, cfg)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])  # the first ties its head to its embedding
def test_chosen_tokens_train_in_the_embedding_and_the_head(model, kind):
    trained = lora.attach(*load(model(kind)), tokens=[4])
    ids = torch.tensor([[4, 20]])
    before = trained(input_ids=ids[:, 1:]).logits[0, 0], trained.get_input_embeddings()(ids)[0]
    with torch.no_grad():
        for name, weight in trained.named_parameters():
            if weight.requires_grad and "lora_" not in name:
                weight += torch.rand_like(weight)
    after = trained(input_ids=ids[:, 1:]).logits[0, 0], trained.get_input_embeddings()(ids)[0]
    assert (~before[0].isclose(after[0], atol=1e-5)).nonzero().tolist() == [[4]]
    assert (before[1] != after[1]).any(1).tolist() == [True, False]


def installed(folder, **settings):
    model = models.base(adapted(folder, **settings))
    packer = Packer(model.config, True, CPU.device)
    packer.install(model)
    return model, packer


def assert_reads_as_stock(model, packer, folder):
    rows = [np.arange(20, 31), np.arange(20, 25), np.arange(50, 57)]
    inputs, read = packer.collate([Tokens(ids, np.array([len(ids) - 1])) for ids in rows])
    stock = tiny.stock(folder)
    expected = torch.stack([stock(torch.tensor(ids)[None]).logits[0, -1] for ids in rows])
    torch.testing.assert_close(model(**inputs).logits[read], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("llama", {"causal": False}, "is off by"),
        ("llama", {"per_token": ("self_attn.k_proj",)}, "is off by"),
        ("llama", {"per_token": ("self_attn",)}, "Error"),
        ("gpt2", {}, "its layers are not where they were"),
    ],
)
def test_a_fast_path_that_differs_gives_way_to_padding_with_one_notice(model, capsys, kind, change, cause):
    with patch.dict(FAMILIES, {kind: FAMILIES["llama"]._replace(**change)}):
        ours, packer = installed(model(kind))
    (notice,) = capsys.readouterr().out.splitlines()
    assert packer.family is None and cause in notice
    assert_reads_as_stock(ours, packer, model(kind))


def test_a_kernel_that_fails_gives_way_to_blocks(model, capsys):
    with patch.object(varlen, "can_run", lambda *_: True):  # torch has none for a CPU
        ours, packer = installed(model("llama"))
        (notice,) = capsys.readouterr().out.splitlines()
        assert packer.family and not packer.path.varlen and "variable-length" in notice
        assert_reads_as_stock(ours, packer, model("llama"))


@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"quantize": "nf4"}, {"quantize": "int8"}])
def test_rounding_raises_no_alarm(tmp_path, capsys, settings):
    deep = {"num_hidden_layers": 12, "hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.05}
    _, packer = installed(families.save("qwen3", tmp_path, **deep), **settings)
    assert packer.family and not capsys.readouterr().out


def test_arrays_keep_their_order_shapes_and_dtypes_on_their_way_to_a_device():
    arrays = [np.arange(6).reshape(2, 3).T, np.ones(2, np.float32), np.arange(0), np.array(7)]
    copies = []
    with patch.object(torch.Tensor, "to", lambda tensor, *_, **__: copies.append(tensor) or tensor):
        moved = to_device(arrays, torch.device("meta"))
    assert len(copies) == 2
    for tensor, array in zip(moved, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


def test_nf4_layers_take_under_three_tenths_of_their_bf16_bytes_and_are_not_fused(tmp_path):
    folder = families.save("llama", tmp_path, hidden_size=256, intermediate_size=512, head_dim=128)
    model = adapted(folder, quantize="nf4", precision="bf16")
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    held = sum(tensor.nbytes for layer in layers for tensor in layer.base_layer.state_dict().values())
    assert len(layers) == 14 and held < 0.3 * sum(2 * layer.in_features * layer.out_features for layer in layers)
    assert not any(isinstance(layer, lora.FusedLinear) for layer in layers)


def test_on_the_same_batch_int8_gives_stock_pefts_loss(model, adapter):
    ids = torch.arange(20, 60).view(2, -1)
    ours = lora.attach(*load(model("llama"), quantize="int8"), adapters.read_adapter(adapter("llama")))
    bits = T.BitsAndBytesConfig(load_in_8bit=True)
    stock = T.AutoModelForCausalLM.from_pretrained(model("llama"), quantization_config=bits)
    stock = peft.PeftModel.from_pretrained(stock, adapter("llama"))
    plain = tiny.stock(model("llama"), adapter("llama"))
    assert ours(ids, labels=ids).loss == stock(ids, labels=ids).loss != plain(ids, labels=ids).loss


def test_what_trains_fully_is_not_quantised_and_what_cannot_work_is_refused(model):
    base, cfg = load(model("llama"), quantize="nf4", hot_modules=("lora_*", "layers.0.mlp"))
    assert type(base.model.layers[0].mlp.up_proj) is torch.nn.Linear is not type(base.model.layers[1].mlp.up_proj)
    with pytest.raises(UserError, match="layers.1.mlp.gate_proj is to train fully"):
        lora.attach(base, cfg, whole=["model.layers.1.mlp"])
    with pytest.raises(UserError, match="ZeRO-3 can't partition quantised weights"):
        load(model("llama"), quantize="nf4", zero=3)
    with pytest.raises(UserError, match="leave out --full"):
        models.ready(*load(model("llama"), quantize="int8", full=True))


def test_a_revision_is_fetched_and_a_stored_commit_wins_over_its_branch(model, tmp_path):
    def fetched(**settings):
        source = models.fetch(Config(model=hub.REPO, **settings), CPU)
        return source.commit, source.config.model_type

    with hub.serving({OLD: model("llama"), NEW: model("qwen3")}, {"main": NEW, "v1": OLD}, tmp_path):
        assert fetched() == (NEW, "qwen3")
        assert fetched(revision="v1") == fetched(revision="main", commit=OLD) == (OLD, "llama")
        with pytest.raises(UserError, match="has no revision v2"):
            fetched(revision="v2")
        for name, cause in {"makers/typo": "no such model: check the name", "makers/gated": "it is gated"}.items():
            with pytest.raises(UserError, match=cause):
                models.fetch(Config(model=name), CPU)
    with pytest.raises(UserError, match="--revision is for a model on the hub"):
        load(model("llama"), revision="v1")


def test_a_missing_network_is_named(tmp_path):
    with socket.socket() as deaf:  # holds a port, and never listens on it
        deaf.bind(("127.0.0.1", 0))
        with (
            hub.client_of(f"http://127.0.0.1:{deaf.getsockname()[1]}", tmp_path),
            pytest.raises(UserError, match="the hub can't be reached.*check the network"),
        ):
            models.fetch(Config(model=hub.REPO), CPU)
