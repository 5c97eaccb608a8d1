"""From a row of chat data to the prompt that the model goes on from, and from its answer back to text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from engine.data.values import BadRow, as_text
from engine.errors import Doubt
from engine.models.generation import Answer
from engine.sft import rows as chat_rows
from engine.sft.format import ChatFormat
from engine.sft.messages import refuse_media
from engine.sft.rows import Row

_DUMMY_ANSWER = {"role": "assistant", "content": "…"}  # the answer without which no row is made


class Question(NamedTuple):
    """The name of a record's format, and its prompt as `Tokenizer.markup` takes it."""

    format: str
    text: str
    is_conversation: bool


def question(name: str, row: Row, chat: ChatFormat) -> Question:
    """The prompt that training would have shown before the row's last answer."""
    if "messages" not in row:
        transcript = chat.completion(row["prompt"], "")
        return Question(name, transcript.text[: transcript.spans[0].start], False)

    messages = list(row["messages"])
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] == "system":
        raise BadRow("there is no user's turn to answer")
    variables = chat.protected({**row.get("chat_template_kwargs", {}), "tools": row["tools"]})
    render = chat.template_for(row).bound(variables)
    return Question(name, render(chat.protected(messages), prompt=True), True)


def doubts(question: Question, record: dict[str, Any] | list[Any], chat: ChatFormat) -> Iterator[Doubt]:
    """About a prompt that is continued as plain text."""
    if question.is_conversation:
        return
    is_spelt = bool(chat.spelt_tokens(record))
    if is_spelt:
        problem = "a prompt holds a special token, which is taken as its spelling"
        yield Doubt("special-tokens", problem, "if it is already rendered, give --parse-special-tokens")
    added = chat.tokenizer.stock.added_tokens_decoder.values()
    is_rendered = is_spelt or any(token.special and token.content in question.text for token in added)
    is_as_in_training = isinstance(record, dict) and not {"completion", "chosen"}.isdisjoint(record)
    if chat.templates and not (is_rendered or is_as_in_training):
        problem = "this is a chat model, and a prompt is continued as plain text, with no template"
        yield Doubt("no-template", problem, "to ask it as a question give --columns question=FIELD")


def unanswered(record: dict[str, Any]) -> tuple[str, Row]:
    """The format's name, and a row whose `messages` or `prompt` hold what is asked."""
    refuse_media(record)
    # Looking at them also keeps them from being reported as unread.
    answers = [record.get(name) for name in ("completion", *chat_rows.ANSWERS)]
    name = chat_rows.recognise(record)
    if name not in (chat_rows.MESSAGES, chat_rows.SHAREGPT) and any(map(_is_turns, answers)):
        name = chat_rows.PROMPT_MESSAGES
    if name == chat_rows.SELF_INSTRUCT:
        raise BadRow("a row gets one answer, so give each of its instances a row with the instruction and its input")
    if name and name not in (chat_rows.TEXTS, chat_rows.PLAIN_TEXT):
        return name, chat_rows.conversation(record, [*chat_rows.turns_of(record, name), _DUMMY_ANSWER])
    for field in ("prompt", "text"):
        if field in record:
            return chat_rows.PLAIN_TEXT, {"prompt": as_text(record[field], field)}
    raise BadRow(f"nothing to answer among the fields {', '.join(map(repr, record))}: give --columns question=FIELD")


def _is_turns(answer: object) -> bool:
    return isinstance(answer, list) and any(isinstance(turn, dict) and "role" in turn for turn in answer)


def answer_text(chat: ChatFormat, prompt: list[int], answer: Answer) -> str:
    """Without the token that ended it. Decoded on its own, it would lose its first space in some vocabularies."""
    decode = chat.tokenizer.stock.decode
    ids = answer.ids[:-1] if answer.finished else answer.ids
    return decode(prompt + ids)[len(decode(prompt)) :]
