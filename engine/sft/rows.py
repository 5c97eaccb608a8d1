"""Messages, ShareGPT, Alpaca, Self-Instruct, prompt/completion and plain text, as two kinds of row.

A conversation has `messages`, `tools`, and `first`, the index of the first message that the loss may be on. The other
kind has `prompt` and `completion`. Either may have `weight` and `extra`, and a conversation `chat_template_kwargs`.
"""

from typing import Any, NamedTuple

from engine.data.values import BadRow, as_list, as_text, shown
from engine.sft.messages import (
    Record,
    first_given,
    is_given,
    is_supervised,
    refuse_media,
    to_messages,
    to_tools,
    weight_of,
)

Row = dict[str, Any]

# A table's first line is a header if it has one of these.
NAMES = {"messages", "conversations", "instruction", "input", "output", "system", "history", "tools"}
NAMES |= {"context", "prompt", "completion", "question", "answer", "text"}

# The formats, by the names under which they are reported.
MESSAGES = "messages"
SHAREGPT = "ShareGPT"
PROMPT_MESSAGES = "prompt/completion messages"
SELF_INSTRUCT = "Self-Instruct"
ALPACA = "Alpaca"
QUESTION = "question/answer"
TEXTS = "prompt/completion"
PLAIN_TEXT = "plain text"

_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages")
_VERDICTS = ("label", "kto_tag")
ANSWERS = ("output", "answer", "response", "outputs", "answers")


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
        if format == PLAIN_TEXT:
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


def recognise(record: Record, is_answered: bool = False) -> str | None:
    """A record's format, for training, preference tuning and prediction alike. It need not hold an answer.

    `is_answered` says that it has answers in fields that only the caller knows.
    """
    if is_given(record.get("messages")):
        return MESSAGES
    if is_given(record.get("conversations")):
        return SHAREGPT
    if isinstance(record.get("prompt"), list) or isinstance(record.get("completion"), list):
        return PROMPT_MESSAGES
    # In a table that mixes formats, an empty cell may stand beside the one that is meant.
    if "instruction" in record and (is_given(record["instruction"]) or "question" not in record):
        return SELF_INSTRUCT if is_given(record.get("instances")) else ALPACA
    has_texts = any(name in record for name in ("prompt", "completion", "text"))
    if "question" in record and (is_answered or any(name in record for name in ANSWERS) or not has_texts):
        return QUESTION
    if "prompt" in record or "completion" in record:
        return TEXTS
    return PLAIN_TEXT if "text" in record else None


def turns_of(record: Record, format: str) -> list[Any]:
    """The turns of a record in a conversational format, without any answer that has a field of its own."""
    if format in (MESSAGES, SHAREGPT):
        field = "messages" if format == MESSAGES else "conversations"
        return as_list(record[field], field)
    if format == PROMPT_MESSAGES:
        return as_turns(record.get("prompt"), "user", "prompt")
    return _alpaca_prompt(record, "question" if format == QUESTION else "instruction", record)


def _by_format(record: Record) -> Converted:
    format = recognise(record)
    if format in (MESSAGES, SHAREGPT):
        return Converted(format, [conversation(record, turns_of(record, format))])
    if format == PROMPT_MESSAGES:
        return Converted(format, [_prompted_conversation(record)])
    if format == SELF_INSTRUCT:
        return Converted(format, _instances(record))
    if format == ALPACA or (format == QUESTION and any(name in record for name in ANSWERS)):
        return Converted(format, _exchanges(record, turns_of(record, format), record))
    if format == TEXTS:
        prompt = as_text(record.get("prompt"), "prompt")
        completion = as_text(record.get("completion"), "completion")
        return Converted(format, [_completion(record, prompt, completion)])
    if format == PLAIN_TEXT:
        return Converted(format, [_completion(record, "", as_text(record["text"], "text"))])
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
        rows += _exchanges(record, _alpaca_prompt(record, "instruction", instance), instance)
    return rows


def _answers(instance: Record) -> list[str]:
    """One answer, or each of a list: plain, or as SQuAD nests it."""
    given = first_given(instance, *ANSWERS)
    if isinstance(given, dict) and "text" in given:
        given = given["text"]
    listed = given if isinstance(given, list) and given else [given]
    texts = [answer.get("text", answer) if isinstance(answer, dict) else answer for answer in listed]
    name = next((name for name in ANSWERS if name in instance), "output")
    return list(dict.fromkeys(as_text(text, name) for text in texts))


def _alpaca_prompt(record: Record, asked: str, instance: Record) -> list[Any]:
    """The turns of the history, then the field `asked` with the input of `instance` as the user's."""
    inputs = [as_text(instance.get(name), name, True) for name in ("input", "context")]
    question = "\n\n".join(text for text in (as_text(record[asked], asked), *inputs) if text)
    turns = []
    for pair in as_list(record.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("history must be a list of [question, answer] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return [*turns, {"role": "user", "content": question}]


def _exchanges(record: Record, turns: list[Any], instance: Record) -> list[Row]:
    """A conversation for each answer. `instance` has the answers, and is often the record itself."""
    return [conversation(record, [*turns, {"role": "assistant", "content": text}]) for text in _answers(instance)]


def conversation(record: Record, turns: list[Any], first: int = 0) -> Row:
    """The row of these turns, with the record's system prompt and tools. Messages before `first` are context."""
    messages = to_messages(turns)
    supervised = [message for message in messages[first:] if is_supervised(message)]
    if not supervised:
        raise BadRow("there is no assistant turn to learn from")

    reasoning = as_text(first_given(record, "thinking", "reasoning_content"), "the row's reasoning", True)
    if reasoning.strip() and supervised[-1].setdefault("reasoning_content", reasoning) != reasoning:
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
