"""Each field of PEFT's `LoraConfig` gives stock PEFT's result, or is refused with the cause."""

import dataclasses
import json

from engine import cli, distributed, models, state
from engine.errors import UserError
from engine.models import adapters, lora, lora_fields
from recipes.lora_sft import Config

import peft
import pytest
import reference
import rig
import tiny
import torch
import transformers as T

CPU = distributed.alone("cpu")
CHATS = tiny.chats(3)
LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
NOT_ABOUT_WEIGHTS = {"task_type", "peft_type", "auto_mapping", "peft_version", "inference_mode"}
NOT_ABOUT_WEIGHTS |= {"base_model_name_or_path", "revision"}
SETTINGS = [
    {"r": 2, "lora_alpha": 7, "use_rslora": True, "lora_dropout": 0.1},
    {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"layers.1.mlp.up_proj": 1}, "use_dora": True},
    {"target_modules": r".*\.[qv]_proj", "exclude_modules": ["layers.0.self_attn.q_proj"], "bias": "all"},
    {"target_modules": ["k_proj", "v_proj"], "lora_bias": True},
    {"layers_to_transform": [1], "layers_pattern": "layers", "fan_in_fan_out": True},
    {"target_modules": ["q_proj"], "target_parameters": ["mlp.up_proj.weight"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"trainable_token_indices": [4, 30]},
    {"target_modules": ["embed_tokens", "q_proj"]},
    {"init_lora_weights": "pissa", "use_dora": True, "trainable_token_indices": [30]},
    *({"init_lora_weights": name} for name in ("gaussian", "orthogonal", "nora", "pissa", "olora", "mica")),
]
QUICK = (0, 3, 13)  # the others are slow tests


def base(folder, auto=T.AutoModelForCausalLM, **flags):
    cfg = Config(model=str(folder), precision="fp32", **flags)
    return models.load(models.fetch(cfg, CPU), cfg, auto), cfg


def recipe_with(settings, path):
    """lora_sft.py with these in its `LoraConfig`."""
    text = (rig.ROOT / "recipes/lora_sft.py").read_text()
    (line,) = (line for line in text.splitlines() if "LoraConfig(" in line)
    path.write_text(text.replace(line, f"    config = peft.LoraConfig(**{ {'r': 4} | settings })"))
    return path


def test_every_field_is_either_tried_here_or_refused(model):
    tried = {name for settings in SETTINGS for name in settings}
    assert tried | NOT_ABOUT_WEIGHTS == lora_fields.SUPPORTED
    for field in dataclasses.fields(peft.LoraConfig):
        if field.name not in lora_fields.SUPPORTED | lora_fields.INERT:
            config = peft.LoraConfig()
            setattr(config, field.name, [(0, 1)])
            with pytest.raises(UserError, match=f"sets {field.name}, .*{lora_fields.REFUSED[field.name][:20]}"):
                lora.attach(*base(model("llama")), config=config)


@pytest.mark.parametrize(
    "settings",
    [pytest.param(each, marks=() if at in QUICK else pytest.mark.slow) for at, each in enumerate(SETTINGS)],
    ids=lambda settings: settings.get("init_lora_weights", "") + "-".join(settings),
)
def test_a_field_gives_stock_pefts_adapter_loss_and_merged_model_on_any_layout(settings, model, tmp_path):
    folder = model("qwen2")  # some of its layers have a bias
    data = tiny.write(tmp_path / "rows", CHATS)
    run = {"recipe": recipe_with(settings, tmp_path / "own.py"), "model": folder, "train": data, "dev": data}
    run |= {"max_steps": 2, "lr": 0.02, "warmup_steps": 0, "dropout": 0}
    sharded = run | {"zero": 3, "out": tmp_path / "3"}
    rig.launch(2, run | {"zero": 1, "out": tmp_path / "1"}, sharded | {"stop_at": 1}, sharded)
    losses = [
        [value for row in rig.history(tmp_path / stage) for name, value in row.items() if name.endswith("/loss")]
        for stage in "13"
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3) and losses[0][0] != losses[0][-1]

    config = peft.LoraConfig(**{"r": 4, "target_modules": LINEAR, "task_type": "CAUSAL_LM"} | settings)
    theirs = peft.get_peft_model_state_dict(
        peft.get_peft_model(tiny.stock(folder), config), save_embedding_layers=False
    )
    ours = rig.tensors(tmp_path / "3/last", "adapter*")
    assert {key: t.shape for key, t in ours.items()} == {key: t.shape for key, t in theirs.items()}

    cli.main(["export", str(tmp_path / "3/last"), "--out", str(tmp_path / "merged")])
    for stock in (tiny.stock(folder, tmp_path / "3/last"), tiny.stock(tmp_path / "merged")):
        loss = reference.chat_loss(stock, tiny.tokenizer("llama"), CHATS).item()
        assert loss == pytest.approx(losses[1][-1], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"init_lora_weights": "pissa"}, {"quantize": "nf4"}, "quantised ones can't be"),
        ({"init_lora_weights": "olora"}, {"quantize": "nf4"}, "quantised ones can't be"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "randomised SVD"),
        ({"init_lora_weights": "eva"}, {}, "a pass over the data"),
        ({"init_lora_weights": "corda"}, {}, "data that the adapter does not hold"),
        ({"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}}, {}, "replaces the base weights"),
        ({"init_lora_weights": "later"}, {}, "does not know"),
        ({"lora_bias": True}, {}, "has no bias"),
        ({"modules_to_save": ["nothing"]}, {}, "none of the modules_to_save"),
        ({"target_modules": ["q_proj"]}, {"lora_targets": ("v_proj",)}, "leave out --lora-targets"),
    ],
)
def test_what_could_not_train_or_ship_is_refused(settings, flags, cause, model):
    with pytest.raises(UserError, match=cause):
        lora.attach(*base(model("llama"), **flags), config=peft.LoraConfig(**settings))


def test_a_field_of_a_later_peft_is_refused_unless_it_is_at_its_default(model, tmp_path):
    later = dataclasses.make_dataclass("Later", [("use_magic", int, 3)], bases=(peft.LoraConfig,))
    assert isinstance(lora.attach(*base(model("llama")), config=later()), peft.PeftModel)
    with pytest.raises(UserError, match="sets use_magic"):
        lora.attach(*base(model("llama")), config=later(use_magic=4))

    tiny.save_adapter(model("llama"), tmp_path)
    stored = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(stored | {"use_magic": False}))
    assert adapters.read_adapter(tmp_path).config.r == 3
    (tmp_path / "adapter_config.json").write_text(json.dumps(stored | {"use_magic": True}))
    with pytest.raises(UserError, match="sets use_magic"):
        adapters.read_adapter(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("kind", "precision"), [("gpt2", "fp32"), ("llama", "bf16")])
@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_partitioned_base_is_decomposed_as_stock_peft_does_it(ranks, kind, precision, start, model, tmp_path):
    config = peft.LoraConfig(r=3, init_lora_weights=start, target_modules="all-linear", task_type="CAUSAL_LM")
    stock = peft.get_peft_model(tiny.stock(model(kind)), config).eval()
    for parameter in stock.parameters():
        parameter.data *= 1.5 if parameter.requires_grad else 1
    stock.save_pretrained(tmp_path / "adapter")
    run = {"recipe": "lora_sft", "model": model(kind), "train": tiny.write(tmp_path / "rows", CHATS), "zero": 3}
    run |= rig.GRADIENTS | {"init_from": tmp_path / "adapter", "precision": precision, "out": tmp_path / "run"}
    rig.launch(ranks, run)
    expected = reference.chat_loss(stock, tiny.tokenizer("llama"), CHATS).item()
    assert rig.history(run["out"])[0]["loss"] == pytest.approx(expected, rel=1e-4 if precision == "fp32" else 1e-2)
    cli.main(["export", str(tmp_path / "run/last"), "--out", str(tmp_path / "merged")])


def test_a_resume_keeps_the_stored_config_and_says_so(model, tmp_path):
    run = {"model": model("llama"), "train": tiny.write(tmp_path / "rows", CHATS), "max_steps": 3, "dropout": 0.1}
    run |= {"recipe": recipe_with({}, tmp_path / "plain.py"), "dev": run["train"], "eval_every": 1}
    edited = recipe_with({"use_rslora": True}, tmp_path / "edited.py")
    unbroken, _, resumed = rig.launch(
        2,
        run | {"out": tmp_path / "unbroken"},
        run | {"out": tmp_path / "run", "stop_at": 1},
        run | {"out": tmp_path / "run", "recipe": edited},
    )
    assert "use_rslora=True is not applied" in resumed.output and "not applied" not in unbroken.output
    rig.assert_same_run(resumed.out, unbroken.out)
    assert (resumed.out / "last/probe.json").read_text() == (unbroken.out / "last/probe.json").read_text()
    onward = run | {"out": tmp_path / "onward", "recipe": edited, "resume_from": unbroken.out / "last"}
    assert "was trained with use_rslora=False" in rig.launch(2, onward, ok=False)[0].error


def test_the_residual_under_pissa_does_not_pass_for_the_base(model):
    adapted = lora.attach(*base(model("llama")), config=peft.LoraConfig(init_lora_weights="pissa"))
    with pytest.raises(UserError, match="can't be disabled"), lora.disabled(adapted):
        pass


@pytest.mark.parametrize(
    ("auto", "task_type"),
    [
        (T.AutoModelForSequenceClassification, "SEQ_CLS"),
        (T.AutoModelForTokenClassification, "TOKEN_CLS"),
        (T.AutoModelForQuestionAnswering, "QUESTION_ANS"),
        (T.AutoModelForMaskedLM, None),
    ],
)
def test_the_task_type_follows_the_model_and_stock_peft_loads_it(auto, task_type, tmp_path):
    config = tiny.build("bert").config
    config.num_labels = 2
    auto.from_config(config).save_pretrained(tmp_path / "base")
    tiny.tokenizer("bert").save_pretrained(tmp_path / "base")
    ours = lora.attach(*base(tmp_path / "base", auto), config=peft.LoraConfig(init_lora_weights=False)).eval()
    assert ours.active_peft_config.task_type == task_type
    ours.active_peft_config.save_pretrained(tmp_path / "adapter")
    weights = {key: tensor.detach().clone() for key, tensor in state.adapter_parameters(ours).items()}
    torch.save(weights, tmp_path / "adapter/adapter_model.bin")
    stock = tiny.stock(tmp_path / "base", tmp_path / "adapter")
    ids = torch.tensor([[1, 40, 50, 2]])
    torch.testing.assert_close(stock(input_ids=ids)[0], ours(input_ids=ids)[0], atol=1e-5, rtol=1e-4)
