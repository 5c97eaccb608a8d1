"""A record's fields: under our names where `--columns` maps them, and watched for those that no format reads."""

from collections.abc import Iterator, Sequence
from typing import Any

from engine.data.values import BadRow, field_name
from engine.errors import UserError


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


def unread(value: Any) -> Iterator[str]:
    """The fields that hold something and were not read. An object that was passed on whole has none."""
    if isinstance(value, list):
        for item in value:
            yield from unread(item)
    elif isinstance(value, Watched) and value.read:
        for key, part in value.items():
            if key in value.read:
                yield from (f"{key}.{name}" for name in unread(part))
            elif key and part not in (None, "", [], {}):
                yield key
