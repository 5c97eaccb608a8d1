"""Sampling against transformers' `generate`, and against the model's own distribution."""

from engine.models import generation
from engine.packing import Packer

import families
import numpy as np
import pytest
import torch

PROMPTS = [list(range(20, 31)), [40, 41, 42], list(range(50, 57))]
ENDS = list(range(0, 384, 24))
QUICK = ("llama", "mistral", "gpt2", "mamba")
KINDS = [*families.DECODERS, *families.WITH_TOWERS]


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in KINDS])
def test_greedy_answers_are_those_of_generate_on_each_prompt_alone(kind, monkeypatch):
    monkeypatch.setattr(generation, "_SPARE", 3)
    model = families.build(kind).eval()
    model.generation_config.eos_token_id = ENDS
    expected = [
        model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=14)[0, len(ids) :].tolist()
        for ids in PROMPTS
    ]
    Packer(model.config, True, torch.device("cpu")).install(model)
    found = generation.sample(model, PROMPTS, 14, count=2)
    assert [[answer.ids for answer in own] for own in found] == [[ids, ids] for ids in expected]
    assert [own[0].finished for own in found] == [ids[-1] in ENDS for ids in expected]


def test_an_answer_follows_from_its_key_alone():
    model = families.build("llama")
    model.generation_config.eos_token_id = ENDS
    keys = [(0, 1, at) for at in range(3)]
    together = generation.sample(model, PROMPTS, 30, count=5, temperature=1.0, keys=keys)
    for prompt, key, answers in zip(PROMPTS, keys, together, strict=True):
        assert generation.sample(model, [prompt], 30, count=5, temperature=1.0, keys=[key]) == [answers]
        assert len({tuple(answer.ids) for answer in answers}) == 5


def test_tokens_are_drawn_by_their_probabilities_at_the_temperature():
    model = families.build("llama").eval()
    chances = (model(torch.tensor(PROMPTS[:1])).logits[0, -1] / 0.25).softmax(0).detach().numpy()
    (answers,) = generation.sample(model, PROMPTS[:1], 1, count=4000, temperature=0.25, keys=[(0,)])
    shares = np.bincount([answer.ids[0] for answer in answers], minlength=len(chances)) / len(answers)
    assert chances.max() > 0.05 and abs(shares - chances).max() < 0.02
