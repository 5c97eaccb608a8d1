"""JSON as it is saved: a row a line, a list, objects one after another, or a list inside {"data": …}."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from engine.data.tables import Hints, Record
from engine.data.values import BadRow, field_name
from engine.errors import Doubt, UserError

MAX_DEPTH = 64  # levels of nesting
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_CHUNK = 1 << 20
_GAP = re.compile(r"[^\s,\ufeff]|\Z")
_WRAPPER = re.compile(r'("(?:data|rows|records|items|examples)"\s*:)\s*\[(?=\s*\{)')


def _without_doubles(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {key!r} appears twice")
    return record


# Python's own decoder takes the NaN that pandas writes, and can be made to notice a doubled key.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_doubles, strict=False)


def _within_depth(value: Any, text: str) -> Any:
    if isinstance(value, str):
        return BadRow("a row must be an object with named fields")
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for values in inside for inner in values if isinstance(inner, list | dict)]
    return BadRow(_TOO_DEEP) if level else value


def parse(text: str) -> Any:
    """One row's value, or the BadRow that says why it has none."""
    try:
        return _within_depth(_DECODER.decode(text), text)
    except RecursionError:
        return BadRow(_TOO_DEEP)
    except BadRow as problem:
        return problem
    except ValueError as error:
        return BadRow(f"not valid JSON: {getattr(error, 'msg', error)} at column {getattr(error, 'colno', 1)}")


def _wrapper_end(head: str, names: Collection[str]) -> int:
    """Where the rows begin, if the outermost object has none of a row's `names` and wraps a list of rows. Else 0."""
    found = _WRAPPER.search(head)
    outer = parse(head[: found.end(1)] + "0}") if found else None
    if found and isinstance(outer, dict) and not any(field_name(key) in names for key in outer):
        return found.end()
    return 0


def is_one_a_line(head: str, suffix: str, names: Collection[str]) -> bool:
    """Whether a file that begins with `head` is JSON Lines."""
    lines = [line for line in head.split("\n") if line.strip()][:20]
    is_whole = [line[0] in "{[" and not isinstance(parse(line), BadRow) for line in lines]
    if head[0] == "[":
        return len(lines) > 1 and is_whole[0]
    if _wrapper_end(head, names) and not (len(lines) > 1 and is_whole[0]):
        return False
    return any(is_whole) or (suffix.endswith("l") and lines[0].strip() != "{")


class Stream:
    """Reads the values of a JSON file that is not one a line, holding only a little of it at a time.

    Streaming libraries such as ijson give no line numbers, and refuse the NaN that Python itself writes.
    """

    def __init__(self, path: Path, file: TextIO, longest: int) -> None:
        self.path = path
        self.file = file
        self.longest = longest
        self.text = file.read(_CHUNK).lstrip("\ufeff")
        self.at = 0  # in `text`
        self.line = 1  # of `at`

    def records(self, hints: Hints) -> Iterator[Record]:
        """Each row, with the line on which it begins."""
        wrapper_end = _wrapper_end(self.text, hints.names)
        opening = self.text[:wrapper_end]
        if wrapper_end or self._peek() == "[":
            self._move(wrapper_end or self.at + 1)
            while self._peek() != "]":
                yield self.line, self._value()
            self._move(self.at + 1)
        if wrapper_end:
            self._check_wrapper(opening + self.text[self.at - 1 :] + self.file.read(self.longest), hints)
            return
        while self._peek():
            yield self.line, self._value()

    def _check_wrapper(self, without_rows: str, hints: Hints) -> None:
        wrapper = parse(without_rows)
        if isinstance(wrapper, BadRow):
            raise UserError(f"{self.path}:{self.line}: what follows the list of rows is {wrapper}")
        for key, value in wrapper.items():
            if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
                problem = f"the list {key!r} beside the rows is not read"
                hints.doubt(Doubt("left-out", problem, "save each list to read as a file of its own"))

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        held = self.text[self.at :]
        if len(held) > self.longest:
            raise UserError(f"{self.path}:{self.line}: a row is broken, or is over {self.longest:,} characters long")
        more = self.file.read(max(_CHUNK, len(held)))
        if more:
            self.text = held + more
            self.at = 0
        return bool(more)

    def _peek(self) -> str:
        """Move to the next value or bracket, and give its first character; at the file's end, none."""
        while True:
            self._move(next(_GAP.finditer(self.text, self.at)).start())
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise UserError(f"{self.path}:{self.line}: {_TOO_DEEP}") from None
            except BadRow as problem:
                raise UserError(f"{self.path}:{self.line}: {problem}") from None
            except json.JSONDecodeError as error:
                if not self._read_more():
                    self._move(error.pos)
                    raise UserError(f"{self.path}:{self.line}: not valid JSON: {error.msg}") from None
            else:
                value = _within_depth(value, self.text[self.at : end])
                self._move(end)
                return value
