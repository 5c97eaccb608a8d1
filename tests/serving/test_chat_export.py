"""What the export of a chat model keeps: its ties, its templates, and the tokens at which it stops."""

import shutil

from engine import cli
from engine.models import export
from engine.models.text import Tokenizer
from engine.sft.format import ChatFormat
from engine.sft.options import Chat

import peft
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

IDS = torch.tensor([[11, 4, 250, 9, 13]])


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"trainable_token_indices": [4, 9]}, True),
        ({"trainable_token_indices": {"model.embed_tokens": [4, 9]}}, True),
        ({"trainable_token_indices": {"lm_head": [4, 9]}}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
    ],
)
def test_a_merge_unties_only_what_training_set_apart(options, stays_tied, tmp_path):
    config = peft.LoraConfig(**{"target_modules": ["v_proj"]} | options)
    adapted = peft.get_peft_model(tiny.build("llama"), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    expected = adapted(IDS).logits

    export.merge(adapted).save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert reloaded.config.tie_word_embeddings == stays_tied
    torch.testing.assert_close(reloaded(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("own_template", [False, True])
def test_an_export_has_the_templates_that_were_trained_and_stops_under_each(own_template, model, tmp_path):
    base = shutil.copytree(model("llama"), tmp_path / "base")
    tokenizer = tiny.tokenizer("llama")
    tokenizer.chat_template = {"default": tiny.CHAT, "tool_use": tiny.CHAT.replace("<|im_end|>", "<ve>")}
    tokenizer.save_pretrained(base)
    own = tiny.CHAT.replace("<|im_end|>", "<vs>")
    (tmp_path / "own.jinja").write_text(own)

    tiny.save_adapter(base, tmp_path / "adapter")
    settings = Chat(chat_template=str(tmp_path / "own.jinja") if own_template else None)
    ChatFormat(Tokenizer(tokenizer), settings).save(tmp_path / "adapter")
    cli.main(["export", str(tmp_path / "adapter"), "--out", str(tmp_path / "out")])

    found = AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert found == (own if own_template else tokenizer.chat_template)
    ends = tokenizer.convert_ids_to_tokens(GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id)
    assert ends == ["<|im_end|>", "<vs>" if own_template else "<ve>"]
