"""Keeps the cost of a long conversation in step with its length.

Each turn is rendered after its history, and rendering all of that each time would cost the square of the length. But
what lies far back is *settled*: it reads as it does in the *finished* text, the last turn's prompt. So every few
messages there is an *anchor*, found in that text by a mark in its content, and only a *window* from an earlier anchor
on is rendered. A window is used only if it reproduces its part of the finished text, and all before it has settled.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from engine.data.values import BadRow
from engine.sft.messages import Message
from engine.sft.template import Render

MARK = "\ufdd1"  # a Unicode noncharacter
SPACING = 8  # messages from one anchor to the next, at least


class Window(NamedTuple):
    """The history of a turn: so many settled characters, and then what `messages` render to after their mark."""

    settled: int
    messages: list[Message]


def _marked(message: Message) -> Message:
    """The mark follows the first letter, where no trimming moves it."""
    content = message["content"]
    at = len(content) - len(content.lstrip()) + 1
    return message | {"content": content[:at] + MARK + content[at:]}


def _anchors(messages: Sequence[Message]) -> list[int]:
    """Questions, and after the last of them tools' results: a new question may rewrite all back to the one before."""
    last_question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=len(messages))
    anchors = [0]
    for at, message in enumerate(messages):
        is_result = message["role"] == "tool" and at > last_question and messages[at - 1]["role"] == "assistant"
        if (message["role"] == "user" or is_result) and message["content"].strip() and at >= anchors[-1] + SPACING:
            anchors.append(at)
    return anchors[1:]


class Windows:
    """The windows of one conversation, given the history of its last turn. `finished` is that turn's prompt."""

    def __init__(self, messages: list[Message], render: Render) -> None:
        self.finished = ""
        self._messages = messages
        self._render = render
        self._anchors = _anchors(messages) if len(messages) > 4 * SPACING else []
        self._usable: list[bool] = []  # for each anchor but the last, whether the window from it is
        if not self._anchors:
            return

        self.finished = render(messages, prompt=True)
        self._marked = list(messages)
        for at in self._anchors:
            self._marked[at] = _marked(messages[at])
        self._blocks = self._split(self._marked)  # block k + 1 starts at anchor k
        if len(self._blocks) != len(self._anchors) + 1 or "".join(self._blocks) != self.finished:
            self._anchors = []
        self._offsets = list(itertools.accumulate(map(len, self._blocks)))
        self._questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
        for number in range(len(self._anchors) - 1):
            self._usable.append(self._reproduces(number) and self._has_settled(number))

    def before(self, turn: int) -> Window:
        """The history of the message at `turn`."""
        number = bisect.bisect_left(self._anchors, turn) - 2  # not the latest anchor: what follows that may change
        if number < 0 or not self._usable[number]:
            return Window(0, self._messages[:turn])
        anchor = self._anchors[number]
        messages = [*self._lead_in(anchor), self._marked[anchor], *self._messages[anchor + 1 : turn]]
        return Window(self._offsets[number], messages)

    def _lead_in(self, anchor: int) -> list[Message]:
        """The least that makes a valid conversation up to an anchor."""
        system = list(itertools.takewhile(lambda message: message["role"] == "system", self._messages))
        if self._messages[anchor]["role"] == "user":
            return system
        return [*system, self._messages[self._questions[-1]], self._messages[anchor - 1]]

    def _split(self, messages: list[Message]) -> list[str]:
        try:
            return self._render(messages, prompt=True).split(MARK)
        except BadRow:
            return []

    def _blocks_from(self, number: int, last: int) -> list[str]:
        """The blocks from anchor `number` on, as they read when the conversation has come to anchor `last`."""
        anchor = self._anchors[number]
        end = self._anchors[last] + 1 if last < len(self._anchors) else len(self._messages)
        return self._split([*self._lead_in(anchor), *self._marked[anchor:end]])[1:]

    def _reproduces(self, number: int) -> bool:
        """Whether the window from this anchor gives the two blocks that it spans."""
        return self._blocks_from(number, number + 3)[:2] == self._blocks[number + 1 : number + 3]

    def _has_settled(self, number: int) -> bool:
        """Whether all before this anchor already reads as it will in the end, when its window is first used."""
        if number and self._usable[number - 1]:
            return self._blocks_from(number - 1, number + 1)[:1] == [self._blocks[number]]
        so_far = self._split(self._marked[: self._anchors[number + 1] + 1])
        return so_far[: number + 1] == self._blocks[: number + 1]
