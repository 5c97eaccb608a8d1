"""Messages, ShareGPT, Alpaca, prompt/completion and plain text, as one kind of row."""

import json
from collections.abc import Sequence
from typing import Any

from engine.data import index, sets, stdlib
from engine.data.values import BadRow, as_list, as_number, as_text, first_key, shown
from engine.distributed import World
from engine.sft.chat import Renderer

NAMES = {"messages", "conversations", "instruction", "input", "output", "system", "history", "tools"}
NAMES |= {"context", "prompt", "completion", "question", "answer", "text"}
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "developer": "system",
}


def _message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise BadRow(f"a message needs a role and a content, unlike {shown(turn)}")
    named = as_text(turn.get("role", turn.get("from")), "a message's role").strip().lower()
    role, content = _ROLES.get(named, named), turn.get("content", turn.get("value"))
    if role not in ("system", "user", "assistant", "tool"):
        raise BadRow(f"unknown role {named!r}")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise BadRow("only text can be trained on, and a message holds something else")
        content = "".join(as_text(part.get("text"), "a message's text", True) for part in content)
    if (weight := 1 if turn.get("weight") is None else as_number(turn["weight"], "a message's weight")) not in (0, 1):
        raise BadRow("a message's weight must be 0 or 1")
    calls = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if turn.get(key)}
    return {
        "role": role,
        "content": as_text(content, "a message's content", role != "assistant" or bool(calls)),
        **calls,
    } | ({} if weight else {"weight": 0})


def _turns(record: dict[str, Any]) -> tuple[str, list[Any]] | None:
    if key := first_key(record, ("messages", "conversations")):
        return "messages" if key == "messages" else "ShareGPT", as_list(record[key], key)
    if isinstance(record.get("prompt"), list):
        return "prompt/completion messages", record["prompt"] + as_list(record.get("completion"), "completion")
    if "instruction" in record or {"question", "answer"} <= record.keys():
        asked, answered = ("instruction", "output") if "instruction" in record else ("question", "answer")
        text = "\n\n".join(
            filter(
                None,
                (as_text(record[asked], asked), as_text(record.get("input") or record.get("context"), "input", True)),
            )
        )
        pairs = [*as_list(record.get("history"), "history"), [text, as_text(record.get(answered), answered)]]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRow("history must be a list of [question, answer] pairs")
        turns = [{"role": r, "content": c} for pair in pairs for r, c in zip(("user", "assistant"), pair, strict=True)]
        return "Alpaca" if asked == "instruction" else "question/answer", turns
    return None


def convert(record: Any) -> tuple[str, dict[str, Any]]:
    """The format's name, and a row with `messages` or with `prompt` and `completion`."""
    if isinstance(record, list):
        if len(record) > 2:
            raise BadRow(f"can't tell what {len(record)} columns are: add a header, or --columns prompt=1 completion=2")
        record = dict(zip(("prompt", "completion") if len(record) == 2 else ("text",), record, strict=False))
    if record.get("images"):
        raise BadRow("only text can be trained on, and the row has pictures")
    if found := _turns(record):
        messages = [_message(turn) for turn in found[1]]
        # A prompt's own assistant turns are context.
        first = len(record["prompt"]) if found[0].startswith("prompt") else 0
        if not any(message["role"] == "assistant" and "weight" not in message for message in messages[first:]):
            raise BadRow("there is no assistant turn to learn from")
        if record.get("system") and messages[0]["role"] != "system":
            messages, first = [{"role": "system", "content": as_text(record["system"], "system")}, *messages], first + 1
        try:
            tools = json.loads(record["tools"] or "[]") if isinstance(record.get("tools"), str) else record.get("tools")
        except ValueError:
            raise BadRow("tools is not valid JSON") from None
        return found[0], {"messages": messages, "tools": tools or None, "first": first}
    if "prompt" in record or "completion" in record:
        prompt = as_text(record.get("prompt"), "prompt")
        return "prompt/completion", {"prompt": prompt, "completion": as_text(record.get("completion"), "completion")}
    if "text" in record:
        return "plain text", {"prompt": "", "completion": as_text(record["text"], "text")}
    raise BadRow(f"no known format has the fields {shown(list(record))}: name them with --columns prompt=FIELD …")


def read(
    sources: Sequence[str], cfg: Any, world: World, name: str, renderer: Renderer, split: str = "train"
) -> index.Rows:
    def fill(builder: index.Builder) -> None:
        builder.prose = True

        def take(record: Any, place: str) -> None:
            kind, row = convert(record)
            for loss in renderer.check(**row) if "messages" in row else ():
                builder.warn(place, loss)
            builder.recognised(place.rpartition(":")[0], kind)
            builder.add(row, place)

        for source in sources:
            builder.read(source, NAMES, take)

    rows = world.host_first(lambda: index.index(sources, cfg, split, fill, renderer.fingerprint))
    rows.report(name, f"{len(rows):,} examples")
    return rows


def load(cfg: Any, world: World, renderer: Renderer) -> tuple[index.Rows, dict[str, index.Rows]]:
    """The training set and the dev sets; without `--train`, docstrings from the standard library."""
    return sets.load(
        cfg,
        world,
        lambda paths, name, train: read(paths, cfg, world, name, renderer, "dev" if train else "train"),
        lambda: stdlib.embedded(stdlib.docstrings, {"train": 160, "dev": 40}),
    )
