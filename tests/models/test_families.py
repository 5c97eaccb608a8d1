"""Family by family, one step of a recipe has the loss and the gradients of the stock model under stock PEFT."""

import contextlib
import io
import traceback
from types import SimpleNamespace
from unittest.mock import patch

from engine import cli, distributed, files, models, state, zero
from engine.config.ds_config import deepspeed_config
from engine.errors import UserError
from engine.models import lora
from engine.packing import FAMILIES, Packer, trial
from engine.rerank import Reranker
from recipes.lora_sft import Config

import deepspeed
import families
import hub
import peft
import pytest
import reference
import rig
import tiny
import torch
import transformers as T

pytestmark = pytest.mark.slow

GROUPS, CHATS = tiny.groups(3), tiny.chats(3)
TOKENS = torch.tensor([[4, 20, 30, 4, 21]])
CAUSAL = [*families.DECODERS, *families.WITH_TOWERS]
CASES = [(kind, "rerank") for kind in (*CAUSAL, *families.ENCODERS)] + [(kind, "sft") for kind in CAUSAL]


def options(kind, task, folder, **more):
    base = folder / kind
    if not base.exists():
        families.save(kind, base)
    common = rig.GRADIENTS | {"model": base, "lora_rank": 2, "out": folder / files.digest(kind, task, repr(more))[:12]}
    if task == "sft":
        return common | {"recipe": "lora_sft", "train": tiny.write(folder / "chats.jsonl", CHATS)} | more
    template = tiny.TEMPLATE if kind in CAUSAL else None
    return common | {"train": tiny.write(folder / "groups.jsonl", GROUPS), "template": template} | more


def _each(many):
    """One family's traceback is its own result, and no reason to lose the others'."""
    outcomes = []
    for case in many:
        rig.forget_the_last_launch()
        try:
            outcomes.append(rig.scenario(**case))
        except Exception:
            outcomes.append(SimpleNamespace(error=traceback.format_exc(-5)))
    return outcomes


@pytest.fixture(scope="module")
def swept(request, tmp_path_factory):
    """The options and the outcome of each selected case, from one launch."""
    folder = tmp_path_factory.mktemp("families")
    tests = [item for item in request.session.items if "swept" in item.fixturenames]
    chosen = [(test.callspec.params["kind"], test.callspec.params["task"]) for test in tests]
    many = [options(kind, task, folder) for kind, task in chosen]
    return dict(zip(chosen, zip(many, rig.on_ranks(1, _each, many, seconds=900)[0], strict=True), strict=True))


def without_repacking(model):
    """On a CPU with bf16, bitsandbytes would evaluate through a kernel that is for large layers and has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def assert_as_stock(case, outcome, tolerance=1e-4, **loading):
    assert not outcome.error, outcome.error
    base = case["model"]
    auto = T.AutoModelForSequenceClassification if base.name in families.ENCODERS else T.AutoModelForCausalLM
    model = without_repacking(auto.from_pretrained(base, dtype=torch.float32, **loading))
    model.config.use_cache = False  # RWKV writes to its cache in place
    model = peft.PeftModel.from_pretrained(model, outcome.out / "first", is_trainable=True).eval()
    if case.get("recipe") == "lora_sft":
        loss = reference.chat_loss(model, T.AutoTokenizer.from_pretrained(base), CHATS)
    else:
        loss = reference.ranking_loss(reference.scorer(model, base), GROUPS)
    assert rig.history(outcome.out)[0]["loss"] == pytest.approx(loss.item(), rel=tolerance), case
    expected = reference.gradients(model, loss)
    rig.assert_close(rig.gradients(outcome.out), expected, tolerance, case)
    return expected


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_a_step_equals_the_stock_models(swept, kind, task):
    case, outcome = swept[kind, task]
    gradients = assert_as_stock(case, outcome)
    idle = [name for name, gradient in gradients.items() if "lora_B" in name and not gradient.any()]
    assert not idle, "LoRA is on layers that text never reaches"
    model_type = T.AutoConfig.from_pretrained(case["model"]).get_text_config().model_type
    assert ("padded" not in outcome.output) == (model_type in FAMILIES), outcome.output
    has_experts = kind in ("mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "jamba")
    assert ("does not reach this model's experts" in outcome.output) == has_experts


def test_experts_recurrences_and_towers_at_zero_3(tmp_path):
    """With one short row a micro-batch, the two ranks' tokens go to different experts."""
    cases = [
        ("qwen2_moe", "sft", {}),
        ("mixtral", "rerank", {"lora_targets": ("*", "experts")}),
        ("qwen3_moe", "sft", {"lora_targets": ("experts",), "grad_checkpoint": True}),
        ("gpt_oss", "sft", {"lora_targets": ("*", "experts"), "zero": 2}),
        ("mamba", "rerank", {}),
        ("gemma4", "sft", {}),
        ("modernbert", "rerank", {}),
    ]
    many = [options(kind, task, tmp_path, **{"zero": 3, "micro_tokens": 24} | more) for kind, task, more in cases]
    for case, outcome in zip(many, rig.on_ranks(2, _each, many)[0], strict=True):
        gradients = assert_as_stock(case, outcome)
        assert any(".experts." in name for name in gradients) == ("lora_targets" in case)
        assert "packed rows change" not in outcome.output


class _Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(2, 1, bias=False) for _ in range(3))
        for expert in self.experts:
            torch.nn.init.zeros_(expert.weight)

    def forward(self, x):
        return self.experts[int(x[0] < 0)](x)


def _separate_experts(world, stage):
    """Each rank calls an expert of its own. Returns the weights after a step of SGD, or the refusal."""
    cfg = Config(precision="fp32", zero=stage, clip=0)
    try:
        model = models.ready(torch.nn.Sequential(_Experts()), cfg)
    except UserError as error:
        return str(error)
    config = deepspeed_config(cfg, model) | {"zero_allow_untested_optimizer": True}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)
    engine.backward(engine(torch.tensor([-2.0, 4.0] if world.rank else [6.0, 8.0])).sum())
    engine.step()
    return [weight[0].tolist() for weight in state.gather(zero.weight_shards(dict(model.named_parameters()))).values()]


def _notices_and_tokens(bare, bases):
    world = distributed.start()

    def load(folder, auto, *labels):
        cfg = Config(model=str(folder), precision="fp32", zero=3, lr=1e-3)
        return models.load(models.fetch(cfg, world), cfg, auto, labels), cfg

    with contextlib.redirect_stdout(io.StringIO()) as output:
        model, _ = load(bare, T.AutoModelForSequenceClassification, "relevant")
        packer = Packer(model.config, True, world.device, world)
        with patch.object(trial, "disagreement", lambda *_: "only on the last rank" if world.rank else None):
            packer.install(model)

    losses = []
    for base in bases:
        model, cfg = load(base, T.AutoModelForCausalLM)
        model = models.ready(lora.attach(model, cfg, tokens=[4]), cfg)
        adamw = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=deepspeed_config(cfg, model))
        loss = engine(input_ids=TOKENS, labels=TOKENS).loss
        engine.backward(loss)
        engine.step()
        rows = {key: t.numpy() for key, t in state.gather_adapter(model).items() if "trainable_tokens" in key}
        losses.append((loss.item(), rows))
        engine.destroy()
    return output.getvalue(), packer.family, losses, [_separate_experts(world, stage) for stage in (2, 3)]


def test_notices_fall_back_trainable_tokens_and_separate_experts_at_zero_3(model):
    bases = [model("llama"), model("qwen3")]
    first, second = rig.on_ranks(2, _notices_and_tokens, model("bert-bare"), bases)
    output, family, trained, (refusal, experts) = first
    assert "only with --zero 3 or 0" in refusal and experts == [[-3, -4], [1, -2], [0, 0]]
    assert "cls.predictions" in output and "bert.pooler.dense, classifier" in output
    assert family is None and second[1] is None and "only on the last rank" in output
    for base, (loss, rows), count in zip(bases, trained, (1, 2), strict=True):
        stock = tiny.stock(base)
        assert loss == pytest.approx(stock(TOKENS, labels=TOKENS).loss.item(), rel=1e-5)
        assert len(rows) == count
        for key, row in rows.items():  # Adam's first step moves each value by the rate
            start = (stock.lm_head if "lm_head" in key else stock.model.embed_tokens).weight[4].detach()
            assert abs(row[0] - start.numpy()) == pytest.approx(0.01, rel=0.01)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def test_qlora_equals_stock_peft_on_the_same_base_and_resumes(tmp_path):
    # An 8-bit layer picks outliers by the batch, and the reference takes a row at a time. This base has none.
    families.save("mistral", tmp_path / "mistral", initializer_range=0.05)
    cases = [("llama", "sft", "nf4", 1), ("qwen3", "rerank", "nf4", 2), ("mistral", "sft", "int8", 2)]
    cases += [("bert", "rerank", "nf4", 1)]
    many = [options(kind, task, tmp_path, quantize=bits, zero=stage, lr=0.05) for kind, task, bits, stage in cases]
    longer = {"max_steps": 4, "batch_size": 2, "precision": "bf16", "zero": 2, "grad_checkpoint": True}
    runs = []
    for bits in ("nf4", "int8"):
        unbroken = options("llama", "sft", tmp_path, quantize=bits, **longer)
        broken = unbroken | {"out": tmp_path / f"broken-{bits}"}
        runs += [unbroken, broken | {"stop_at": 2}, broken]
    outcomes = rig.on_ranks(2, _each, many + runs)[0]
    for case, outcome in zip(many, outcomes, strict=False):
        spared = {"llm_int8_skip_modules": ["lm_head", "classifier", "bert.pooler"]}
        bits = T.BitsAndBytesConfig(**spared, **NF4 if case["quantize"] == "nf4" else {"load_in_8bit": True})
        one_step = 1 / 127  # a last-digit difference can round an activation to the next 8-bit value
        assert_as_stock(case, outcome, 1e-4 if case["quantize"] == "nf4" else one_step, quantization_config=bits)
    for at in (len(many), len(many) + 3):
        unbroken, stopped, resumed = outcomes[at : at + 3]
        assert not unbroken.error and stopped.error and "resuming at step 2" in resumed.output, unbroken.error
        rig.assert_same_run(resumed.out, unbroken.out)

    checkpoint, base = outcomes[1].out / "last", many[1]["model"]
    stock = T.AutoModelForCausalLM.from_pretrained(base, quantization_config=T.BitsAndBytesConfig(**NF4))
    stock = peft.PeftModel.from_pretrained(without_repacking(stock), checkpoint)
    expected = reference.scorer(stock, base)("a cat", "the sun").item()
    for at in (1, 2, 3):
        cli.main(["export", str(outcomes[at].out / "last"), "--out", str(tmp_path / f"export-{at}")])
        assert "quantised" in (tmp_path / f"export-{at}/README.md").read_text()
    for folder in (checkpoint, tmp_path / "export-1"):
        assert Reranker(folder).score("a cat", ["the sun"]) == pytest.approx([expected], abs=1e-4)


def _moved_branch(folder, old, new):
    """Stop a run on a hub model, move its branch, and give the same command again."""
    case = options("llama", "rerank", folder, revision="main", max_steps=2) | {"model": hub.REPO}
    branches = {"main": "a" * 40}
    with hub.serving({"a" * 40: old, "b" * 40: new}, branches, folder / "cache"):
        rig.scenario(**case, stop_at=1)
        branches["main"] = "b" * 40
        resumed = rig.scenario(**case)
        cli.main(["export", str(resumed.out / "last"), "--out", str(folder / "export")])
        return resumed, Reranker(resumed.out / "last").source.commit


def test_resuming_scoring_and_export_use_the_stored_commit(model, tmp_path):
    ((resumed, scored_on),) = rig.on_ranks(1, _moved_branch, tmp_path, model("llama"), model("qwen3"))
    assert not resumed.error and "resuming at step 1" in resumed.output
    assert scored_on == peft.PeftConfig.from_pretrained(resumed.out / "last").revision == "a" * 40
    assert T.AutoConfig.from_pretrained(tmp_path / "export").model_type == "llama"
