"""Family by family, one step of a recipe has the loss and the gradients of the stock model under stock PEFT."""

import traceback
from types import SimpleNamespace

from engine import log
from engine.packing import FAMILIES

import families
import peft
import pytest
import reference
import rig
import tiny
import torch
import transformers as T

pytestmark = pytest.mark.slow

GROUPS, CHATS = tiny.groups(3), tiny.chats(3)
CAUSAL = [*families.DECODERS, *families.WITH_TOWERS]
CASES = [(kind, "rerank") for kind in (*CAUSAL, *families.ENCODERS)] + [(kind, "sft") for kind in CAUSAL]


def options(kind, task, folder, **more):
    base = folder / kind
    if not base.exists():
        families.save(kind, base)
    common = rig.GRADIENTS | {"model": base, "lora_rank": 2, "out": folder / "-".join([kind, task, *map(str, more)])}
    if task == "sft":
        return common | {"recipe": "lora_sft", "train": tiny.write(folder / "chats.jsonl", CHATS)} | more
    template = tiny.TEMPLATE if kind in CAUSAL else None
    return common | {"train": tiny.write(folder / "groups.jsonl", GROUPS), "template": template} | more


def _each(many):
    """One family's traceback is its own result, and no reason to lose the others'."""
    outcomes = []
    for case in many:
        log.warn_once.cache_clear()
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


def assert_as_stock(case, outcome, tolerance=1e-4, **loading):
    assert not outcome.error, outcome.error
    base = case["model"]
    auto = T.AutoModelForSequenceClassification if base.name in families.ENCODERS else T.AutoModelForCausalLM
    model = auto.from_pretrained(base, dtype=torch.float32, **loading)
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
