"""Preference formats, against the tokens that TRL's own preparation gives; and bad rows."""

import json
from types import SimpleNamespace

from engine import distributed
from engine.config import Reading
from engine.data import sets
from engine.data.values import BadRow
from engine.dpo import pairs, reading
from engine.dpo.encoder import Example
from engine.errors import UserError

import chats
import pytest
import tiny
from chats import assistant, user
from readers import pair_encoder

SYSTEM = {"role": "system", "content": "be fast"}
PROMPT = [SYSTEM, user("cat"), assistant("dog"), user("red\n\nsun")]
EXPLICIT = {"prompt": PROMPT, "chosen": [assistant("a bird")], "rejected": [assistant("a fish")]}
IMPLIED = {side: PROMPT + EXPLICIT[side] for side in pairs.SIDES}
TEXTS = {"chosen": "a bird", "rejected": "a fish"}
ALPACA = {"instruction": "red", "input": "sun", "system": "be fast", "history": [["cat", "dog"]]}


def encoded(record, **settings):
    own = pair_encoder(**settings)
    pair = pairs.convert(record).pair
    own.check(pair)
    return own.encode(Example(pair))[0].data


def sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


@pytest.mark.parametrize(
    "record",
    [
        IMPLIED,
        IMPLIED | {"prompt": "red\n\nsun", "messages": IMPLIED["chosen"]},  # as UltraFeedback has it
        {"prompt": PROMPT} | TEXTS,
        {"messages": PROMPT} | {side: assistant(text) for side, text in TEXTS.items()},
        {"conversations": list(map(sharegpt, PROMPT[1:])), "system": "be fast"}
        | {side: sharegpt(assistant(text)) for side, text in TEXTS.items()},
        EXPLICIT | {"question": "sun", "messages": IMPLIED["chosen"]},
        ALPACA | TEXTS,
        ALPACA | {"output": ["a bird", "a fish"]},
        {name: json.dumps(value) for name, value in EXPLICIT.items()},  # the cells of a table
        {name: repr(value) for name, value in IMPLIED.items()},
    ],
)
def test_every_way_to_write_a_conversation_gives_the_same_pair(record):
    assert pairs.convert(record).pair == pairs.convert(EXPLICIT).pair


def test_an_answer_in_json_stays_text():
    answers = {"chosen": '{"from": "Oslo", "to": "Rome"}', "rejected": '[{"role": "cook"}]'}
    assert pairs.convert({"prompt": "Where?"} | answers).pair["rejected"]["completion"] == answers["rejected"]


def as_trl_prepares(record, template):
    from datasets import Dataset
    from trl import DPOTrainer

    stock = chats.tokenizer().stock
    more = {"chat_template_kwargs": {"chat_template": chats.TEMPLATES[template].read_text()}} if template else {}
    settings = SimpleNamespace(dataset_num_proc=None, max_length=None)
    trainer = SimpleNamespace(_tokenizer=stock)
    return DPOTrainer._prepare_dataset(trainer, Dataset.from_list([record | more]), stock, settings, "train")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "template"),
    [
        (EXPLICIT, None),
        (IMPLIED, None),
        *((EXPLICIT, template) for template in ("qwen2_5", "qwen3", "gemma3", "phi3")),
        ({"prompt": "the cat", "chosen": " runs", "rejected": " eats a fish"}, None),
        ({"prompt": "the cat ", "chosen": "runs", "rejected": "?"}, None),  # the space joins one answer's token
        ({"chosen": "the cat runs fast", "rejected": "the cat eats"}, None),
        ({"chosen": "the cat sees", "rejected": "the cat slow"}, None),
    ],
)
def test_the_scored_tokens_are_those_of_trl(record, template):
    theirs = as_trl_prepares(record, template)
    for side, (sequence,) in zip(pairs.SIDES, encoded(record, template=template).sides, strict=True):
        assert sequence.tokens.ids[: sequence.tokens.read[0] + 1].tolist() == theirs["prompt_ids"]
        assert sequence.targets.tolist() == theirs[f"{side}_ids"]


def test_of_an_answer_in_several_turns_only_the_assistants_are_scored():
    record = EXPLICIT | {"chosen": [assistant("big"), user("moon"), assistant("small")]}
    (sequence,) = encoded(record).sides[0]
    assert chats.tokenizer().stock.decode(sequence.targets) == "big<|im_end|>small<|im_end|>\n"


def test_a_tool_call_may_be_the_answer():
    call = {"from": "function_call", "value": json.dumps({"name": "look", "arguments": {"at": "sun"}})}
    record = {"conversations": [sharegpt(user("cat"))], "chosen": call, "rejected": sharegpt(assistant("no"))}
    (sequence,) = encoded(record | {"tools": json.dumps([{"name": "look"}])}, template="qwen2_5").sides[0]
    decode = chats.tokenizer().stock.decode
    assert decode(sequence.targets).startswith('<tool_call>\n{"name": "look", "arguments": {"at": "sun"}}')
    assert '"function": {"name": "look"}' in decode(sequence.tokens.ids[: sequence.tokens.read[0]])


def test_the_prompt_is_computed_once():
    own = pair_encoder()
    data = encoded(EXPLICIT)
    computed = own.sides.inputs(data.sequences)["tokens"]["input_ids"].numel()
    assert computed <= len(data.sequences[0].tokens.ids) + data.lengths[1]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (EXPLICIT | {"chosen": []}, "chosen is missing or empty"),
        (EXPLICIT | {"rejected": [assistant(" ")]}, "missing or empty"),
        ({"prompt": "cat", "chosen": "dog"}, "rejected is missing or empty"),
        ({"prompt": " "} | TEXTS, "prompt is missing or empty"),
        ({"instruction": ""} | TEXTS, "prompt is missing or empty"),
        ({"input": "cat"} | TEXTS, "--columns question=FIELD"),
        ({"prompt": "cat", "system": "be fast"} | TEXTS, "system would be lost"),
        ({"prompt": "cat", "good": "a", "bad": "b"}, "--columns chosen=FIELD"),
        (["cat", "a", "b"], "add a header"),
        (EXPLICIT | {"rejected": "a bird"}, "the same answer"),
        (IMPLIED | {"rejected": IMPLIED["chosen"]}, "the same answer"),
        (IMPLIED | {"rejected": PROMPT}, "rejected ends before it has an answer"),
        (IMPLIED | {"rejected": [SYSTEM, user("rock"), assistant("a fish")]}, "differ in message 2"),
        (IMPLIED | {"prompt": "tree"}, "without the prompt's 'tree'"),
        (EXPLICIT | {"prompt": PROMPT[:3]}, "ends with the assistant's"),
        (EXPLICIT | {"chosen": [assistant("a bird", weight=2)]}, "give it to the row"),
        (EXPLICIT | {"images": ["cat.png"]}, "only text"),
        ({"query": "cat", "chosen": "bird", "rejected": "fish"}, "--columns prompt=FIELD"),
        ({"chosen": "Assistant: yes", "rejected": "Assistant: "}, "rejected is empty"),
        ({"prompt": "cat " * 600} | TEXTS, "no room for an answer in 500 tokens"),
        ({"prompt": "cat", "chosen": " a" * 600 + " dog", "rejected": " a" * 600}, "same answer within 500 tokens"),
    ],
)
def test_bad_rows(record, problem):
    with pytest.raises(BadRow, match=problem):
        encoded(record)


def test_bad_rows_are_named_by_file_and_line_or_skipped(tmp_path):
    long = {"prompt": "cat " * 200} | TEXTS
    path = tiny.write(tmp_path / "pairs.jsonl", [EXPLICIT, EXPLICIT | {"chosen": ""}, IMPLIED, long])

    def read(max_length, **settings):
        source = SimpleNamespace(fingerprint="tiny")
        own = pair_encoder(max_length=max_length)
        return sets.read([str(path)], Reading(**settings), distributed.alone("cpu"), reading.data_format(source, own))

    with pytest.raises(UserError, match=r"pairs.jsonl:2: chosen is missing.*\n.*pairs.jsonl:4: the prompt leaves no"):
        read(100)
    assert len(read(100, skip_bad_rows=True)) == 2
    assert len(read(500, skip_bad_rows=True)) == 3
