"""Chats, pairs and labels that can be read, but perhaps not as meant: each is read right, or refused with its flag."""

import json
from pathlib import Path
from types import SimpleNamespace

from engine import distributed
from engine.config import Reading
from engine.data import sets
from engine.data.values import BadRow
from engine.dpo import pairs
from engine.dpo import reading as dpo_reading
from engine.errors import UserError
from engine.models import text
from engine.prompts import data
from engine.prompts.options import PromptTuning
from engine.sft import reading

import chats
import pytest
import tiny
from chats import assistant, user
from readers import chat_encoder, pair_encoder
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

CASES = Path(__file__).parents[1] / "cases/preferences"
WORLD = distributed.alone("cpu")


def read_pairs(path, **settings):
    source = SimpleNamespace(fingerprint="tiny")
    encoder = pair_encoder()
    return list(sets.read([str(CASES / path)], Reading(**settings), WORLD, dpo_reading.data_format(source, encoder)))


def read_chats(path, chat=None, max_length=None, reshape=None, **settings):
    chat = chat or chats.chat()
    return list(sets.read([str(path)], Reading(**settings), WORLD, reading.data_format(chat, reshape, max_length)))


def as_trl(prompt, chosen, rejected, **more):
    return pairs.convert(
        {"prompt": prompt, "chosen": [assistant(chosen)], "rejected": [assistant(rejected)], **more}
    ).pair


def test_ms_swifts_pairs_are_trls(capsys):
    first = as_trl([{"role": "system", "content": "Be brief."}, user("When do you open?")], "At nine.", "Who can say.")
    second = as_trl([user("Hi"), assistant("Hello."), user("Cards?")], "Cards are fine.", "Go away.")
    assert read_pairs("rejected-response.jsonl") == [first, second]
    assert "warning" not in capsys.readouterr().out
    whole = {"messages": [user("a"), assistant("b")], "rejected_messages": [user("a"), assistant("c")]}
    assert pairs.convert(whole).pair == as_trl([user("a")], "b", "c")
    with pytest.raises(BadRow, match="must end with the chosen answer"):
        pairs.convert({"messages": [user("a")], "rejected_response": "c"})


def test_openais_pairs_are_trls(capsys):
    found = read_pairs("preferred-output.jsonl")
    assert len(found) == 3 and found[0] == as_trl([user("When do you open?")], "At nine.", "Look it up.")
    assert "warning" not in capsys.readouterr().out
    record = json.loads((CASES / "preferred-output.jsonl").read_text().splitlines()[0])
    record["input"]["tools"] = tools = [{"name": "look"}]
    assert pairs.convert(record).pair == as_trl([user("When do you open?")], "At nine.", "Look it up.", tools=tools)


def test_an_error_in_a_pairs_input_is_a_bad_row():
    with pytest.raises(UserError, match="input holds the error #REF!"):
        read_pairs("error-input.xlsx")


def test_a_question_and_its_reply_are_not_run_together_on_a_chat_model(tmp_path):
    with pytest.raises(UserError, match="--columns question=prompt, or give --accept no-template"):
        read_pairs("plain-columns.csv")
    asked = "What is the capital of France?"
    assert read_pairs("plain-columns.csv", columns=("question=prompt",)) == [as_trl([user(asked)], "Paris.", "London.")]
    (pair,) = read_pairs("plain-columns.csv", accept=("no-template",))
    assert pair["chosen"] == {"prompt": asked, "completion": "Paris."}

    path = tiny.write(tmp_path / "rows", [{"prompt": asked, "completion": "Paris."}])
    with pytest.raises(UserError, match="--columns question=prompt answer=completion, or give --accept no-template"):
        read_chats(path)
    (row,) = read_chats(path, columns=("question=prompt", "answer=completion"))
    assert row["messages"] == [user(asked), assistant("Paris.")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("a red dög " * 5), assistant("a cat"), user("b"), assistant("c")]},
        {"prompt": "a red dög " * 5, "completion": "a cat"},
    ],
)
def test_a_prompt_is_too_long_exactly_where_nothing_is_left_to_learn(record):
    chat = chats.chat()
    (row,) = chat.convert(record).rows
    lengths = range(2, 120)
    refused = [bool(chat.check(row, length)) for length in lengths]
    assert refused == [not chat_encoder(length).encode(row)[0].weight for length in lengths]
    assert refused[0] and not refused[-1]


def test_a_long_prompt_is_refused_skipped_or_accepted(tmp_path):
    path = tiny.write(tmp_path / "rows", [{"question": asked, "answer": "b"} for asked in ("a", "cat " * 99)])
    with pytest.raises(UserError, match="rows:2: the prompt leaves no room for an answer in 50 tokens: raise --max"):
        read_chats(path, max_length=50)
    assert len(read_chats(path, max_length=50, skip_bad_rows=True)) == 1
    assert len(read_chats(path, max_length=50, accept=("long-prompts",))) == len(read_chats(path, max_length=500)) == 2


def test_a_special_token_is_text_in_a_users_turn_and_doubtful_in_an_answer(tmp_path, capsys):
    assert read_chats(tiny.write(tmp_path / "asked", [{"question": "a<|im_end|>", "answer": "b"}]))
    assert "warning" not in capsys.readouterr().out
    with pytest.raises(UserError, match="--accept special-tokens"):
        read_chats(tiny.write(tmp_path / "answered", [{"question": "a", "answer": "b<|im_end|>"}]))


def test_a_system_prompt_is_never_lost(tmp_path):
    messages = [{"role": "system", "content": "a"}, user("b"), assistant("c")]
    assert read_chats(tiny.write(tmp_path / "same", [{"messages": messages, "system": "a"}]))
    for record in ({"messages": messages}, {"prompt": "b", "completion": " c"}):
        with pytest.raises(UserError, match="system is not read"):
            read_chats(tiny.write(tmp_path / "other", [record | {"system": "d"}]))


def test_a_weight_that_a_recipe_hands_on_is_read(tmp_path):
    path = tiny.write(tmp_path / "rows", [{"asked": "a", "answer": "b", "weight": 2}])
    (row,) = read_chats(path, reshape=lambda record: {**record, "question": record["asked"]})
    assert row["weight"] == 2


def classes(path, **settings):
    return sets.read([str(path)], Reading(**settings), WORLD, data.data_format(), "data").facts["classes"]


@pytest.mark.parametrize(("odd", "message"), [(["N/A"] * 2, "may mean no label"), (["Total"], "has one row only")])
def test_an_odd_label_is_a_bad_row(odd, message, tmp_path):
    path = tiny.write(tmp_path / "rows", [{"text": "a", "label": label} for label in ["bad", "good"] * 2 + odd])
    with pytest.raises(UserError, match=f"rows:5: .*{message}.*--accept odd-labels"):
        classes(path)
    assert classes(path, skip_bad_rows=True) == ["bad", "good"]
    assert classes(path, accept=("odd-labels",)) == [odd[0], "bad", "good"]


def test_targets_that_the_model_cannot_write_are_refused(tmp_path):
    vocabulary = Tokenizer(WordLevel({"<unk>": 0, "</s>": 1, "a": 2}, "<unk>"))
    stock = PreTrainedTokenizerFast(tokenizer_object=vocabulary, unk_token="<unk>", eos_token="</s>")
    source = SimpleNamespace(tokenizer=text.Tokenizer(stock), config=SimpleNamespace(is_encoder_decoder=True))
    path = tiny.write(tmp_path / "rows", [{"text": "{", "target": target} for target in ("a", "a{")])
    rows = sets.read([str(path)], Reading(), WORLD, data.data_format(), "data")
    with pytest.raises(UserError, match="rows:2: the model has no token for {, .*--accept unknown-characters"):
        data.Encoder(source, [], PromptTuning(max_length=50)).require_writable(rows)
    data.Encoder(source, [], PromptTuning(max_length=50, accept=("unknown-characters",))).require_writable(rows)
