"""--compile: the reference's gradients, one graph a layer, and no new graph for a new shape."""

import contextlib
import functools
import os
import shutil
from unittest.mock import patch

from engine import distributed, models
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.packing import Packer, Tokens
from engine.rerank import scorers
from recipes import lora_rerank, lora_sft

import deepspeed
import families
import gpu
import numpy as np
import pytest
import reference
import rig
import tiny
import torch
import transformers
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.compilers import nop
from torch.multiprocessing.reductions import StorageWeakRef

from tests.rerank.test_gradients import scores_of_each_pass

pytestmark = pytest.mark.slow

CPU = distributed.alone("cpu")


@contextlib.contextmanager
def compiling(backend=None):
    """Gives each training call's tokens, and the graphs that there were after it."""
    seen, collate = [], scorers.Scorer.collate

    def watched(self, batch):
        inputs = collate(self, batch)
        seen.append((inputs["tokens"]["input_ids"].numel(), counters["stats"]["unique_graphs"]))
        return inputs

    torch.compiler.reset()
    counters.clear()
    with (
        patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"),
        patch.object(scorers.Scorer, "collate", watched),
        torch.compiler.set_stance(force_backend=backend),
    ):
        yield seen


def check(ranks, model, adapter, tmp_path, backend, *cases):
    rows = tiny.groups(9)
    shared = rig.GRADIENTS | {"train": tiny.write(tmp_path / "rows", rows), "compile": True, "loss": "bce"}
    many = [
        shared
        | {"model": model(kind), "init_from": adapter(kind), "out": tmp_path / str(at), "micro_tokens": 70}
        | {"template": tiny.TEMPLATE if kind in tiny.DECODERS else None}
        | {"patches": functools.partial(compiling, backend)}
        | more
        for at, (kind, more) in enumerate(cases)
    ]
    for options, outcome in zip(many, rig.launch(ranks, *many), strict=True):
        _, expected = reference.reranking(options["model"], options["init_from"], rows, "bce")
        rig.assert_close(rig.gradients(outcome.out), expected, 1e-4, options)
        sizes, graphs = zip(*outcome.seen, strict=True)
        assert len(set(sizes[:-1])) > 1
        assert 0 < graphs[1] == graphs[-1] and "eagerly" not in outcome.output


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_with_the_real_compiler(model, adapter, tmp_path):
    check(1, model, adapter, tmp_path, None, ("llama", {}))


@contextlib.contextmanager
def compiled_passes():
    with compiling(), scores_of_each_pass() as seen:
        yield seen


@pytest.mark.skipif(not shutil.which("g++"), reason="no compiler")
def test_both_passes_over_a_split_group_draw_the_same_dropout(model, tmp_path):
    row = {"query": "cat", "pos": ["cat dog"], "neg": [f"{word} a the" for word in tiny.WORDS[:7]]}
    options = {"model": model("bert"), "train": tiny.write(tmp_path / "rows", [row]), "out": tmp_path / "run"}
    options |= {"dropout": 0.3, "micro_tokens": 20, "epochs": 2, "compile": True, "patches": compiled_passes}
    (outcome,) = rig.launch(1, options)
    first, second = ([score for scores, _ in outcome.seen[graph] for score in scores] for graph in (False, True))
    assert len(first) == 16 and first == pytest.approx(second, abs=1e-5)


def test_on_two_ranks_at_each_stage_and_with_recomputed_layers(model, adapter, tmp_path):
    small = {"micro_tokens": 40}
    cases = [("bert", {"zero": 2} | small), ("llama", {"zero": 1, "grad_checkpoint": True} | small)]
    cases += [("llama", {"zero": 3} | small), ("modernbert", {"zero": 3, "grad_checkpoint": True} | small)]
    check(2, model, adapter, tmp_path, "aot_eager", *cases)


def prepared(folder, **flags):
    cfg = lora_sft.Config(model=str(folder), precision="fp32", lora_rank=2, **flags)
    source = models.fetch(cfg, CPU)
    base = models.load(source, cfg, transformers.AutoModel)
    adapted = lora.attach(base, cfg)
    torch.manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.2)
    packer = Packer(source.config, True, CPU.device)
    packer.install(base)
    return models.ready(adapted, cfg).train(), packer


def gradients(model, packer, lengths, shared=0):
    rows = [np.r_[20 : 20 + shared, 40 + at : 40 + at + length] for at, length in enumerate(lengths)]
    inputs, read = packer.collate([Tokens(ids, np.array([len(ids) - 1])) for ids in rows])
    states = model(**inputs).last_hidden_state[read]
    trained = {
        name: weight for name, weight in model.named_parameters() if weight.requires_grad and "pooler" not in name
    }
    loss = (states * torch.arange(states.shape[1])).sum()
    return dict(zip(trained, gpu.on_another_thread(torch.autograd.grad, loss, list(trained.values())), strict=True))


CASES = {
    "windows": ("qwen2", {}, 2),  # and so two kinds of layer
    "encoder": ("bert", {}, 1),
    "recomputed": ("qwen3", {"grad_checkpoint": True}, 1),
    "DoRA": ("llama", {"lora_dora": True}, 1),
    "QLoRA": ("llama", {"quantize": "nf4"}, 1),
    "full": ("llama", {"full": True}, 1),
}


@pytest.mark.parametrize(("case", "flash"), [*((case, False) for case in CASES), ("windows", True), ("encoder", True)])
def test_a_layer_is_one_graph_for_any_number_of_tokens(case, flash, tmp_path):
    kind, flags, kinds_of_layer = CASES[case]
    folder = families.save(kind, tmp_path, **({"num_hidden_layers": 3} if kind != "qwen2" else {}))
    with compiling("aot_eager"), gpu.flash_kernel() if flash else contextlib.nullcontext():
        eager = prepared(folder, dropout=0.0, **flags)
        ours = prepared(folder, dropout=0.0, compile=True, **flags)
        assert ours[1].path.varlen == flash
        for lengths, shared in (([2], 0), ([5, 5], 0), ([16, 16, 16], 0), ([3, 90, 7, 1], 6), ([1] * 40, 1)):
            rig.assert_close(gradients(*ours, lengths, shared), gradients(*eager, lengths, shared), 1e-4, lengths)
        assert not counters["graph_break"] and counters["stats"]["unique_graphs"] == kinds_of_layer


def test_a_hook_that_is_added_to_a_compiled_layer_fires(model):
    with compiling("aot_eager"):
        eager, ours = prepared(model("llama")), prepared(model("llama"), compile=True)
        before = gradients(*ours, [5, 3])
        for each, _ in (eager, ours):
            each.layers[0].mlp.up_proj.lora_B.default.register_forward_hook(lambda _, args, out: out * 0.1)
        after = gradients(*ours, [5, 3])
        rig.assert_close(after, gradients(*eager, [5, 3]), 1e-4)
        assert not all(after[name].allclose(before[name], rtol=0.01) for name in after)


def wrong_backend(graph, _):
    return lambda *inputs: [out + 0.3 for out in graph(*inputs)]


def test_compiled_layers_that_differ_give_way_to_eager_ones(model, capsys):
    with compiling(wrong_backend):
        eager, ours = prepared(model("llama")), prepared(model("llama"), compile=True)
        rig.assert_close(gradients(*ours, [5, 3]), gradients(*eager, [5, 3]), 0)
    assert "the layers run eagerly" in capsys.readouterr().out


def failing_backward_with_dropout(graph, inputs):
    def backward(graph, _):
        raise RuntimeError("no kernel")

    has_dropout = any("dropout" in str(node.target) and True in node.args for node in graph.graph.nodes)
    return aot_autograd(fw_compiler=nop, bw_compiler=backward if has_dropout else nop)(graph, inputs)


def test_a_training_graph_whose_backward_does_not_compile_gives_way_too(model, capsys):
    with compiling(failing_backward_with_dropout):
        ours = prepared(model("bert"), compile=True, dropout=0.1)
        assert "the layers run eagerly" in capsys.readouterr().out
        assert any(gradient.any() for gradient in gradients(*ours, [5, 3]).values())


def _misaligned():
    cfg = lora_sft.Config(precision="fp32", zero=1, compile=True)
    module = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Linear(8, 8))  # one number ahead of the matrix
    optimizer = torch.optim.AdamW(module.parameters())
    deepspeed.initialize(model=module, optimizer=optimizer, config=deepspeed_config(cfg, module))
    return [name for name, weight in module.named_parameters() if weight.data_ptr() % 16]


def test_weights_stay_aligned_as_the_compiler_found_them():
    assert rig.on_ranks(1, _misaligned) == [[]]


@contextlib.contextmanager
def no_compiler():
    with compiling(), torch._inductor.config.patch({"cpp.cxx": (None, "/absent/g++"), "force_disable_caches": True}):
        yield


def test_without_a_compiler_the_run_is_eager_and_says_why(model, rows, tmp_path):
    options = {"model": model("bert"), "train": rows[0], "dropout": 0, "batch_size": 4}
    asked = options | {"out": tmp_path / "asked", "compile": True, "patches": no_compiler}
    asked, eager = rig.launch(1, asked, options | {"out": tmp_path / "eager"})
    assert "the layers run eagerly" in asked.output and "compiler" in asked.output
    rig.assert_same_run(asked.out, eager.out)


@contextlib.contextmanager
def gathered_weights_alive():
    """Gives, for each call of the first layer's successor, whether the first layer's gathered weight is still held."""
    seen, build = [], lora_rerank.build_model

    def built(*args):
        module = build(*args)
        first, second = module.base.model.layers
        held = []
        forward = first.forward

        def noting(*args, **kwargs):
            held.append(StorageWeakRef(first.mlp.up_proj.base_layer.weight.untyped_storage()))
            return forward(*args, **kwargs)

        first.forward = noting
        module.register_forward_hook(lambda *_: seen.append(not held[-1].expired()))
        return module

    with compiling("aot_eager"), patch.object(lora_rerank, "build_model", built):
        yield seen


def test_at_stage_3_a_compiled_layer_does_not_keep_its_weights_gathered(model, rows, tmp_path):
    options = {"model": model("llama"), "template": tiny.TEMPLATE, "train": rows[0], "out": tmp_path, "zero": 3}
    (outcome,) = rig.launch(2, options | {"compile": True, "patches": gathered_weights_alive})
    assert outcome.seen and not any(outcome.seen) and "eagerly" not in outcome.output
