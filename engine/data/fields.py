"""A record's fields: under our names where `--columns` maps them, and watched for those that no format reads.

One rule serves every format: a field that may change what a row means is read, or else the row is refused.
"""

import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from engine.data.values import BadRow, field_name, spelled_messages
from engine.errors import UserError

# `label_text` and `label_name` only spell out a label, and a `labeler` is a person.
_CHANGES_MEANING = re.compile(
    r"(?i)mask|weight|trainable|(?<![a-z])loss|label(?!l?er|_?text|_?name)"
    r"|relevanc|relevant$|similarity|duplicate|paraphrase$|is_?(correct|match|positive|selected|similar)"
)
_CONTEXT = ("system", "history", "tools")  # without them, an answer follows another prompt
_MAY_SPELL_MESSAGES = ("messages", "conversations", "chosen", "rejected")


class Columns:
    """`--columns` for one kind of file. `corpus.id=1` is for that kind alone, and `query=1` for the data itself."""

    def __init__(self, entries: Sequence[str], kind: str) -> None:
        self.theirs: dict[str, str] = {}  # by our name: the file's name, or a column's number
        self.entries: dict[str, str] = {}  # by our name: the entry as it was typed
        self.found: set[str] = set()  # the entries that a record has had
        general_first = sorted(entries, key=lambda entry: "." in entry.partition("=")[0])
        for entry in general_first:
            target, _, theirs = entry.partition("=")
            only, _, ours = target.rpartition(".")
            if not ours or not theirs:
                raise UserError(f"--columns takes OURS=YOURS, as in query=question, not {entry!r}")
            if only == kind or not (only or theirs.isdigit()):
                self.theirs[field_name(ours)] = field_name(theirs)
                self.entries[field_name(ours)] = entry
        self.names = set(self.theirs.values())

    def __call__(self, record: Any) -> Any:
        """The record with its fields renamed. A row with no header stays a list unless its columns are mapped."""
        if isinstance(record, BadRow):
            if record.record is not None:
                record.record = self(record.record)
            raise record
        if not isinstance(record, dict | list):
            raise BadRow("a row must be an object with named fields")
        named = {}
        if isinstance(record, dict):
            named = {field_name(key): value for key, value in record.items()}
            if len(named) < len(record):
                raise BadRow("two fields have the same name but for case or spacing")
        if not self.theirs:
            return named or record
        cells: dict[Any, Any] = dict(named.items() or enumerate(record))
        keys = {str(number): key for number, key in enumerate(cells, 1)} | {key: key for key in named}
        taken = {ours: keys[theirs] for ours, theirs in self.theirs.items() if theirs in keys}
        self.found.update(self.entries[ours] for ours in taken)
        rest = {key: value for key, value in named.items() if key not in taken.values()}
        return rest | {ours: cells[key] for ours, key in taken.items()} or record


class Watched(dict[Any, Any]):
    """A record that knows which of its fields were read, in nested objects too."""

    def __init__(self, record: dict[Any, Any]) -> None:
        super().__init__({key: watched(value) for key, value in record.items()})
        self.read: set[Any] = set()

    def __getitem__(self, key: Any) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        """As a dict's."""
        self.read.add(key)
        return super().get(key, default)


def watched(value: Any) -> Any:
    """A copy of any JSON value, whose objects are `Watched`."""
    if isinstance(value, dict):
        return Watched(value)
    return [watched(item) for item in value] if isinstance(value, list) else value


def handed_on(record: dict[str, Any]) -> dict[str, Any]:
    """All its fields, for a user's function. They count as read, but for those that may change what the row means."""
    for name in record:
        if not _may_change_meaning(name):
            record.get(name)
    return dict(record.items())


def _may_change_meaning(path: str) -> bool:
    return path in _CONTEXT or bool(_CHANGES_MEANING.search(path.rpartition(".")[2]))


def _is_message(value: dict[Any, Any]) -> bool:
    return "role" in value or ("from" in value and "value" in value)


def parse_messages(record: dict[str, Any]) -> None:
    """Replace a cell that spells messages with those messages, so that their fields are watched too."""
    for name in _MAY_SPELL_MESSAGES:
        if isinstance(record.get(name), str):
            with suppress(BadRow):  # the format that reads the field says what is wrong with it
                record[name] = spelled_messages(record[name], name) or record[name]


def without(value: Any, names: Collection[str], is_row: bool = True) -> Any:
    """A row without these fields of its own and of its messages. A tool's arguments may have any name, and stay."""
    if isinstance(value, list):
        return [without(item, names, is_row=False) for item in value]
    if not isinstance(value, dict):
        return value
    if not is_row and _is_message(value):
        return {key: part for key, part in value.items() if field_name(key) not in names}
    kept = (key for key in value if not (is_row and key in names))
    return {key: without(value[key], names, is_row=False) for key in kept}


def schema(record: dict[Any, Any]) -> Hashable:
    """The names of a record's fields, at any depth. Records with the same schema are read alike."""
    nested: set[Any] = set()
    pending = list(record.values())
    for value in pending:
        if type(value) is dict:
            nested.update(value)
            pending += value.values()
        elif type(value) is list and value and type(value[-1]) in (dict, list):
            pending += value
    return tuple(record), frozenset(nested)


class Unread(NamedTuple):
    """A field that a format has not read."""

    path: str  # such as messages.mask
    name: str
    is_empty: bool
    may_change_meaning: bool  # it is in a message or a chat's context, or is named like a mask, a label or a weight


def unread(value: Any, prefix: str = "", in_message: bool = False) -> Iterator[Unread]:
    """The fields of a `watched` record that were not read. An object that was passed on whole has none."""
    if isinstance(value, list):
        for item in value:
            yield from unread(item, prefix, in_message)
    elif isinstance(value, Watched) and value.read:
        in_message = in_message or (bool(prefix) and _is_message(value))
        for key, part in value.items():
            if key in value.read:
                yield from unread(part, f"{prefix}{key}.", in_message)
            elif key:
                matters = in_message or _may_change_meaning(prefix + key)
                yield Unread(prefix + key, field_name(key), part in (None, "", [], {}), matters)
