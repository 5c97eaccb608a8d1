"""What a chat template leaves out of a conversation.

A short text may turn up anywhere by chance, so we render a probe: a conversation of the same shape, in which each text
is a numbered sentinel. Most rows of a set have one of a few shapes, so the result is cached.
"""

import functools
import json
import re
from collections.abc import Iterable

from engine.data.values import BadRow
from engine.errors import Doubt
from engine.sft.messages import Message
from engine.sft.rows import Row
from engine.sft.template import Template
from engine.sft.turns import Turn, supervised_messages, turns

_SENTINELS = re.compile(r"zqxj\d+[a-z]+\d*jxqz")
_TOOLS_SENTINEL = "zqxj0tools0jxqz"
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}, "required": ["at"]}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOLS_SENTINEL, "description": "Looks", "parameters": _PARAMETERS}}
]
_ADVICE = "give --chat-template one that keeps it"
_ENDLESS = Doubt(
    "template",
    "the chat template ends a turn with no special token, so the model may not learn to stop",
    "give --chat-template one that does",
)
_NO_TOOLS = Doubt("template", "the chat template leaves out tools", "give --chat-template one that keeps them")


def _sentinel(message: int, part: str, number: int = 0) -> str:
    return f"zqxj{message}{part}{number}jxqz"


def _probe_message(message: Message, at: int, call_ids: dict[object, str]) -> Message:
    def renumbered(call_id: object) -> str:
        return call_ids.setdefault(str(call_id), f"call{len(call_ids):05}")

    probe: Message = message | {"content": _sentinel(at, "content") if message["content"].strip() else ""}
    if "weight" in message:
        probe["weight"] = int(message["weight"] > 0)
    if "name" in message:
        probe["name"] = "look"
    if "reasoning_content" in message:
        probe["reasoning_content"] = _sentinel(at, "reasoning")
    if "tool_call_id" in message:
        probe["tool_call_id"] = renumbered(message["tool_call_id"])
    if "tool_calls" in message:
        probe["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            function = {"name": _sentinel(at, "name", number), "arguments": {"at": _sentinel(at, "argument", number)}}
            identity = {"id": renumbered(call["id"])} if "id" in call else {}
            probe["tool_calls"].append({**identity, "type": "function", "function": function})
    return probe


def _probe(row: Row) -> Row:
    call_ids: dict[object, str] = {}
    return {
        "messages": [_probe_message(message, at, call_ids) for at, message in enumerate(row["messages"])],
        "tools": _TOOLS if row["tools"] else None,
        "first": row["first"],
        "chat_template_kwargs": row.get("chat_template_kwargs", {}),
    }


def _require(message: Message, at: int, parts: tuple[str, ...], found: set[str]) -> None:
    for part in parts:
        if not found.issuperset(_SENTINELS.findall(json.dumps(message.get(part)))):
            raise BadRow(f"the chat template drops the {part} of message {at + 1} ({message['role']}): {_ADVICE}")


@functools.lru_cache(256)
def _check_probe(template: Template, encoded: str) -> tuple[Doubt, ...]:
    row = json.loads(encoded)
    doubts = []
    found: set[str] = set()
    for turn in turns(template, row):
        supervised = set(_SENTINELS.findall(turn.answer))
        _require(
            row["messages"][turn.message], turn.message, ("content", "tool_calls", "reasoning_content"), supervised
        )
        found |= supervised | set(_SENTINELS.findall(turn.recent))
        if not template.last_marker(turn.answer):
            doubts.append(_ENDLESS)

    # Templates drop the reasoning of earlier turns on purpose, so that is not asked of context.
    for at, message in enumerate(row["messages"][: supervised_messages(row)[-1]]):
        _require(message, at, ("content", "tool_calls"), found)
    if row["tools"] and _TOOLS_SENTINEL not in found:
        doubts.append(_NO_TOOLS)
    return tuple(doubts)


def _require_real_content(turn: Turn, content: str) -> None:
    """Some templates act on what a text holds: they cut a thought out of an answer, say."""
    if content.strip() in turn.answer:
        return
    written = "".join(turn.answer.split())
    for part in re.split("</?think>", content):
        if "".join(part.split()) not in written:
            raise BadRow(f"the chat template drops a part of message {turn.message + 1} (assistant): {_ADVICE}")


def check(template: Template, row: Row, rendered: Iterable[Turn]) -> list[Doubt]:
    """Raises BadRow if the template refuses a conversation or drops any of it. `rendered` are the row's `turns`."""
    doubts = []
    for turn in rendered:
        _require_real_content(turn, row["messages"][turn.message]["content"])
        if turn.skipped:
            problem = (
                f"the chat template's prompt ends with {turn.skipped!r}, and it writes this turn otherwise, "
                "so the model would be trained after another prompt than it is served with"
            )
            doubts.append(Doubt("template", problem, "give the turn its reasoning, or use another --chat-template"))
    return list(dict.fromkeys([*_check_probe(template, json.dumps(_probe(row))), *doubts]))
