"""A system prompt that rows share is computed once a call, and neither the budget nor the dealing parts its rows."""

import random

from engine import distributed, sampler
from engine.batches.pieces import align, encode, estimate_prefixes, examples_of_rank
from engine.packing import Packer
from engine.sft import prefixes, rows
from engine.sft.encoder import Encoder

import chats
import numpy as np
import pytest
import reference
import rig
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer


def with_prompts(count, prompts, words):
    rng = random.Random(0)
    systems = [" ".join([tiny.WORDS[at], *rng.choices(tiny.WORDS, k=words)]) for at in range(prompts)]
    return [
        {"messages": [{"role": "system", "content": systems[at % prompts]}, *row["messages"]]}
        for at, row in enumerate(tiny.chats(count))
    ]


def encoder_for(records, kind="llama"):
    packer = Packer(AutoConfig.for_model(kind), True, torch.device("cpu"))
    return Encoder(chats.chat(), packer, 2048), [rows.convert(record).rows[0] for record in records]


def test_the_default_budget_lets_a_step_compute_each_long_prompt_once():
    encoder, examples = encoder_for(with_prompts(12, prompts=2, words=600))
    world = distributed.alone("cpu")
    share = encode(examples_of_rank(examples.__getitem__, list(map(encoder.cost, examples)), encoder, world), encoder)
    calls = align(share, prefixes.cpu_tokens(encoder.chat, encoder.packer, examples), world)
    computed = sum(encoder.collate(call)[0]["tokens"]["input_ids"].numel() for call in calls)
    sequences = [piece.data[0].tokens.ids.tolist() for _, piece in share]
    distinct_prefixes = {tuple(ids[: at + 1]) for ids in sequences for at in range(len(ids))}
    assert len(distinct_prefixes) <= computed < len(distinct_prefixes) + 20 < sum(map(len, sequences)) / 4


@pytest.mark.parametrize(("words", "kind"), [(3, "llama"), (600, "mamba")])
def test_the_budget_stays_small_where_nothing_is_gained(words, kind):
    encoder, examples = encoder_for(with_prompts(6, 1, words), kind)
    assert prefixes.cpu_tokens(encoder.chat, encoder.packer, examples) == prefixes.CPU_TOKENS


def test_rows_with_one_prompt_meet_on_a_rank():
    encoder, examples = encoder_for(with_prompts(32, prompts=4, words=600))
    shares = sampler.deal(list(map(encoder.cost, examples)), 4, estimate_prefixes(encoder, examples))
    assert sorted(at for share in shares for at in share) == list(range(32))
    assert [len({at % 4 for at in share}) for share in shares] == [1] * 4
    one_prompt = sampler.deal([100.0] * 8, 4, np.array([(7, 100.0)] * 8))
    assert list(map(len, one_prompt)) == [2] * 4


@given(st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=1, max_size=12), min_size=1), st.integers(1, 40))
def test_a_call_computes_no_more_than_the_budget(sequences, budget):
    calls = sampler.split([(len(ids), 1) for ids in sequences], budget, 3, list(map(np.array, sequences)))
    assert len(calls) >= 3
    assert sorted(at for call in calls for at in call) == list(range(len(sequences)))
    for call in calls:
        distinct = {tuple(sequences[at][: end + 1]) for at in call for end in range(len(sequences[at]))}
        assert len(call) <= 1 or len(distinct) <= budget


@pytest.mark.slow
def test_gradients_with_shared_prompts_are_those_of_one_row_at_a_time(model, adapter, tmp_path):
    records = with_prompts(7, prompts=2, words=90)
    common = rig.GRADIENTS | {"recipe": "lora_sft", "train": tiny.write(tmp_path / "rows", records)}
    cases = [("llama", {"zero": 3}), ("mistral", {"zero": 1, "micro_tokens": 200})]
    many = [
        common | more | {"model": model(kind), "init_from": adapter(kind), "out": tmp_path / kind}
        for kind, more in cases
    ]
    for case, outcome in zip(many, rig.launch(2, *many), strict=True):
        stock = reference.trainable(case["model"], case["init_from"])
        expected = reference.chat_loss(stock, AutoTokenizer.from_pretrained(case["model"]), records)
        rig.assert_close(rig.gradients(outcome.out), reference.gradients(stock, expected), 1e-5, case)
        assert rig.history(outcome.out)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
