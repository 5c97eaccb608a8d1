"""TRL's, LLaMA-Factory's, ms-swift's and OpenAI's preference formats, as one kind of row.

A pair has `chosen` and `rejected`, each a row of `engine.sft.rows` in which the answer alone is supervised. It may have
`weight`.
"""

import os
from typing import Any, NamedTuple

from engine.data.values import BadRow, as_list, as_text, shown, spelled_messages
from engine.sft import rows
from engine.sft.messages import Message, Record, first_given, is_given, refuse_media, to_messages, weight_of
from engine.sft.rows import Row, as_turns, conversation

Pair = dict[str, Any]

SIDES = ("chosen", "rejected")
TEXTS = "text"  # the name of a format
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_SWIFT_REJECTED = ("rejected_response", "rejected_messages")
_PROMPTS = ("prompt", "messages", "conversations", "instruction", "question")
_OF_CHATS = ("system", "history", "tools")
# A table's first line is a header if it has one of these.
NAMES = {*SIDES, *_PROMPTS, *_OF_CHATS, "input", *_OPENAI_SIDES, *_SWIFT_REJECTED}

Given = str | list[Any]  # a text, or turns as a file has them


class Converted(NamedTuple):
    """The name of a record's format, and its pair."""

    format: str
    pair: Pair


def convert(record: Record | list[Any]) -> Converted:
    """The pair of one record. Raises BadRow for any that can't be trained on as it was meant."""
    if isinstance(record, list):
        raise BadRow("can't tell which column is which: add a header, or --columns prompt=1 chosen=2 rejected=3")
    refuse_media(record)
    if first_given(record, "thinking", "reasoning_content") is not None:
        raise BadRow("can't tell which answer the row's reasoning is for: put it into that answer's message")
    if any(name in record for name in _SWIFT_REJECTED) and not any(side in record for side in SIDES):
        name, sides = "ms-swift", _swift(record)
    else:
        name, sides = _by_format(record, _answers(record))
    if sides[0] == sides[1]:
        raise BadRow("chosen and rejected are the same answer")

    pair: Pair = dict(zip(SIDES, sides, strict=True))
    weight = weight_of(record)
    if weight == 0:
        raise BadRow("the row is marked as not to be trained on")
    if weight != 1:
        pair["weight"] = weight
    return Converted(name, pair)


def _given(value: object, what: str) -> Given:
    """Turns, also where there is only one or a table's cell spells them out; or else a text."""
    if not is_given(value):
        raise BadRow(f"{what} is missing or empty")
    if isinstance(value, str) and (turns := spelled_messages(value, what)):
        return turns
    return as_list(value, what) if isinstance(value, dict | list) else as_text(value, what)


def _answers(record: Record) -> list[Given]:
    """The chosen answer and the rejected one."""
    for sides in (SIDES, _OPENAI_SIDES):
        if any(side in record for side in sides):
            return [_given(record.get(side), side) for side in sides]
    ranked = record.get("output")
    if "instruction" in record and isinstance(ranked, list) and len(ranked) == 2:  # LLaMA-Factory's earlier form
        return [_given(answer, side) for answer, side in zip(ranked, SIDES, strict=True)]
    raise BadRow(
        f"a pair needs chosen and rejected, and the row has {', '.join(map(repr, record))}: "
        "name them with --columns chosen=FIELD rejected=FIELD"
    )


def _swift(record: Record) -> list[Row]:
    """The chosen answer ends `messages`. The rejected one follows its last user's turn, or is a whole conversation."""
    turns = as_list(record.get("messages"), "messages")
    if is_given(record.get("rejected_messages")):
        return _split_conversations(record, [turns, _given(record["rejected_messages"], "rejected_messages")])
    roles = [to_messages([turn])[0]["role"] for turn in turns]
    if "user" not in roles or roles[-1] == "user":
        raise BadRow("beside rejected_response, messages must end with the chosen answer to a user's turn")
    start = len(roles) - roles[::-1].index("user")
    return _answered(record, turns[:start], [turns[start:], _given(record.get("rejected_response"), "rejected")])


def _by_format(record: Record, answers: list[Given]) -> tuple[str, list[Row]]:
    if _OPENAI_SIDES[0] in record and isinstance(request := record.get("input"), dict):
        request.get("parallel_tool_calls")  # which only says how the answers were sampled
        return "OpenAI", _answered(request, as_list(request.get("messages"), "input.messages"), answers)
    if any(map(_holds_its_prompt, answers)):
        return "messages, implied prompt", _split_conversations(record, answers)
    if is_given(record.get("prompt")):  # as in TRL, it wins over other fields, which are then reported as not read
        return _prompted(record, answers)
    format = rows.recognise(record, is_answered=True)
    has_prompt = any(is_given(record.get(field)) for field in _PROMPTS)
    if has_prompt and format in (rows.MESSAGES, rows.SHAREGPT, rows.ALPACA, rows.QUESTION):
        return format, _answered(record, rows.turns_of(record, format), answers)

    texts = [answer for answer in answers if isinstance(answer, str)]
    if len(texts) < len(answers) or any(field in record for field in (*_PROMPTS, *_OF_CHATS, "input")):
        raise BadRow("the prompt is missing or empty: if another field has it, give --columns question=FIELD")
    return "text, implied prompt", _split_texts(texts)


def _prompted(record: Record, answers: list[Given]) -> tuple[str, list[Row]]:
    prompt = _given(record["prompt"], "prompt")
    if not all(isinstance(part, str) for part in (prompt, *answers)):
        return "messages", _answered(record, as_turns(prompt, "user", "prompt"), answers)
    for field in _OF_CHATS:
        if is_given(record.get(field)):
            raise BadRow(f"texts go through no chat template, so {field} would be lost: give --columns question=prompt")
    return TEXTS, [{"prompt": prompt, "completion": answer} for answer in answers]


def _holds_its_prompt(answer: Given) -> bool:
    return isinstance(answer, list) and to_messages(answer[:1])[0]["role"] in ("system", "user")


def _answered(record: Record, prompt: list[Any], answers: list[Given]) -> list[Row]:
    """A conversation for each answer. The prompt's own assistant turns are context."""
    context = to_messages(prompt)
    if not context:
        raise BadRow("the prompt is missing or empty")
    if context[-1]["role"] not in ("user", "tool"):
        raise BadRow(f"the prompt must end with a turn to answer, and it ends with the {context[-1]['role']}'s")
    sides = []
    for side, answer in zip(SIDES, answers, strict=True):
        turns = as_turns(answer, "assistant", side)
        messages = to_messages(turns)
        if messages[0]["role"] != "assistant":
            raise BadRow(f"{side} must go on with the assistant's turn, and not with a {messages[0]['role']}'s")
        if any(message.get("weight", 0) for message in messages):
            raise BadRow(f"a message of {side} has a weight, and an answer counts as a whole: give it to the row")
        sides.append(conversation(record, prompt + turns, first=len(context)))
    return sides


def _split_conversations(record: Record, answers: list[Given]) -> list[Row]:
    """Two whole conversations, whose prompt is the messages that they have in common."""
    chosen, rejected = (to_messages(as_turns(answer, "assistant", "an answer")) for answer in answers)
    if chosen == rejected:
        raise BadRow("chosen and rejected are the same answer")
    shared = next((at for at, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    if shared is None:
        raise BadRow(f"{'chosen' if len(chosen) < len(rejected) else 'rejected'} ends before it has an answer")
    if not shared or chosen[shared]["role"] != "assistant" or rejected[shared]["role"] != "assistant":
        raise BadRow(f"chosen and rejected must share their prompt, and they differ in message {shared + 1}")
    _require_stated_prompt(record, chosen[:shared])
    return _answered(record, chosen[:shared], [chosen[shared:], rejected[shared:]])


def _require_stated_prompt(record: Record, shared: list[Message]) -> None:
    """Many sets have a `prompt` beside whole conversations. One that says more than those would be lost."""
    if not is_given(record.get("prompt")):
        return
    for stated in to_messages(as_turns(_given(record["prompt"], "prompt"), "user", "prompt")):
        if not any(stated["content"].strip() in message["content"] for message in shared):
            raise BadRow(
                f"chosen and rejected are whole conversations, without the prompt's {shown(stated['content'])}: "
                "to pass over the prompt, give --ignore-fields prompt"
            )


def _split_texts(texts: list[str]) -> list[Row]:
    """Two whole texts, whose prompt is the characters that they have in common."""
    if texts[0] == texts[1]:
        raise BadRow("chosen and rejected are the same answer")
    prompt = os.path.commonprefix(texts).removesuffix(" ")  # a space belongs to the word after it
    if not prompt.strip():
        raise BadRow("there is no prompt, and chosen and rejected start differently: give --columns prompt=FIELD")
    for side, text in zip(SIDES, texts, strict=True):
        if not text[len(prompt) :].strip():
            raise BadRow(f"{side} is empty after what both texts start with")
    return [{"prompt": prompt, "completion": text[len(prompt) :]} for text in texts]
