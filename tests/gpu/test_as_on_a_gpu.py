"""Faults that show only on a GPU, and the start-up check that is there to catch the rest."""

import contextlib
import copy
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

from engine import batches, cli, distributed, models
from engine.config import defaults
from engine.models import generation, lora, quantize
from engine.packing import Packer, Tokens, blocks, varlen
from engine.rerank import Reranker
from recipes import lora_sft

import families
import gpu
import numpy as np
import peft
import pytest
import reference
import rig
import tiny
import torch
import torch.distributed as dist
import transformers as T

CPU = distributed.alone("cpu")


def installed(model):
    packer = Packer(model.config, True, CPU.device)
    packer.install(model)
    return packer


@pytest.mark.parametrize("kind", ["llama", "bert", "modernbert", "modernbert-mean"])
def test_two_recomputed_calls_before_one_backward_on_another_thread(kind):
    stock, ours = tiny.build(kind).eval(), tiny.build(kind)
    packer = installed(ours)
    models.ready(ours, lora_sft.Config(precision="fp32", dropout=0.0, grad_checkpoint=True)).train()
    calls = [[np.arange(20, 31), np.arange(40, 45)], [np.arange(50, 54), np.arange(60, 72)]]  # equally many tokens
    at = -1 if kind == "llama" else 0
    found = expected = 0
    for rows in calls:
        inputs, _ = packer.collate([Tokens(ids, np.arange(len(ids))[[at]]) for ids in rows])
        found += ours(**inputs).logits.square().sum()
        expected += sum(stock(torch.tensor(ids)[None]).logits[0, at].square().sum() for ids in rows)
    gpu.on_another_thread(found.backward)
    expected.backward()
    found, expected = ({name: p.grad for name, p in each.named_parameters()} for each in (ours, stock))
    rig.assert_close(found, expected, 1e-4)


def test_a_recipe_trains_through_the_flash_kernel_with_recomputation(model, adapter, tmp_path):
    rows = tiny.groups(5)
    options = rig.GRADIENTS | {"train": tiny.write(tmp_path / "rows", rows), "loss": "bce", "grad_checkpoint": True}
    options |= {"model": model("mistral"), "init_from": adapter("mistral"), "template": tiny.TEMPLATE, "zero": 3}
    (outcome,) = rig.launch(2, options | {"out": tmp_path / "run", "patches": gpu.flash_kernel})
    _, expected = reference.reranking(options["model"], options["init_from"], rows, "bce")
    rig.assert_close(rig.gradients(outcome.out), expected, 1e-4)
    assert "does not suit" not in outcome.output and "padded" not in outcome.output


def test_no_load_fetches_kernels_from_the_hub(model, adapter, tmp_path, monkeypatch):
    checkpoint = adapter("llama")
    with gpu.hub_kernels() as fetched:
        monkeypatch.delenv("USE_HUB_KERNELS")
        T.AutoModel.from_pretrained(model("bert"))
        assert fetched.pop() == "BertModel"  # what transformers does when it is left alone
        Reranker(model("bert"))
        monkeypatch.delenv("USE_HUB_KERNELS")
        cli.main(["export", str(checkpoint), "--out", str(tmp_path / "export")])
    assert not fetched


def test_after_an_evaluation_each_module_is_told_its_own_mode():
    class Noting(torch.nn.Linear):
        def train(self, mode=True):
            self.told = mode
            return super().train(mode)

    model = torch.nn.Sequential(Noting(1, 1), Noting(1, 1)).train()
    model[1].eval()
    with batches.prediction.evaluating(model):
        assert not model[0].told and not torch.backends.cuda.cudnn_sdp_enabled()
    assert [(part.training, part.told) for part in model] == [(True, True), (False, False)]


@contextlib.contextmanager
def window_off_by_one():
    attend = blocks.Blocks.attend
    with patch.object(blocks.Blocks, "attend", lambda *a: attend(*a[:5], a[5] and a[5] + 1, a[6])):
        yield


@contextlib.contextmanager
def keys_without_gradient():
    attend = blocks.Blocks.attend
    with patch.object(blocks.Blocks, "attend", lambda self, q, k, *more: attend(self, q, k.detach(), *more)):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [window_off_by_one, keys_without_gradient, contextlib.nullcontext])
def test_the_start_up_check_sees_a_wrong_window_and_a_wrong_gradient(fault, dtype):
    with fault():
        packer = installed(families.build("mistral", sliding_window=150).to(dtype))
    assert (packer.family is None) == (fault is not contextlib.nullcontext)


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert", "modernbert"])
def test_a_packed_model_takes_ordinary_calls_and_can_be_copied(kind):
    stock, ours = tiny.build(kind).eval(), tiny.build(kind).eval()
    installed(ours)
    ids = torch.tensor([[*range(20, 32)], [*range(40, 47), *[0] * 5]])
    for each in (ours, copy.deepcopy(ours)):
        torch.testing.assert_close(each(ids, attention_mask=ids > 0).logits, stock(ids, attention_mask=ids > 0).logits)
        if each.can_generate():
            assert each.generate(ids[:1], max_new_tokens=8).equal(stock.generate(ids[:1], max_new_tokens=8))


def test_decoding_reads_a_value_back_only_every_few_tokens():
    ours = tiny.build("llama").eval()
    installed(ours)
    ours.generation_config.eos_token_id = None
    with torch.profiler.profile() as profile:
        generation.sample(ours, [[20, 21, 22], [30, 31]], 32)
    reads = [event for event in profile.events() if event.name in ("aten::item", "aten::nonzero")]
    assert 0 < len(reads) <= 32 / 3


def test_a_hook_on_the_last_layer_sees_every_position():
    stock, ours = tiny.build("llama"), tiny.build("llama")
    packer, seen = installed(ours), []
    for each in (ours, stock):
        each.model.layers[-1].register_forward_hook(lambda _, args, out: seen.append(out))
    ours(**packer.collate([Tokens(np.arange(20, 30), np.array([9]))])[0])
    stock(torch.arange(20, 30)[None])
    torch.testing.assert_close(*seen)


def _timeouts(minutes):
    distributed.start(lora_sft.Config(stall_minutes=minutes))
    groups = dist.group.WORLD, dist.new_group()  # DeepSpeed makes one of its own, later
    return [group._get_backend(distributed.start().device).options._timeout for group in groups]


def test_a_collective_waits_longer_than_the_stall_watch():
    (timeouts,) = rig.on_ranks(1, _timeouts, 90)
    assert timeouts == [timedelta(minutes=100)] * 2


def test_a_quantised_model_leaves_the_device_before_it_is_dequantised(model):
    cfg = lora_sft.Config(model=str(model("llama")), precision="fp32", quantize="nf4")
    adapted = lora.attach(models.load(models.fetch(cfg, CPU), cfg, T.AutoModelForCausalLM), cfg)
    moved = {}

    def move(each, device):
        moved[device.type] = quantize.quantized_layers(each)
        return each

    with patch.object(quantize, "move", move):
        plain = lora.dequantized(adapted)
    assert moved["cpu"] and not quantize.quantized_layers(plain) and isinstance(plain, peft.PeftModel)


def test_an_8_bit_layer_moves_with_its_scales_before_its_first_call(model):
    cfg = lora_sft.Config(model=str(model("llama")), precision="fp32", quantize="int8")
    loaded = models.load(models.fetch(cfg, CPU), cfg, T.AutoModelForCausalLM)
    with patch.object(torch.nn.Module, "_apply", lambda module, _: module):  # 8-bit parameters can't be on meta
        layer = quantize.move(loaded, torch.device("meta")).model.layers[0].mlp.up_proj
    assert layer.state.CB.is_meta and layer.state.SCB.is_meta and layer.weight.CB is None


@pytest.mark.parametrize(
    ("kind", "flags", "examples", "compiles"),
    [
        ("llama", {}, 10**7, True),
        ("llama", {}, 1000, False),
        ("llama", {"compile": False}, 10**7, False),
        ("llama", {"quantize": "int8"}, 10**7, False),
        ("gpt2", {}, 10**7, False),
    ],
)
def test_on_cuda_a_long_run_is_compiled_and_says_so(model, capsys, kind, flags, examples, compiles):
    cfg = lora_sft.Config(model=str(model(kind)), precision="bf16", **flags)
    source = models.fetch(cfg, CPU)
    card = type("Card", (), {"total_memory": 80e9})
    with patch.object(torch.cuda, "get_device_properties", lambda _: card), patch.object(varlen, "can_run"):
        on_cuda = defaults.resolve(cfg, source, replace(CPU, device=torch.device("cuda")), examples=examples)
    assert on_cuda.compile == compiles == ("--no-compile" in capsys.readouterr().out)
    assert not defaults.resolve(cfg, source, CPU, examples=examples).compile
