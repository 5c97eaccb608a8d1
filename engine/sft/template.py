"""One chat template: how it is rendered, in which form it takes messages, and how it ends a turn.

All of that is found out by rendering small conversations that hold *cues*: words that no template and no data has.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple, Protocol

from engine.data.values import BadRow
from engine.errors import UserError
from engine.models.text import Tokenizer, any_of
from engine.sft.messages import Message

import jinja2

# `apply_chat_template` hands a template plain data only, so there is no way through it to set the template's clock.
from transformers.utils.chat_template_utils import _compile_jinja_template

CUE = "zqxjCUEjxqz"
_NEXT_CUE = "zqxjNEXTjxqz"

_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": CUE}}}
SAMPLE_QUESTION = {"role": "user", "content": "Hello"}
SAMPLE_ANSWER = {"role": "assistant", "content": CUE}
SAMPLE_CALL = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_NEXT_QUESTION = {"role": "user", "content": _NEXT_CUE}
_RESULT = {"role": "tool", "content": _NEXT_CUE, "tool_call_id": "call00001", "name": "look"}


class Render(Protocol):
    """A template, with a row's tools and other variables filled in."""

    def __call__(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        """The messages as text; with `prompt`, followed by what asks the model for its turn."""


class _Dialect(NamedTuple):
    """The form in which a template takes messages."""

    content_as_parts: bool = False
    arguments_as_json: bool = False

    def phrase(self, message: Message) -> Message:
        if "reasoning_content" in message:  # templates read either name
            message = message | {"thinking": message["reasoning_content"]}
        if self.content_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.arguments_as_json and "tool_calls" in message:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        return message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class _Ending(NamedTuple):
    """How a rendered conversation's end differs from the end of the model's turn."""

    surplus: str = ""  # follows the token that ends the turn: an end of text, or the next prompt
    after_answer: str = ""  # where turns have no end of their own, the start of the next, at which the model stops
    after_call: str = ""


class Template:
    """A Jinja chat template, in transformers' own environment, for which today is always `day`."""

    def __init__(self, text: str, tokenizer: Tokenizer, day: date) -> None:
        self.text = text
        self._variables = {**tokenizer.stock.special_tokens_map, "tools": None, "documents": None}
        self._variables["strftime_now"] = day.strftime
        added = [token.content for token in tokenizer.stock.added_tokens_decoder.values()]
        self._markers = any_of([token for token in added if token.strip()])

    def bound(self, variables: Mapping[str, Any]) -> Render:
        """What renders messages with these variables, such as `tools`. It raises BadRow where the template refuses."""
        return functools.partial(self._render, self._dialect, variables)

    def close(self, answer: str, message: Message) -> str:
        """The rendered end of a conversation, made to end where the model should stop."""
        ending = self._ending
        successor = ending.after_call if "tool_calls" in message else ending.after_answer
        return answer.removesuffix(ending.surplus).rstrip() + successor

    def last_marker(self, text: str) -> str | None:
        """The token of the tokenizer's own, such as `<|im_end|>`, with which a text ends."""
        return next((found[0] for found in self._markers.finditer(text) if found.end() == len(text)), None)

    @functools.cached_property
    def turn_ends(self) -> list[str]:
        """The tokens that end an answer and a tool call."""
        samples = (SAMPLE_ANSWER, SAMPLE_CALL)
        ends = [self.last_marker(self.close(self._after_cue(sample), sample)) for sample in samples]
        return list(dict.fromkeys(end for end in ends if end))

    def _render(
        self, dialect: _Dialect, variables: Mapping[str, Any], messages: Sequence[Message], *, prompt: bool = False
    ) -> str:
        phrased = [dialect.phrase(message) for message in messages]
        try:
            compiled = _compile_jinja_template(self.text)  # cached
            return compiled.render({**self._variables, **variables}, messages=phrased, add_generation_prompt=prompt)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"line {error.lineno} of the chat template is not valid: {error}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from None

    def _try(self, dialect: _Dialect, *messages: Message) -> str:
        """A question and then these messages, or nothing if the template refuses them."""
        try:
            return self._render(dialect, {}, [SAMPLE_QUESTION, *messages])
        except BadRow:
            return ""

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        dialect = _Dialect()
        for change, sample in (("content_as_parts", SAMPLE_ANSWER), ("arguments_as_json", SAMPLE_CALL)):
            other = dialect._replace(**{change: True})
            if CUE not in self._try(dialect, sample) and CUE in self._try(other, sample):
                dialect = other
        return dialect

    def _after_cue(self, *messages: Message) -> str:
        return self._try(self._dialect, *messages).partition(CUE)[2]

    @functools.cached_property
    def _ending(self) -> _Ending:
        closing = self._after_cue(SAMPLE_ANSWER)
        marker = self._markers.search(closing)
        if marker is None:
            return _Ending("", self._successor(SAMPLE_ANSWER, _NEXT_QUESTION), self._successor(SAMPLE_CALL, _RESULT))
        if self._after_cue(SAMPLE_ANSWER, _NEXT_QUESTION, SAMPLE_ANSWER).startswith(closing.rstrip()):
            return _Ending()
        return _Ending(surplus=closing[marker.end() :])

    def _successor(self, turn: Message, following: Message) -> str:
        """The marker with which `following` starts, and any space before it."""
        closing = self._after_cue(turn).rstrip()
        between = self._after_cue(turn, following).partition(_NEXT_CUE)[0].removeprefix(closing)
        marker = self._markers.search(between)
        if marker is None or between[: marker.start()].strip():
            return ""
        return between[: marker.end()]
