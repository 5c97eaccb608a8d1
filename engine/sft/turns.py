"""Each turn of a conversation as the model would meet it: the prompt of that moment, and what it should write.

A turn is never looked for by its content. It is what the template adds to the prompt once the turn is there.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.sft.messages import Message, is_supervised
from engine.sft.rows import Row
from engine.sft.template import CUE, Render, Template
from engine.sft.windows import MARK, Windows

_OTHER_ANSWER = {"role": "assistant", "content": "\ufdd2"}  # a noncharacter, with which no real answer starts
_EMPTY_THOUGHT = re.compile(r"(<[^<>]+>)[^<>]*<[^<>]+>\s*")  # a tag that opens, and one that closes


class Span(NamedTuple):
    """Characters of a transcript that are supervised, and the index of the message that they are from."""

    start: int
    end: int
    message: int


class Transcript(NamedTuple):
    """A text that the model reads as one sequence."""

    text: str
    spans: list[Span]


class _Exchange(NamedTuple):
    prompt: str
    answer: str
    skipped: str = ""  # the end of the template's prompt, where the answer does not go on from it


@dataclass(frozen=True)
class Turn:
    """One supervised message. Its prompt is `finished[:settled] + recent`; see `windows`."""

    message: int
    finished: str
    settled: int
    recent: str
    answer: str
    skipped: str
    trailer: str = ""  # what the template writes after the token that ends the turn, such as a line break

    @property
    def span(self) -> Span:
        """Where the answer lies in the text."""
        start = self.settled + len(self.recent)
        return Span(start, start + len(self.answer), self.message)

    def prompt_from(self, start: int) -> str:
        """The prompt without its first characters, which must be settled."""
        return self.finished[start : self.settled] + self.recent

    def goes_on_from(self, earlier: "Turn") -> bool:
        """Whether this turn's prompt holds the earlier one's prompt and answer unchanged."""
        start = min(self.settled, earlier.settled)
        return self.prompt_from(start).startswith(earlier.prompt_from(start) + earlier.answer)


def _shared(*texts: str) -> int:
    return len(os.path.commonprefix(texts))


def _exchange(render: Render, history: list[Message], message: Message) -> _Exchange:
    written = render([*history, message])
    if not history:  # no template renders an empty conversation
        header = _shared(written, render([_OTHER_ANSWER]))
        return _Exchange(written[:header], written[header:])
    prompt = render(history, prompt=True)
    if written.startswith(prompt):
        return _Exchange(prompt, written[len(prompt) :])

    # The template either rewrites the history once the turn is there, or prompts in another way than it writes a turn.
    # The history is then taken from the prompt, and only what follows the last message's text is compared.
    cued = [*history[:-1], history[-1] | {"content": history[-1]["content"] + CUE}]
    generation_prompt = render(cued, prompt=True).rpartition(CUE)[2]
    written = render([*cued, message]).rpartition(CUE)[2]
    if written.startswith(generation_prompt):
        return _Exchange(prompt, written[len(generation_prompt) :])

    header = _shared(generation_prompt, written, render([*cued, _OTHER_ANSWER]).rpartition(CUE)[2])
    rest_of_prompt = generation_prompt[header:]
    answer = written[header:]
    thought = _EMPTY_THOUGHT.fullmatch(rest_of_prompt)
    if thought and not answer.startswith(thought[1]):
        return _Exchange(prompt, answer)
    return _Exchange(prompt.removesuffix(rest_of_prompt), answer, skipped=rest_of_prompt)


def supervised_messages(row: Row) -> list[int]:
    """The indices of the messages that the loss is on."""
    return [at for at, message in enumerate(row["messages"]) if at >= row["first"] and is_supervised(message)]


def turns(template: Template, row: Row) -> Iterator[Turn]:
    """The supervised turns of a conversation, in order. Raises BadRow where the template refuses it."""
    render = template.bound({**row.get("chat_template_kwargs", {}), "tools": row["tools"]})
    supervised = supervised_messages(row)
    messages = row["messages"]
    windows = Windows(messages[: supervised[-1]], render)
    for at in supervised:
        settled, history = windows.before(at)
        exchange = _exchange(render, history, messages[at])
        if settled and MARK not in exchange.prompt:
            settled = 0
            exchange = _exchange(render, messages[:at], messages[at])
        recent = exchange.prompt.partition(MARK)[2] if settled else exchange.prompt
        answer = template.close(exchange.answer, messages[at])
        trailer = exchange.answer[len(answer) :] if exchange.answer.startswith(answer) else ""
        yield Turn(at, windows.finished, settled, recent, answer, exchange.skipped, trailer)


def transcripts(template: Template, row: Row, with_trailer: bool = False) -> Iterator[Transcript]:
    """One transcript for each run of turns in which the template rewrites nothing: often one for the whole row.

    With `with_trailer`, the last turn is supervised with its trailer.
    """

    def transcript(last: Turn, spans: list[Span]) -> Transcript:
        return Transcript(last.prompt_from(0) + last.answer, spans)

    coming = turns(template, row)
    last = next(coming)
    spans = [last.span]
    for turn in coming:
        if not turn.goes_on_from(last):
            yield transcript(last, spans)
            spans = []
        spans.append(turn.span)
        last = turn
    if with_trailer:
        last = replace(last, answer=last.answer + last.trailer)
        spans[-1] = last.span
    yield transcript(last, spans)
