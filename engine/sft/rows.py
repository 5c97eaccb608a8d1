"""Messages, ShareGPT, Alpaca, Self-Instruct, prompt/completion and plain text, as two kinds of row.

A conversation has `messages`, `tools`, and `first`, the index of the first message that may be taught. The other kind
has `prompt` and `completion`. Either may have `weight` and `extra`, and a conversation `chat_template_kwargs`.
"""

from typing import Any, NamedTuple

from engine.data.values import BadRow, as_list, as_text, shown
from engine.sft.messages import (
    Record,
    first_given,
    is_given,
    is_taught,
    refuse_media,
    to_messages,
    to_tools,
    weight_of,
)

Row = dict[str, Any]

# A table's first line is a header if it has one of these.
NAMES = {"messages", "conversations", "instruction", "input", "output", "system", "history", "tools"}
NAMES |= {"context", "prompt", "completion", "question", "answer", "text"}

TEXTS = "prompt/completion"  # the name of a format

_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages")
_VERDICTS = ("label", "kto_tag")
_ANSWERS = ("output", "answer", "response", "outputs", "answers")


class Converted(NamedTuple):
    """The name of a record's format, and its rows: several where it holds several answers."""

    format: str
    rows: list[Row]


def convert(record: Record | list[Any]) -> Converted:
    """The rows of one record. Raises BadRow for any that can't be trained on as it was meant."""
    if isinstance(record, list):
        record = name_columns(record)
    refuse_media(record)
    _refuse_preferences(record)
    converted = _by_format(record)
    _refuse_verdicts(record, converted.format)

    weight = weight_of(record)
    if weight == 0:
        raise BadRow("the row is marked as not to be trained on")
    for row in converted.rows:
        if weight != 1:
            row["weight"] = weight
        if "extra" in record:
            row["extra"] = record["extra"]
    return converted


def name_columns(cells: list[Any]) -> Record:
    """A line of a table that has no header, as a record."""
    if len(cells) > 2:
        raise BadRow(f"can't tell what {len(cells)} columns are: add a header, or --columns prompt=1 completion=2")
    names = ("prompt", "completion") if len(cells) == 2 else ("text",)
    return dict(zip(names, cells, strict=False))


def _refuse_preferences(record: Record) -> None:
    found = [name for name in _PREFERENCES if name in record and is_given(record[name])]
    if found:
        advice = ["--columns completion=chosen"] if "chosen" in found else []
        if others := [name for name in found if name != "chosen"]:
            advice.append(f"--ignore-fields {' '.join(others)}")
        raise BadRow(
            f"{' and '.join(found)}: this is preference data, and supervised fine-tuning learns from one answer. "
            f"Use lora_dpo.py, or to train on the better one alone, give {' '.join(advice)}"
        )


def _refuse_verdicts(record: Record, format: str) -> None:
    for name in _VERDICTS:
        if name not in record or not is_given(record[name]):
            continue
        if format == "plain text":
            raise BadRow(
                f"the text has a {name}: to teach it as the answer give --columns prompt=text completion={name}, "
                f"and to pass over it --ignore-fields {name}"
            )
        verdict = str(record[name]).strip().lower()
        if verdict in ("false", "0", "0.0"):
            raise BadRow(f"{name}: {verdict} marks an answer not to give, and training on it would teach it")
        if verdict not in ("true", "1", "1.0"):
            raise BadRow(
                f"can't tell what {name} {shown(record[name])} means: pass over it with --ignore-fields {name}"
            )


def _by_format(record: Record) -> Converted:
    if is_given(record.get("messages")):
        return Converted("messages", [conversation(record, as_list(record["messages"], "messages"))])
    if is_given(record.get("conversations")):
        return Converted("ShareGPT", [conversation(record, as_list(record["conversations"], "conversations"))])
    if isinstance(record.get("prompt"), list) or isinstance(record.get("completion"), list):
        return Converted("prompt/completion messages", [_prompted_conversation(record)])
    if "instruction" in record and is_given(record.get("instances")):
        return Converted("Self-Instruct", _instances(record))
    if "instruction" in record:
        return Converted("Alpaca", _exchanges(record, "instruction", record))
    if "question" in record and any(name in record for name in _ANSWERS):
        return Converted("question/answer", _exchanges(record, "question", record))
    if "prompt" in record or "completion" in record:
        prompt = as_text(record.get("prompt"), "prompt")
        completion = as_text(record.get("completion"), "completion")
        return Converted(TEXTS, [_completion(record, prompt, completion)])
    if "text" in record:
        return Converted("plain text", [_completion(record, "", as_text(record["text"], "text"))])
    if "messages" in record or "conversations" in record:
        raise BadRow("there is no assistant turn to learn from")
    raise BadRow(
        f"no known format has the fields {', '.join(map(repr, record))}: "
        "name them with --columns prompt=FIELD completion=FIELD"
    )


def _completion(record: Record, prompt: str, completion: str) -> Row:
    if first_given(record, "thinking", "reasoning_content") is not None:
        raise BadRow("reasoning needs a chat template, so make it a conversation: --columns question=… answer=…")
    return {"prompt": prompt, "completion": completion}


def as_turns(value: object, role: str, what: str) -> list[Any]:
    """A list of turns as it is, or a text as one turn in this role."""
    if isinstance(value, list):
        return value
    return [{"role": role, "content": as_text(value, what)}]


def _prompted_conversation(record: Record) -> Row:
    """The prompt's own assistant turns are context."""
    completion = as_turns(record.get("completion"), "assistant", "completion")
    answer = to_messages(completion)
    if answer and answer[0]["role"] in ("system", "user"):  # it repeats the prompt, and ends with the answer
        return conversation(record, completion, first=len(answer) - 1)
    prompt = as_turns(record.get("prompt"), "user", "prompt")
    return conversation(record, prompt + completion, first=len(to_messages(prompt)))


def _instances(record: Record) -> list[Row]:
    rows = []
    for instance in as_list(record["instances"], "instances"):
        if not isinstance(instance, dict):
            raise BadRow(f"an instance needs an input and an output, unlike {shown(instance)}")
        rows += _exchanges(record, "instruction", instance)
    return rows


def _answers(instance: Record) -> list[str]:
    """One answer, or each of a list: plain, or as SQuAD nests it."""
    given = first_given(instance, *_ANSWERS)
    if isinstance(given, dict) and "text" in given:
        given = given["text"]
    listed = given if isinstance(given, list) and given else [given]
    texts = [answer.get("text", answer) if isinstance(answer, dict) else answer for answer in listed]
    name = next((name for name in _ANSWERS if name in instance), "output")
    return list(dict.fromkeys(as_text(text, name) for text in texts))


def alpaca_prompt(record: Record, asked: str, instance: Record) -> list[Any]:
    """The turns of the history, then the field `asked` with the input of `instance` as the user's."""
    inputs = [as_text(instance.get(name), name, True) for name in ("input", "context")]
    question = "\n\n".join(text for text in (as_text(record[asked], asked), *inputs) if text)
    turns = []
    for pair in as_list(record.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("history must be a list of [question, answer] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return [*turns, {"role": "user", "content": question}]


def _exchanges(record: Record, asked: str, instance: Record) -> list[Row]:
    """A conversation for each answer. `instance` has the input and the answers, and is often the record itself."""
    turns = alpaca_prompt(record, asked, instance)
    return [conversation(record, [*turns, {"role": "assistant", "content": text}]) for text in _answers(instance)]


def conversation(record: Record, turns: list[Any], first: int = 0) -> Row:
    """The row of these turns, with the record's system prompt and tools. Messages before `first` are context."""
    messages = to_messages(turns)
    taught = [message for message in messages[first:] if is_taught(message)]
    if not taught:
        raise BadRow("there is no assistant turn to learn from")

    reasoning = as_text(first_given(record, "thinking", "reasoning_content"), "the row's reasoning", True)
    if reasoning.strip() and taught[-1].setdefault("reasoning_content", reasoning) != reasoning:
        raise BadRow("the row and its last answer each have reasoning of their own")
    if messages[0]["role"] != "system" and is_given(record.get("system")):
        messages.insert(0, {"role": "system", "content": as_text(record["system"], "system")})
        first += 1
    elif dict.get(record, "system") == messages[0]["content"]:
        record.get("system")  # it is only repeated, so it counts as read

    row: Row = {"messages": messages, "tools": to_tools(first_given(record, "tools", "functions")), "first": first}
    variables = first_given(record, "chat_template_kwargs")
    if variables is not None:
        if not isinstance(variables, dict):
            raise BadRow(f"chat_template_kwargs must be an object, not {shown(variables)}")
        row["chat_template_kwargs"] = dict(variables.items())
    return row
