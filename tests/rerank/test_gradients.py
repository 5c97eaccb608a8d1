"""The real recipe's gradient is the reference's, on any layout and on every fast path."""

import contextlib
import functools
import weakref
from unittest.mock import patch

from engine import optim, state, zero
from engine.config import Options
from engine.config.ds_config import deepspeed_config
from engine.rerank import scorers
from recipes import lora_rerank

import deepspeed
import pytest
import reference
import rig
import tiny
import torch


@functools.cache
def references_step(base, adapter, count, loss):
    return reference.reranking(base, adapter, tiny.groups(count), loss)


@pytest.fixture
def check(model, adapter, tmp_path):
    def run(ranks, cases, count=5, tolerance=1e-5):  # five groups have every size, and are uneven on 2 or 3 ranks
        many = []
        data = tiny.write(tmp_path / f"{count}.jsonl", tiny.groups(count))
        for at, (kind, options) in enumerate(cases):
            start = {} if options.get("full") else {"init_from": adapter(kind)}
            template = tiny.TEMPLATE if kind in tiny.DECODERS else None
            paths = {"model": model(kind), "train": data, "out": tmp_path / f"{count}-{at}"}
            many.append(rig.GRADIENTS | paths | start | {"template": template} | options)
        outcomes = rig.launch(ranks, *many)
        for options, outcome in zip(many, outcomes, strict=True):
            loss, expected = references_step(
                options["model"], options.get("init_from"), count, options.get("loss", "softmax")
            )
            rig.assert_close(rig.gradients(outcome.out), expected, tolerance, options)
            logged, norm = rig.history(outcome.out)[0], float(torch.nn.utils.get_total_norm(expected.values()))
            assert logged["loss"] == pytest.approx(loss, rel=tolerance * 3)
            assert logged["grad_norm"] == pytest.approx(norm, rel=tolerance * 3), options
        return outcomes

    return run


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_any_ranks_stage_budget_and_checkpointing(check, ranks):
    # 24 tokens split every group, 70 hold about one, and 4096 hold them all.
    layouts = [(stage, budget) for stage in range(4) for budget in (24, 70, 4096)]
    cases = [
        (
            ("bert", "llama")[(at + ranks) // 2 % 2],
            {"zero": stage, "micro_tokens": budget, "grad_checkpoint": (at + ranks) % 2 == 0},
        )
        for at, (stage, budget) in enumerate(layouts)
    ]
    check(ranks, cases)


@pytest.mark.parametrize("count", [1, 3])
def test_filler_on_an_idle_rank_has_no_weight(check, count):
    check(
        2,
        [("bert", {"zero": stage, "micro_tokens": 16, "loss": loss}) for stage, loss in ((2, "softmax"), (3, "bce"))],
        count,
    )


def test_pointwise_loss_offload_full_training_and_the_plain_path(check):
    cases = [("llama", {"zero": stage, "offload": True, "micro_tokens": 70}) for stage in (1, 2, 3)]
    cases += [
        (kind, {"zero": stage, "full": True, "micro_tokens": 70})
        for kind, stage in (("bert", 2), ("llama", 3), ("bert", 3))
    ]
    cases += [
        ("llama", {"zero": 3, "full": True, "grad_checkpoint": True}),
        ("bert", {"loss": "bce", "micro_tokens": 24}),
    ]
    check(2, cases + [(kind, {"zero": 3, "fast": False, "micro_tokens": 70}) for kind in ("bert", "llama")])


@pytest.mark.slow
def test_every_family_at_stage_3_and_one_notice_where_there_is_no_fast_path(check):
    kinds = tiny.ENCODERS + tiny.DECODERS
    outcomes = check(
        2,
        [(kind, {"zero": 3, "micro_tokens": 128, "grad_checkpoint": at % 2 == 0}) for at, kind in enumerate(kinds)],
        tolerance=1e-4,
    )
    notices = {
        kind: outcome.output.count("no padding-free path") for kind, outcome in zip(kinds, outcomes, strict=True)
    }
    assert notices == dict.fromkeys(kinds, 0) | dict.fromkeys(("deberta-v2", "distilbert", "gemma2", "gpt2"), 1)


def test_bf16(check):
    cases = [("llama", {"zero": stage, "precision": "bf16", "micro_tokens": 70}) for stage in range(4)]
    check(2, [*cases, ("llama", {"zero": 2, "precision": "bf16", "offload": True, "micro_tokens": 70})], tolerance=0.08)


@contextlib.contextmanager
def scores_of_each_pass():
    seen, forward = {True: [], False: []}, scorers.CrossEncoder.forward

    def watched(self, **inputs):
        scores = forward(self, **inputs)
        seen[torch.is_grad_enabled()].append((scores.tolist(), inputs["tokens"]["input_ids"].numel()))
        return scores

    with patch.object(scorers.CrossEncoder, "forward", watched), rig.no_probe():
        yield seen


def test_a_split_group_stays_within_the_budget_and_keeps_its_dropout(model, tmp_path):
    data = tiny.write(
        tmp_path / "rows", [{"query": "cat", "pos": ["cat dog"], "neg": [f"{word} a the" for word in tiny.WORDS]}]
    )
    options = {"model": model("bert"), "train": data, "out": tmp_path / "run", "dropout": 0.3, "group_size": 21}
    (outcome,) = rig.launch(1, options | {"micro_tokens": 20, "patches": scores_of_each_pass})
    assert len(outcome.seen[True]) > 5 and max(tokens for _, tokens in outcome.seen[True]) <= 20
    assert outcome.seen[True] == outcome.seen[False]


def _long_scores_around_initialize(folder, stage):
    from engine import distributed, models
    from engine.config import flags, resolve
    from engine.config.ds_config import deepspeed_config
    from recipes import lora_rerank

    import transformers

    world = distributed.start()
    cfg = flags.parse(
        lora_rerank.Config, rig.words({"model": folder, "precision": "bf16", "zero": stage, "full": True})
    )
    source = models.fetch(cfg, world)
    cfg = resolve(cfg, source, world)
    model = models.ready(models.load(source, cfg, transformers.AutoModelForCausalLM), cfg)
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(optim.groups(model, cfg.lr)), config=deepspeed_config(cfg, model)
    )[0]
    ids = torch.arange(250)[None]
    with torch.no_grad():
        before = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(ids).logits
        return torch.equal(engine(ids).logits, before), {str(buffer.dtype) for buffer in model.buffers()}


def _at_stages_0_and_3(folder):
    return [_long_scores_around_initialize(folder, stage) for stage in (0, 3)]


def test_initialize_leaves_bf16_outputs_and_rotary_buffers_alone(model):
    assert rig.on_ranks(2, _at_stages_0_and_3, model("llama")) == [[(True, {"torch.float32"})] * 2] * 2


@contextlib.contextmanager
def out_of_memory_once(where):
    """In the third micro-batch, half-way through the layers."""
    calls, graphs, build = [], [], lora_rerank.build_model

    def fail(*_):
        calls.append(1)
        if len(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def in_training(module, inputs, output):
        assert len(calls) != 3 or graphs[-1]() is None, "the failed call's graph is still held"
        if output.requires_grad:
            output.grad_fn.metadata["witness"] = witness = torch.zeros(1)  # it lives as long as the graph
            graphs.append(weakref.ref(witness))
            fail() if where == "forward" else output.register_hook(fail)

    def built(*args):
        module = build(*args)
        middle = next(child for name, child in module.named_modules() if name.endswith("layer.0.output"))
        middle.register_forward_hook(in_training)
        return module

    with patch.object(lora_rerank, "build_model", built):
        yield


def test_on_one_rank_a_step_that_runs_out_of_memory_is_taken_again_with_the_same_gradient(check):
    layouts = [(0, False), (1, False), (2, False), (3, False), (1, True), (2, True), (3, True)]
    cases = [
        (
            "bert",
            {
                "zero": stage,
                "offload": offload,
                "micro_tokens": 70,
                "patches": functools.partial(out_of_memory_once, where),
            },
        )
        for stage, offload in layouts
        for where in ("forward", "backward")
    ]
    assert all("going on with --micro-tokens 35" in outcome.output for outcome in check(1, cases))


def _summed_gradient(stage, offload):
    """Of 1 and then 64 times 1/256, each of which alone is lost when it is added to 1 in bf16."""
    cfg = Options(zero=stage, offload=offload, precision="bf16", clip=0)
    model = torch.nn.Linear(8, 1, bias=False, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.0, 0.9))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(cfg, model))[0]
    zero.adopt(engine)
    for sizes in ([3, 3], [1, *[1 / 256] * 64]):
        for size in sizes:
            engine.backward(engine(torch.full((1, 8), size, dtype=torch.bfloat16)).sum(), scale_wrt_gas=False)
        engine.step()
    return state.gather(zero.live_state(engine)).get("exp_avg/weight", torch.zeros(1)).unique().tolist()


def _summed_gradients():
    return [_summed_gradient(stage, offload) for stage in range(4) for offload in {False, stage > 0}]


def test_many_micro_batches_are_summed_in_fp32():
    assert rig.on_ranks(2, _summed_gradients)[0] == [[1.25]] * 7
