"""A conversation's messages and tools, from the ways in which people write them to the one that templates read."""

import json
from typing import Any

from engine.data.values import BadRow, as_list, as_number, as_text, shown

Record = dict[str, Any]  # an object as a file has it
# `role` and `content`; and where they apply `tool_calls`, `tool_call_id`, `name`, `reasoning_content` and `weight`.
Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # their content is a call, in JSON
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = tuple(kind + end for kind in ("image", "audio", "video") for end in ("", "s", "_url", "_path"))
_SWITCHES = ("loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")  # false leaves it out of the loss
_MASKED = "masked"  # true leaves it out of the loss
_FACTORS = ("weight", "loss_scale")


def is_given(value: object) -> bool:
    """Whether a field holds anything. Unlike `bool`, this is true of 0 and false."""
    return value is not None and value not in ("", [], {})


def first_given(record: Record, *names: str) -> Any:
    """The value of the first of these fields that holds anything, or None."""
    for name in names:
        if name in record and is_given(record[name]):
            return record[name]
    return None


def refuse_media(record: Record) -> None:
    """Raises BadRow for a row or a message with pictures, sound or film."""
    for name in _MEDIA:
        if name in record and record[name]:
            raise BadRow(f"only text can be trained on, and there is something in {name}")


def weight_of(record: Record) -> float:
    """What a row or a message counts for in the loss, by all the fields that say so."""
    weight = 1.0
    for name in (*_SWITCHES, _MASKED, *_FACTORS):
        if name not in record or not is_given(record[name]):
            continue
        number = as_number(record[name], name)
        if name not in _FACTORS and number not in (0, 1):
            raise BadRow(f"{name} must be true or false, not {shown(record[name])}")
        if number < 0:
            raise BadRow(f"{name} must be 0 or more, not {shown(record[name])}")
        weight *= 1 - number if name == _MASKED else number
    return weight


def is_supervised(message: Message) -> bool:
    """Whether the loss is on this message."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _from_json(value: object, what: str) -> Any:
    """The value, or the one that it spells out."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise BadRow(f"{what} is not valid JSON: {shown(value)}") from None


def _as_function(entry: object, what: str) -> Record:
    """A tool or a call in OpenAI's form: the name and the rest under `function`."""
    entry = _from_json(entry, what)
    if not isinstance(entry, dict):
        raise BadRow(f"{what} must be an object, not {shown(entry)}")
    entry = dict(entry.items())
    if isinstance(entry.get("function"), dict):
        return entry if "type" in entry else {"type": "function", **entry}
    identity = {"id": entry.pop("id")} if "id" in entry else {}
    entry.pop("type", None)
    return {**identity, "type": "function", "function": entry}


def to_tools(value: object) -> list[Record] | None:
    """The tools that a row offers, or None."""
    if not is_given(value):
        return None
    return [_as_function(tool, "a tool") for tool in as_list(_from_json(value, "tools"), "tools")] or None


def _call(entry: object) -> Record:
    call = _as_function(entry, "a tool call")
    function = dict(call["function"].items())
    function["name"] = as_text(function.get("name"), "a tool call's name")
    arguments = _from_json(first_given(function, "arguments", "parameters", "args") or {}, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"a tool call's arguments must be an object, not {shown(arguments)}")
    function["arguments"] = arguments
    return call | {"function": function}


def _calls(value: object) -> list[Record]:
    return [_call(entry) for entry in as_list(_from_json(value, "a tool call"), "tool_calls")]


def _is_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _text_and_reasoning(content: object, role: str) -> tuple[str, str]:
    """A content's text, and the reasoning among its parts."""
    if role == "tool" and isinstance(content, dict | list) and not (content and _is_parts(content)):
        return json.dumps(content, ensure_ascii=False), ""
    if not isinstance(content, list):
        return as_text(content, "a message's content", True), ""
    text = ""
    reasoning = ""
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _TEXT_PARTS:
            text += as_text(part.get("text"), "a message's text", True)
        elif kind in ("thinking", "reasoning"):
            reasoning += as_text(first_given(part, kind, "text"), "a message's reasoning", True)
        else:
            raise BadRow(f"only text can be trained on, and a message holds {shown(kind or part)}")
    return text, reasoning


def _refuse_what_cannot_be_honoured(turn: Record, role: str) -> None:
    refuse_media(turn)
    for name in ("train_detail", "chosen", "rejected"):
        if name in turn and is_given(turn[name]):
            raise BadRow(f"a message has {name}, which supervised fine-tuning can't honour")
    if is_given(turn.get("label")) and str(turn["label"]).lower() not in ("true", "1"):
        raise BadRow(f"a message has the label {shown(turn['label'])}: to leave it out of the loss, give it weight 0")
    for name in _SWITCHES:
        if role != "assistant" and name in turn and is_given(turn[name]) and as_number(turn[name], name):
            raise BadRow(f"only the assistant's turns are taught, and a {role} message has {name} set")


def _message(turn: object) -> tuple[Message, bool]:
    """The message, and whether its role was one of those that stand for a call."""
    if not isinstance(turn, dict):
        raise BadRow(f"a message needs a role and a content, unlike {shown(turn)}")
    written_role = as_text(first_given(turn, "role", "from"), "a message's role").strip().lower()
    if written_role not in _ROLES:
        raise BadRow(f"unknown role {written_role!r}")
    role = _ROLES[written_role]
    _refuse_what_cannot_be_honoured(turn, role)

    content = first_given(turn, "content", "value")
    calls = first_given(turn, "tool_calls", "function_call")
    if written_role in _CALLING_ROLES and not calls:
        calls = content
        content = None
    text, reasoning = _text_and_reasoning(content, role)
    reasoning += as_text(first_given(turn, "reasoning_content", "thinking", "reasoning"), "a message's reasoning", True)
    optional = {
        "tool_calls": _calls(calls) if calls else None,
        "tool_call_id": turn.get("tool_call_id"),
        "name": turn.get("name"),
        "reasoning_content": reasoning if reasoning.strip() else None,
    }
    message = {"role": role, "content": text, **{name: value for name, value in optional.items() if value}}
    does_more = "tool_calls" in message or "reasoning_content" in message
    if does_more and role != "assistant":
        raise BadRow(f"only the assistant reasons and calls tools, and here a {role} message does")
    if role in ("user", "assistant") and not text.strip() and not does_more:
        raise BadRow(f"the {role}'s message is missing or empty")
    weight = weight_of(turn)
    if role != "assistant" and weight not in (0, 1):
        raise BadRow(f"only the assistant's turns are taught, and a {role} message has the weight {weight:g}")
    if weight != 1:
        message["weight"] = weight
    return message, written_role in _CALLING_ROLES


def to_messages(turns: list[Any]) -> list[Message]:
    """Messages from OpenAI's, ShareGPT's or ms-swift's turns. A call in a turn of its own joins the one before."""
    messages: list[Message] = []
    for turn in turns:
        message, is_call = _message(turn)
        last = messages[-1] if messages else {}
        goes_on = is_call and last.get("role") == "assistant" and last.get("weight") == message.get("weight")
        if goes_on and not message["content"] and "reasoning_content" not in message:
            last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
        else:
            messages.append(message)
    return messages
