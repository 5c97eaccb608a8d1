"""The recipe on real ranks, against plain PyTorch over stock transformers and PEFT."""

import contextlib
import datetime
import json
import random
import re
import shutil
from unittest.mock import patch

from engine import cli
from engine.sft import loss, options

import chats
import edits
import peft
import pytest
import reference
import rig
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def small_chunks():
    return patch.object(loss, "CHUNK_LOGITS", 384 * 5)


def test_gradients_are_the_mean_over_the_mega_batchs_tokens(model, adapter, tmp_path):
    rows = tiny.chats(5)
    base = rig.GRADIENTS | {
        "recipe": "lora_sft",
        "train": tiny.write(tmp_path / "rows", rows),
        "micro_tokens": 60,
        "patches": small_chunks,
    }
    cases = [
        ("llama", 1, False),
        ("llama", 3, True),
        ("mistral", 3, False),
        ("qwen3", 2, True),
        ("gemma2", 3, False),
        ("gpt2", 0, True),
    ]
    many = [
        base
        | {"model": model(k), "zero": z, "out": tmp_path / f"{k}{z}"}
        | ({"full": True} if full else {"init_from": adapter(k)})
        for k, z, full in cases
    ]
    long = tiny.write(tmp_path / "long", [*rows, {"prompt": "cat " * 99, "completion": "dog"}])
    *outcomes, cut, refused = rig.launch(
        2,
        *many,
        many[0] | {"train": long, "max_length": 80, "accept": ["long-prompts"], "out": tmp_path / "accepted"},
        many[0] | {"train": long, "max_length": 80, "out": tmp_path / "refused"},
        ok=False,
    )
    for case, outcome in zip([*many, many[0]], [*outcomes, cut], strict=True):
        stock = reference.trainable(case["model"], case.get("init_from"))
        expected = reference.chat_loss(stock, AutoTokenizer.from_pretrained(case["model"]), rows)
        rig.assert_close(rig.gradients(outcome.out), reference.gradients(stock, expected), 1e-5, case)
        assert rig.history(outcome.out)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert "1 rows cut to nothing" in cut.output and "leaves no room for an answer in 80 tokens" in refused.error


def turn_by_turn(model, tokenizer, conversations, weight=lambda row, turn, text: 1.0):
    """The weighted mean loss, with one stock forward for each turn after its stock prompt."""
    total = weights = 0
    for row, messages in enumerate(conversations):
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        for turn, at in enumerate(turns):
            prompt = tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"]
            ids = tokenizer.apply_chat_template(messages[: at + 1])["input_ids"][:-1]  # without the last line break
            log_probabilities = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(1)
            for place in range(len(prompt), len(ids)):
                factor = weight(row, turn, tokenizer.decode(ids[place]))
                total -= factor * log_probabilities[place - 1, ids[place]]
                weights += factor
    return total / weights


def tickets(count):
    rng = random.Random(0)
    for at in range(count):
        posts = ["customer", "agent"] * (1 + at % 2)
        thread = [{"by": by, "says": f"{tiny.sentence(rng, 5)} {rng.randrange(99)}"} for by in posts]
        yield {"Product": rng.choice(tiny.WORDS), "stars": 1 + at % 5, "thread": thread}


def as_messages(ticket):
    roles = ["user", "assistant"] * 2
    said = [{"role": role, "content": post["says"]} for role, post in zip(roles, ticket["thread"], strict=False)]
    return [{"role": "system", "content": f"You support {ticket['Product']}."}, *said]


def test_the_manuals_edits_at_zero_3_stopped_and_resumed(model, adapter, tmp_path):
    records = list(tickets(5))
    conversations = [as_messages(ticket) for ticket in records]
    cases = {
        "A weight for each token": (
            [{"messages": messages} for messages in conversations],
            lambda row, turn, text: (3 if text.isdigit() else 1) / (1 if turn else 2),
        ),
        "A row format of your own": (records, lambda row, turn, text: records[row]["stars"]),
    }
    base = {"recipe": "lora_sft", "model": model("llama"), "init_from": adapter("llama"), "zero": 3, "dropout": 0}
    base |= {"max_steps": 4, "batch_size": 5, "micro_tokens": 100, "save_every": 1}
    base |= {"lr": 0.01, "schedule": "constant", "warmup_steps": 0, "clip": 0, "eps": 1e-3}
    many = []
    for number, (heading, (rows, _)) in enumerate(cases.items()):
        data = tiny.write(tmp_path / f"rows{number}", rows)
        own = base | {"recipe": edits.edited(tmp_path, "lora_sft", "chat.md", heading), "train": data, "dev": data}
        own["out"] = tmp_path / f"run{number}"
        many += [own | {"stop_at": 2}, own]
    outcomes = rig.launch(2, *many)

    tokenizer = AutoTokenizer.from_pretrained(model("llama"))
    for (_, weight), resumed in zip(cases.values(), outcomes[1::2], strict=True):
        assert "resuming at step 2" in resumed.output
        stock = reference.trainable(model("llama"), adapter("llama"))
        optimizer = torch.optim.AdamW(
            [p for p in stock.parameters() if p.requires_grad], 0.01, eps=1e-3, weight_decay=0
        )
        losses = []
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(turn_by_turn(stock, tokenizer, conversations, weight))
            losses[-1].backward()
            optimizer.step()
        history = rig.history(resumed.out)
        assert [row["loss"] for row in history if "loss" in row] == pytest.approx([x.item() for x in losses], rel=1e-4)
        assert history[0]["dev/loss"] == pytest.approx(losses[0].item(), rel=1e-4)
        rig.assert_close(rig.tensors(resumed.out / "last", "adapter*"), peft.get_peft_model_state_dict(stock), 1e-4)


def base_model(model, kind, folder):
    """One that was made to stop at another token than the template's."""
    shutil.copytree(model(kind), folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    return folder


@pytest.mark.slow
def test_rewritten_histories_and_a_new_end_of_turn_have_the_stock_gradients(model, tmp_path):
    rows = tiny.chats(4)
    for at, message in enumerate(message for row in rows for message in row["messages"][1::2]):
        message["reasoning_content"] = tiny.WORDS[at]
    common = rig.GRADIENTS | {"recipe": "lora_sft", "train": tiny.write(tmp_path / "rows", rows)}
    common |= {"chat_template": chats.TEMPLATES["qwen3"], "lora_rank": 2}
    cases = [
        ("llama", {"zero": 3, "micro_tokens": 200}),
        ("qwen3", {"zero": 3, "micro_tokens": 40, "grad_checkpoint": True}),
        ("gpt2", {"zero": 2}),
        ("llama", {"zero": 3, "hot_modules": ["lora_*", "lm_head"]}),
    ]
    many = [
        common | more | {"model": base_model(model, kind, tmp_path / f"base{at}"), "out": tmp_path / f"run{at}"}
        for at, (kind, more) in enumerate(cases)
    ]
    for case, outcome in zip(many, rig.launch(2, *many), strict=True):
        tokenizer = AutoTokenizer.from_pretrained(case["model"], chat_template=case["chat_template"].read_text())
        stock = peft.PeftModel.from_pretrained(tiny.stock(case["model"]), outcome.out / "first", is_trainable=True)
        stock.eval()
        expected = turn_by_turn(stock, tokenizer, [row["messages"] for row in rows])
        found = rig.gradients(outcome.out)
        assert rig.history(outcome.out)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
        rig.assert_close(found, reference.gradients(stock, expected), 1e-4, case)
        assert any("trainable_tokens" in name for name in found) != ("hot_modules" in case)


@pytest.mark.slow
def test_an_export_stops_at_the_end_of_its_turn(model, tmp_path):
    rows = [{"question": word, "answer": "the cat"} for word in tiny.WORDS[:4]]
    common = {"recipe": "lora_sft", "train": tiny.write(tmp_path / "rows", rows), "max_steps": 40, "lr": 0.02}
    cases = [("llama", {}), ("qwen3", {}), ("llama", {"full": True})]
    cases.append(("llama", {"train_turn_ends": False, "max_steps": 1}))
    many = [
        common | more | {"model": base_model(model, kind, tmp_path / f"base{at}"), "out": tmp_path / f"run{at}"}
        for at, (kind, more) in enumerate(cases)
    ]
    *trained, frozen = rig.launch(1, *many)
    assert "the adapter trains those rows" in trained[0].output
    assert "not made to stop at <|im_end|>, and its output head is frozen" in frozen.output

    for outcome in trained:
        cli.main(["export", str(outcome.out / "last"), "--out", str(outcome.out / "export")])
    for folder in [*(outcome.out / "export" for outcome in trained), trained[2].out / "last"]:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template([chats.user("cat")], add_generation_prompt=True, return_tensors="pt")
        generated = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=20)
        assert tokenizer.decode(generated[0, inputs["input_ids"].shape[1] :]) == "the cat<|im_end|>"


@contextlib.contextmanager
def a_year_later():
    class Later(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(400)

    with patch.object(options, "date", Later):
        yield


@pytest.mark.slow
def test_a_run_keeps_its_first_day(model, tmp_path):
    (tmp_path / "dated").write_text("{{ strftime_now('%d %B %Y') }}" + tiny.CHAT)
    common = {"recipe": "lora_sft", "model": model("llama"), "train": tiny.write(tmp_path / "rows", tiny.chats(4))}
    common |= {"chat_template": tmp_path / "dated", "max_steps": 3, "out": tmp_path / "run"}
    today = datetime.date.today().isoformat()
    _, resumed, later, unbroken = rig.launch(
        1,
        common | {"stop_at": 1},
        common | {"patches": a_year_later},
        common | {"patches": a_year_later, "out": tmp_path / "later"},
        common | {"patches": a_year_later, "out": tmp_path / "unbroken", "day": today},
    )
    assert json.loads((resumed.out / "config.json").read_text())["day"] == today
    rig.assert_same_run(resumed.out, unbroken.out)
    assert rig.history(later.out)[0]["loss"] != rig.history(unbroken.out)[0]["loss"]


def test_a_run_that_goes_on_from_an_adapter_keeps_its_template_and_names_another_base(model, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    (tmp_path / "own.jinja").write_text(template)
    data = tiny.write(tmp_path / "rows.jsonl", tiny.chats(6))
    common = {"recipe": "lora_sft", "model": model("llama"), "train": data, "dev": data, "max_steps": 2, "lr": 0.01}
    going_on = common | {"init_from": tmp_path / "first/last"}
    first, second, elsewhere = rig.launch(
        1,
        common | {"chat_template": tmp_path / "own.jinja", "out": tmp_path / "first"},
        going_on | {"out": tmp_path / "second"},
        going_on | {"model": model("llama", seed=1), "allow_mismatch": True, "out": tmp_path / "elsewhere"},
    )
    assert (second.out / "last/chat_template.jinja").read_text() == template
    ended, began = ([row["dev/loss"] for row in rig.history(run.out) if "dev/loss" in row] for run in (first, second))
    assert began[0] == pytest.approx(ended[-1], rel=1e-5)
    assert "differs from the base model" in elsewhere.output
    assert "differs from the base model" not in second.output
    assert re.search(r"dev/loss .* to ", first.output)  # the interval of the closing table
