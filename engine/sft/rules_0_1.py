"""The rules by which zeroloop 0.1 read rows and chose the taught tokens, so that a run that it began ends as it would.

They are part of that release's stored format, faults included: change nothing here that changes a row or a token.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine import files
from engine.data.values import BadRow, as_list, as_number, as_text, first_key, shown
from engine.errors import UserError
from engine.models.text import Tokenizer
from engine.sft.format import ChatFormat
from engine.sft.messages import Message, Record
from engine.sft.options import DAY_OF_0_1, Chat
from engine.sft.rows import Converted, Row, name_columns
from engine.sft.template import Render
from engine.sft.turns import Span, Transcript

_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ROLES |= {"developer": "system"}


def _message(turn: object) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"a message needs a role and a content, unlike {shown(turn)}")
    written_role = as_text(turn.get("role", turn.get("from")), "a message's role").strip().lower()
    role = _ROLES.get(written_role, written_role)
    if role not in ("system", "user", "assistant", "tool"):
        raise BadRow(f"unknown role {written_role!r}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise BadRow("only text can be trained on, and a message holds something else")
        content = "".join(as_text(part.get("text"), "a message's text", True) for part in content)
    weight = 1 if turn.get("weight") is None else as_number(turn["weight"], "a message's weight")
    if weight not in (0, 1):
        raise BadRow("a message's weight must be 0 or 1")

    others = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if turn.get(key)}
    may_be_empty = role != "assistant" or bool(others)
    message = {"role": role, "content": as_text(content, "a message's content", may_be_empty), **others}
    return message if weight else message | {"weight": 0}


def _alpaca_turns(record: Record, asked: str, answered: str) -> list[Any]:
    question = as_text(record[asked], asked)
    context = as_text(record.get("input") or record.get("context"), "input", True)
    if context:
        question += "\n\n" + context
    turns = []
    for pair in [*as_list(record.get("history"), "history"), [question, as_text(record.get(answered), answered)]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("history must be a list of [question, answer] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return turns


def _conversation(record: Record, turns: list[Any], first: int = 0) -> Row:
    messages = [_message(turn) for turn in turns]
    if not any(message["role"] == "assistant" and "weight" not in message for message in messages[first:]):
        raise BadRow("there is no assistant turn to learn from")
    if record.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(record["system"], "system")})
        first += 1
    tools = record.get("tools")
    if isinstance(tools, str):
        try:
            tools = json.loads(tools or "[]")
        except ValueError:
            raise BadRow("tools is not valid JSON") from None
    return {"messages": messages, "tools": tools or None, "first": first}


def convert(record: Record | list[Any]) -> tuple[str, Row]:
    """The name of a record's format, and its row."""
    if isinstance(record, list):
        record = name_columns(record)
    if record.get("images"):
        raise BadRow("only text can be trained on, and the row has pictures")
    key = first_key(record, ("messages", "conversations"))
    if key:
        return "messages" if key == "messages" else "ShareGPT", _conversation(record, as_list(record[key], key))
    if isinstance(record.get("prompt"), list):
        turns = record["prompt"] + as_list(record.get("completion"), "completion")
        return "prompt/completion messages", _conversation(record, turns, first=len(record["prompt"]))
    if "instruction" in record:
        return "Alpaca", _conversation(record, _alpaca_turns(record, "instruction", "output"))
    if "question" in record and "answer" in record:
        return "question/answer", _conversation(record, _alpaca_turns(record, "question", "answer"))
    if "prompt" in record or "completion" in record:
        prompt = as_text(record.get("prompt"), "prompt")
        return "prompt/completion", {"prompt": prompt, "completion": as_text(record.get("completion"), "completion")}
    if "text" in record:
        return "plain text", {"prompt": "", "completion": as_text(record["text"], "text")}
    raise BadRow(f"no known format has the fields {shown(list(record))}: name them with --columns prompt=FIELD …")


class FormatOf01(ChatFormat):
    """A conversation is one transcript, in which a turn that the template has rewritten is looked for by its text."""

    def __init__(self, tokenizer: Tokenizer, settings: Chat) -> None:
        if settings.parse_special_tokens or settings.day not in (None, DAY_OF_0_1):
            raise UserError("a run that zeroloop 0.1 began takes no --day or --parse-special-tokens: use another --out")
        super().__init__(tokenizer, replace(settings, day=DAY_OF_0_1))
        self.templates = {name: template for name, template in self.templates.items() if name == "default"}
        self.template: str | None = self.templates["default"].text if self.templates else None
        self.fingerprint = files.digest(self.template)[:16]

    def convert(self, record: Record | list[Any]) -> Converted:
        """A record's row."""
        name, row = convert(record)
        return Converted(name, [row])

    def check(self, row: Row) -> list[str]:
        """Raises BadRow if the template refuses a row. Else it says what the template loses."""
        if "messages" not in row:
            return []
        text, spans = self._transcript(row)
        given = {"tools": row["tools"], "reasoning_content": any("reasoning_content" in m for m in row["messages"])}
        lost = [name for name in given if given[name] and name not in self.template_for(row).text]
        warnings = [f"the chat template leaves out {name}" for name in lost]
        if not all(self.tokenizer.pattern.search(text, span.start, span.end) for span in spans):
            warnings.append("the chat template ends a turn with no special token, so the model may not learn to stop")
        return warnings

    def transcripts(self, row: Row) -> Iterator[Transcript]:
        """The one text that the model reads for a row."""
        return iter([self._transcript(row)]) if "messages" in row else super().transcripts(row)

    def _transcript(self, row: Row) -> Transcript:
        template = self.template_for(row)
        messages = self.protected(row["messages"])
        if any("tool_calls" in message for message in messages) and "tool_calls" not in template.text:
            raise BadRow("the chat template would drop this row's tool_calls")
        render = template.as_given({"tools": self.protected(row["tools"])})
        text = render(messages)
        spans = []
        end = 0
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                start, end = self._find(text, render, messages[: at + 1], end)
                if at >= row["first"] and "weight" not in message:
                    spans.append(Span(start, end, at))
        return Transcript(text, spans)

    def _find(self, text: str, render: Render, messages: list[Message], after: int) -> tuple[int, int]:
        """Where the last of `messages` lies in the whole conversation's text."""
        *history, message = messages
        said = message["content"].rpartition("</think>")[2].strip()
        prompt = render(history, prompt=True) if history else None
        earlier = render(history) if history else ""
        if text.startswith(earlier):
            after = max(after, len(earlier))
        start = len(prompt) if prompt is not None and text.startswith(prompt) else text.find(said, after)
        if start < 0:
            raise BadRow("the chat template drops or rewrites an assistant turn")

        written = render(messages)
        if text.startswith(written):
            return start, len(written.rstrip())
        end = max(start, text.find(said, start)) + len(said)
        marker = self.tokenizer.pattern.search(text, end)
        if marker and ("tool_calls" in message or not text[end : marker.start()].strip()):
            return start, marker.end()
        return start, end
