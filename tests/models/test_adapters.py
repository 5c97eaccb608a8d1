"""An adapter is its weights and all that they were trained with, from --init-from to checkpoints to the export."""

import json
import shutil
from types import SimpleNamespace

from engine import cli
from engine.checkpoint import store

import peft
import pytest
import rig
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

SKU = ["<sku>", "</sku>"]


def case(name, folder, spare_rows=True, inline_template=False):
    """A case's description, with its base model and its chats on disk."""
    found = SimpleNamespace(**json.loads((rig.ROOT / f"tests/cases/adapters/{name}.json").read_text()))
    tokenizer = tiny.tokenizer(found.family)
    config = tiny.build(found.family, 384 if spare_rows else len(tokenizer)).config
    config.tie_word_embeddings = getattr(found, "tied", True)
    found.base, found.adapter, found.out = folder / "base", folder / "adapter", folder / "run"
    AutoModelForCausalLM.from_config(config).save_pretrained(found.base)
    tokenizer.save_pretrained(found.base, save_jinja_files=not inline_template)
    found.rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in getattr(found, "pairs", ())
    ]
    data = tiny.write(folder / "rows.jsonl", found.rows)
    found.run = {"recipe": "lora_sft", "model": found.base, "train": data, "dev": data, "out": found.out}
    found.run |= {"max_steps": 2, "lr": 0.01, "warmup_steps": 0}
    return found


def adapted(model, **options):
    """With noise on all that trains, so that a lost weight can't pass for a good one."""
    wrapped = peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM", **options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return wrapped.eval()


@torch.no_grad()
def stock_loss(model, tokenizer, rows):
    """The mean over the answers' tokens, under the tokenizer's own template."""
    terms = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, tokenize=False)
        start = len(tokenizer(prompt).input_ids)
        ids = torch.tensor(tokenizer(prompt + row["messages"][1]["content"] + "<|im_end|>").input_ids)
        logits = model(input_ids=ids[None]).logits[0]
        terms.append(torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none"))
    return torch.cat(terms).mean().item()


def dev_losses(out):
    return [value for row in rig.history(out) for name, value in row.items() if name.endswith("/loss")]


def command(*words):
    cli.main(list(map(str, words)))


def assert_ships_as_evaluated(found, out, rows=None, base=None, tolerance=1e-4):
    """`last`, the adapter to upload and the merged model, each in stock libraries."""
    expected = pytest.approx(dev_losses(out)[-1], rel=tolerance)
    command("export", out / "last", "--out", out / "merged")
    command("export", out / "last", "--adapter", "--out", out / "upload")
    merged = AutoModelForCausalLM.from_pretrained(out / "merged")
    assert stock_loss(merged, AutoTokenizer.from_pretrained(out / "merged"), found.rows) == expected
    for folder in (out / "last", out / "upload"):
        model = base() if base else tiny.stock(found.base)
        if rows:
            model.resize_token_embeddings(rows)
        has_own = (folder / "tokenizer.json").exists()
        tokenizer = AutoTokenizer.from_pretrained(folder if has_own else found.base)
        tokenizer.chat_template = (folder / "chat_template.jinja").read_text()
        assert stock_loss(peft.PeftModel.from_pretrained(model, folder), tokenizer, found.rows) == expected


@pytest.mark.parametrize(
    ("name", "zero"),
    [
        ("added-tokens", 1),
        ("resized-vocabulary", 1),
        ("resized-vocabulary", 3),
        ("inline-template", 1),
        ("stored-embedding", 1),
        ("stored-embedding", 3),
    ],
)
def test_anyones_adapter_starts_at_stock_pefts_loss_and_ships_at_its_evaluated_one(name, zero, tmp_path):
    found = case(name, tmp_path, spare_rows=name != "resized-vocabulary")
    model, tokenizer = tiny.stock(found.base), AutoTokenizer.from_pretrained(found.base)
    tokenizer.add_tokens(getattr(found, "tokens", []))
    tokenizer.chat_template = getattr(found, "template", tokenizer.chat_template)
    options, rows = getattr(found, "lora", {}), None
    if name == "resized-vocabulary":
        options, rows = {"modules_to_save": ["embed_tokens", "lm_head"]}, len(tokenizer)
        model.resize_token_embeddings(rows)
    if name == "stored-embedding":
        embedding = model.get_input_embeddings().weight
        embedding.data += found.noise * torch.randn_like(embedding)
    model = adapted(model, **options)
    model.save_pretrained(found.adapter, save_embedding_layers=name == "stored-embedding" or "auto")
    tokenizer.save_pretrained(found.adapter, save_jinja_files=name != "inline-template")

    run = found.run | {"init_from": found.adapter, "zero": zero}
    rig.launch(2, run | {"stop_at": 1})
    command("export", found.adapter, "--out", tmp_path / "theirs")
    shutil.rmtree(found.adapter)  # the run's own checkpoints must hold it all
    rig.launch(2, run)
    expected = pytest.approx(stock_loss(model, tokenizer, found.rows), rel=1e-4)
    assert dev_losses(found.out)[0] == expected
    theirs = tiny.stock(tmp_path / "theirs"), AutoTokenizer.from_pretrained(tmp_path / "theirs")
    assert stock_loss(*theirs, found.rows) == expected
    assert_ships_as_evaluated(found, found.out, rows)


@pytest.mark.parametrize(("name", "cause"), [("pissa-fast-svd", "randomised SVD"), ("alora", "Activated LoRA")])
def test_an_adapter_that_could_not_be_shipped_is_refused(name, cause, tmp_path, capsys):
    found = case(name, tmp_path)
    if name == "alora":
        options = {"alora_invocation_tokens": tiny.tokenizer("llama")(found.invocation).input_ids}
    else:
        options = {"init_lora_weights": found.init}
    adapted(tiny.stock(found.base), **options).save_pretrained(found.adapter)
    (outcome,) = rig.launch(2, found.run | {"init_from": found.adapter}, ok=False)
    assert cause in outcome.error
    with pytest.raises(SystemExit):
        command("export", found.adapter, "--out", tmp_path / "merged")
    assert cause in capsys.readouterr().err


def test_an_embedders_adapter_with_no_word_on_pooling_is_refused(rows, tmp_path):
    found = case("unknown-pooling", tmp_path)
    config = peft.LoraConfig(target_modules=found.targets, task_type="FEATURE_EXTRACTION")
    peft.get_peft_model(tiny.stock(found.base).model, config).save_pretrained(found.adapter)
    run = {"recipe": "lora_embed", "model": found.base, "train": rows[0], "init_from": found.adapter, "max_steps": 1}
    run |= {"out": found.out}
    refused, allowed = rig.launch(2, run, run | {"allow_mismatch": True}, ok=False)
    assert "pooling is a guess" in refused.error and "--allow-mismatch" in refused.error
    assert allowed.error is None


def test_the_quantised_base_goes_with_the_adapter(tmp_path):
    found = case("quantised-base", tmp_path)
    rig.launch(2, found.run | {"quantize": found.quantize})

    def quantised():
        bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        return AutoModelForCausalLM.from_pretrained(found.base, quantization_config=bits, dtype=torch.float32)

    assert_ships_as_evaluated(found, found.out, base=quantised, tolerance=5e-3)
    onward = [found.run | {"init_from": found.out / name, "out": tmp_path / name} for name in ("last", "upload")]
    for outcome in rig.launch(2, *onward):
        assert dev_losses(outcome.out)[0] == pytest.approx(dev_losses(found.out)[-1], rel=1e-5)


def test_a_new_template_takes_the_place_of_an_inline_one(tmp_path):
    found = case("new-template", tmp_path, inline_template=True)
    assert "chat_template" in json.loads((found.base / "tokenizer_config.json").read_text())
    (tmp_path / "new.jinja").write_text(found.template)
    rig.launch(2, found.run | {"chat_template": tmp_path / "new.jinja"})
    assert_ships_as_evaluated(found, found.out)
    for folder in (found.out / "merged", found.out / "upload"):
        assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())
        assert (folder / "chat_template.jinja").read_text() == found.template


def trained_tokens(checkpoint):
    return json.loads((checkpoint / "adapter_config.json").read_text())["trainable_token_indices"]


def test_taught_tokens_that_the_base_never_trained_get_rows_of_their_own(tmp_path):
    found = case("untrained-tokens", tmp_path)
    model, tokenizer = tiny.stock(found.base), AutoTokenizer.from_pretrained(found.base)
    first = len(tokenizer)
    tokenizer.add_tokens([*found.tokens, "<never_taught>"])
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[first:] = layer.weight.data[first].clone()
        layer.weight.data[tokenizer.eos_token_id] = layer.weight.data[first]  # as in SmolLM2-Instruct, which does stop
    model.save_pretrained(found.base)
    tokenizer.save_pretrained(found.base)

    other_data = {"train": tiny.write(tmp_path / "other.jsonl", tiny.chats(2)), "out": tmp_path / "onward"}
    _, without, onward = rig.launch(
        2,
        found.run | {"zero": 3},
        found.run | {"train_new_tokens": False, "out": tmp_path / "without"},
        found.run | other_data | {"resume_from": found.out / "last"},
    )
    rows = {"model.embed_tokens": [first + 1, first], "lm_head": [first + 1, first]}
    assert trained_tokens(found.out / "last") == trained_tokens(onward.out / "last") == rows
    assert trained_tokens(without.out / "last") is None
    assert_ships_as_evaluated(found, found.out)
    head = tiny.stock(found.out / "merged").get_output_embeddings().weight
    assert not torch.equal(head[first], head[first + 1])


@pytest.mark.parametrize(("name", "spare_rows"), [("resized-vocabulary", False), ("added-tokens", True)])
def test_added_tokens_train_alike_on_any_layout_and_ship(name, spare_rows, tmp_path):
    found = case(name, tmp_path, spare_rows)
    run = found.run | {"add_tokens": SKU}
    sharded = run | {"zero": 3, "out": tmp_path / "sharded"}
    full = run | {"full": True, "zero": 3, "out": tmp_path / "full"}
    rig.launch(2, run, sharded | {"stop_at": 1}, sharded, full)
    assert dev_losses(sharded["out"]) == pytest.approx(dev_losses(found.out), rel=1e-4)
    size = len(tiny.tokenizer("llama"))
    assert trained_tokens(found.out / "last")["model.embed_tokens"] == [size, size + 1]
    assert_ships_as_evaluated(found, sharded["out"], None if spare_rows else size + 2)

    command("export", full["out"] / "last", "--out", tmp_path / "whole")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "whole")
    assert tokenizer("<sku></sku>").input_ids == [size, size + 1]
    loss = stock_loss(tiny.stock(tmp_path / "whole"), tokenizer, found.rows)
    assert loss == pytest.approx(dev_losses(full["out"])[-1], rel=1e-4)

    asked = tiny.write(tmp_path / "asked.jsonl", [{"question": "Is <sku>K2</sku> a kettle?"}])
    for folder in ("last", "merged"):
        command("predict", sharded["out"] / folder, "--data", asked, "--max-new-tokens", 6, "--out", tmp_path / folder)
    assert (tmp_path / "last").read_text() == (tmp_path / "merged").read_text()

    more = run | {"init_from": found.out / "last", "add_tokens": ["<more>"], "out": tmp_path / "more"}
    assert "has no rows for --add-tokens" in rig.launch(2, more, ok=False)[0].error


@pytest.mark.parametrize(
    ("recipe", "kind", "more"),
    [("lora_rerank", "bert", {}), ("lora_rerank", "qwen3", {"template": tiny.TEMPLATE}), ("lora_embed", "bert", {})],
)
def test_search_models_add_tokens_and_are_exported_as_they_were_live(recipe, kind, more, model, tmp_path):
    size = len(tiny.tokenizer(kind))
    data = tiny.write(tmp_path / "rows", [row | {"query": "<sku>" + row["query"]} for row in tiny.groups(4)])
    run = {"recipe": recipe, "model": model(kind, vocabulary=size), "train": data, "add_tokens": SKU, "zero": 3}
    rig.launch(2, run | more | {"max_steps": 2, "lr": 0.01, "out": tmp_path / "run"})
    command("export", tmp_path / "run/last", "--out", tmp_path / "merged")
    assert "of the live model's" in (tmp_path / "merged/README.md").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").tokenize("<sku>") == ["<sku>"]
    (rows,) = (
        t for name, t in rig.tensors(tmp_path / "merged", "model").items() if "word_em" in name or "_tok" in name
    )
    assert len(rows) == size + 2 and not torch.equal(rows[size], rows[size + 1])


HOOK = """    for name, module in model.named_modules():
        if name.endswith("lora_B.default"):
            module.register_forward_hook(lambda _, args, output: 30 * output)
"""


@pytest.mark.parametrize("recipe", ["lora_sft", "lora_rerank", "lora_embed"])
def test_an_export_that_is_not_the_live_model_is_refused(recipe, model, rows, tmp_path, capsys):
    text = (rig.ROOT / f"recipes/{recipe}.py").read_text()
    (tmp_path / "hooked.py").write_text(text.replace("config=config)\n", "config=config)\n" + HOOK))
    data = tiny.write(tmp_path / "chats", tiny.chats(2)) if recipe == "lora_sft" else rows[0]
    run = {"recipe": tmp_path / "hooked.py", "model": model("llama" if recipe == "lora_sft" else "bert"), "train": data}
    rig.launch(2, run | {"max_steps": 2, "lr": 0.01, "save_every": 1, "keep": 0, "out": tmp_path / "run"})
    for flags in ([], ["--adapter"]):
        with pytest.raises(SystemExit):
            command("export", tmp_path / "run/last", "--out", tmp_path / "out", *flags)
        assert "from the model that was training" in capsys.readouterr().err
    command("export", tmp_path / "run/last", "--out", tmp_path / "out", "--allow-mismatch")
    assert "differ by" in (tmp_path / "out/README.md").read_text()
    assert not (tmp_path / "run/checkpoint-1/probe.json").exists()  # a save in between makes no forward call


@pytest.mark.parametrize("flags", [{"precision": "bf16"}, {"quantize": "nf4"}], ids=["bf16", "nf4"])
def test_rounding_does_not_hide_a_model_that_trained_otherwise(flags, model, tmp_path, capsys):
    text = (rig.ROOT / "recipes/lora_sft.py").read_text()
    hook = HOOK.replace("30 *", "5 *")
    (tmp_path / "hooked.py").write_text(text.replace("config=config)\n", "config=config)\n" + hook))
    run = {"model": model("llama"), "train": tiny.write(tmp_path / "chats", tiny.chats(4)), "max_steps": 4, "lr": 0.01}
    plain = run | flags | {"recipe": "lora_sft", "out": tmp_path / "plain"}
    rig.launch(1, plain, plain | {"recipe": tmp_path / "hooked.py", "out": tmp_path / "hooked"})
    command("export", tmp_path / "plain/last", "--out", tmp_path / "of plain")
    with pytest.raises(SystemExit):
        command("export", tmp_path / "hooked/last", "--out", tmp_path / "of hooked")
    assert "from the model that was training" in capsys.readouterr().err


def test_a_released_recipe_ships_the_tokenizer_and_a_probe(tmp_path):
    found = case("added-tokens", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(found.base)
    tokenizer.add_tokens(found.tokens)
    tokenizer.save_pretrained(found.adapter)
    adapted(tiny.stock(found.base), **found.lora).save_pretrained(found.adapter)
    (tmp_path / "released.py").write_text(rig.released_recipe("5eee48b", "lora_sft.py"))
    rig.launch(2, found.run | {"recipe": tmp_path / "released.py", "init_from": found.adapter})
    assert {"tokenizer.json", "probe.json"} <= store.verify(found.out / "last")["files"].keys()
    assert_ships_as_evaluated(found, found.out)


def test_the_adapter_to_upload_has_no_optimizer_and_no_local_path(tmp_path, capsys):
    found = case("added-tokens", tmp_path)
    settings = json.loads((found.base / "tokenizer_config.json").read_text()) | {"name_or_path": str(found.base)}
    (found.base / "tokenizer_config.json").write_text(json.dumps(settings))
    rig.launch(2, found.run)
    upload = tmp_path / "upload"
    command("export", found.out / "last", "--adapter", "--out", upload)
    assert {path.name for path in upload.iterdir()} == {
        *("README.md", "adapter_config.json", "adapter_model.safetensors", "probe.json", "trained_with.json"),
        *("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    }
    assert not [path.name for path in upload.iterdir() if str(tmp_path).encode() in path.read_bytes()]
    assert "library_name: peft" in (upload / "README.md").read_text()

    with pytest.raises(SystemExit):
        command("export", upload, "--out", tmp_path / "merged")
    assert "--base" in capsys.readouterr().err
    command("export", upload, "--base", found.base, "--out", tmp_path / "merged")
    assert "within" in capsys.readouterr().out

    weights = load_file(upload / store.ADAPTER)
    save_file({name: 3 * tensor for name, tensor in weights.items()}, upload / store.ADAPTER)
    with pytest.raises(SystemExit):
        command("export", upload, "--base", found.base, "--out", tmp_path / "damaged")
    assert "from the model that was training" in capsys.readouterr().err
