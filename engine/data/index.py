"""Checked rows in an SQLite file in the cache: made once per host, read by position, held by no rank."""

import functools
import hashlib
import json
import marshal
import os
import re
import sqlite3
import time
from array import array
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from engine import files, log, outputs
from engine.data import containers, fields, jsons, parallel, sources
from engine.data.tables import Hints, Record
from engine.data.values import BadRow, field_name
from engine.errors import Doubt, UserError

import numpy as np
import orjson

SHOWN = 20  # bad rows that one message lists
_WRITTEN_TOGETHER = 100
_DAYS_KEPT = 30  # an index that is unused for longer is pruned
_UNDECODED_BYTE = re.compile(r"\\udc[89a-f]")  # as repr shows it
Take = Callable[[Any, str], Any]  # is given a record and its place, which is FILE:LINE
_SCHEMA = """
    PRAGMA page_size = 32768; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE rows (body BLOB, place TEXT);
    CREATE TABLE meta (facts TEXT, tags BLOB, keys BLOB, files BLOB);
    CREATE TABLE watched (path TEXT PRIMARY KEY, stamp TEXT);
    CREATE TABLE skipped (problem TEXT);
    CREATE TABLE pictures (digest TEXT PRIMARY KEY, path TEXT, width INT, height INT);
"""


class ReadOptions(NamedTuple):
    """How files are read: the values of the flags with these names."""

    columns: tuple[str, ...]
    ignore_fields: tuple[str, ...]
    accept: tuple[str, ...]
    skip_bad_rows: bool
    encoding: str
    raw_values: bool
    datasets_folders: bool


class Misread(BadRow):
    """A bad row whose cause is how the whole file is read, so that skipping such rows is bad advice."""


def _as_json(value: Any) -> str | list[Any]:
    return str(value) if isinstance(value, Decimal) else list(value)


def encode(value: Any) -> bytes:
    """A value as JSON. Bytes are taken to be that already."""
    try:
        return value if isinstance(value, bytes) else orjson.dumps(value, default=_as_json)
    except orjson.JSONEncodeError as error:
        if _UNDECODED_BYTE.search(repr(value)):
            raise Misread("the text is not valid UTF-8: name its encoding with --encoding, such as cp1252") from None
        raise BadRow(f"the row holds half a character, such as a cut emoji, or a huge number ({error})") from None


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


class _ConvertedRecord(NamedTuple):
    place: str
    result: Any  # the format's, or a BadRow
    unread: list[fields.Unread]  # those that hold something
    mapped: set[str] | None  # the entries of --columns found so far, if the record was watched


class _Converter:
    """Gives one file's records to a format, and sees what that leaves unread. It may run in another process."""

    def __init__(self, name: str, columns: fields.Columns, ignored: Collection[str], convert: Take) -> None:
        self.name = name
        self.columns = columns
        self.ignored = ignored
        self.convert = convert
        self.count = 0
        self.harmless: set[Hashable] = set()  # the schemas in which nothing that matters is left unread

    def __call__(self, numbered: Record) -> _ConvertedRecord:
        number, raw = numbered
        place = f"{self.name}:{number}"
        self.count += 1
        try:
            record = self.columns(jsons.parse(raw) if isinstance(raw, str) else raw)
            schema: Hashable = ()
            if isinstance(record, dict):
                fields.parse_messages(record)
                record = fields.without(record, self.ignored) if self.ignored else record
                schema = fields.schema(record)
            if self.count > parallel.SERIAL_ITEMS and schema in self.harmless:  # watching is slow
                return _ConvertedRecord(place, self.convert(record, place), [], None)
            record = fields.watched(record)
            result = self.convert(record, place)
        except BadRow as problem:
            return _ConvertedRecord(place, problem, [], self.columns.found)
        unread = [field for field in dict.fromkeys(fields.unread(record)) if field.name not in self.ignored]
        if not any(field.may_change_meaning for field in unread):
            self.harmless.add(schema)
        return _ConvertedRecord(place, result, [field for field in unread if not field.is_empty], self.columns.found)


class Builder:
    """Takes a format's rows as they are read, and keeps account of the bad ones. `split` is train, dev or score."""

    def __init__(self, db: sqlite3.Connection, options: ReadOptions, split: str) -> None:
        self.db = db
        self.options = options
        self.split = split
        self.ignored = set(map(field_name, options.ignore_fields))
        self.needs_columns = split != "dev"  # whether each entry of --columns must apply; a dev set may have our names
        self.facts: dict[str, Any] = {"formats": [], "notes": [], "warnings": {}}  # a format may add its own
        self.prose = False  # whether a .txt file with no header holds one text a line
        self.on_skip: Callable[[str, Any], None] | None = None  # is given a skipped row's message and record
        self.problems: list[str] = []
        self.has_good_rows = False
        self.is_misread = False
        self.mapped: set[str] = set()  # the entries of --columns that some file has had
        self.positions: dict[str, int] = {}  # for a source and each of its files, its position among the sources
        self.hash = hashlib.sha256()
        self.tags = array("B")
        self.keys = array("q")
        self.files = array("i")
        self._unwritten: list[tuple[bytes, str]] = []

    @property
    def _predicts(self) -> bool:
        """Whether each row gets a line of output, and is neither learned from nor evaluated on."""
        return self.prose and self.split == "score"

    def watch(self, path: str | Path) -> None:
        """Have the index made again when this file, folder or glob changes."""
        self.db.execute("INSERT OR IGNORE INTO watched VALUES (?, ?)", (str(path), sources.stamp(str(path))))

    def read(
        self, source: str, names: Collection[str], take: Take, kind: str = "", convert: Take | None = None
    ) -> None:
        """Give each record of a source, with its place, to `take`, which may raise BadRow.

        A table's header is recognised by `names`. `kind` is for a file beside the data, such as the corpus.
        With `convert`, records go to that first, on every core, and `take` gets its results. It must change nothing.
        """
        listing = sources.expand(source, self.split, self.options.datasets_folders, self.options.accept)
        self.watch(sources.location(source))
        for doubt in listing.doubts:
            self.doubt_file(source, doubt)
        if listing.left_out:
            self.note(source, f"files that are left out: {', '.join(listing.left_out)}")
        for path in listing.paths:
            self.watch(path)
            name = source if source.startswith(sources.HUB) and len(listing.paths) == 1 else path
            if not kind:
                self.positions.setdefault(name, self.positions.get(source, 0))
            columns = fields.Columns(self.options.columns, kind)
            records = containers.read(Path(path), self._hints(name, names, columns, kind))
            converter = _Converter(name, columns, self.ignored, convert or take)
            results = parallel.ordered_map(converter, records) if convert else map(converter, records)
            for place, result, unread, mapped in results:
                if mapped:
                    self.mapped |= mapped
                try:
                    if isinstance(result, BadRow):
                        raise result
                    if unread:
                        self._check_unread(place, unread, kind, is_taken=not convert)
                    if convert:
                        take(result, place)
                    self.has_good_rows |= not kind
                except BadRow as problem:
                    self.reject(place, problem)
            if not converter.count:
                self.warn(name, "the file has no rows")

    def _hints(self, name: str, names: Collection[str], columns: fields.Columns, kind: str) -> Hints:
        return Hints(
            names={*names, *columns.names},
            doubt=functools.partial(self.doubt_file, name),
            note=functools.partial(self.note, name),
            split=self.split,
            encoding=self.options.encoding,
            prose=self.prose,
            every_row=self._predicts and not kind,
            by_number=bool(columns.names) and all(map(str.isdigit, columns.names)),
            raw_values=self.options.raw_values,
            accept=self.options.accept,
            ignored=self.ignored,
        )

    def _check_unread(self, place: str, unread: list[fields.Unread], kind: str, is_taken: bool) -> None:
        """A field that may change a row's meaning makes a bad row, where the row is learned from or evaluated on."""
        doubtful = [field for field in unread if field.may_change_meaning and not kind and not self._predicts]
        if doubtful and "unread-fields" not in self.options.accept:
            paths = ", ".join(field.path for field in doubtful)
            names = " ".join(dict.fromkeys(field.name for field in doubtful))
            problem = f"{paths} is not read, and may change what the row means: if not, give --ignore-fields {names}"
            if is_taken:  # so it is too late to skip it
                raise UserError(_printable(f"{place}: {problem}"))
            raise Misread(problem)
        text = f"not read: {', '.join(field.path for field in unread)}"
        self.facts["warnings"].setdefault(_printable(text), [place, 1])

    def doubt(self, place: str, doubt: Doubt) -> None:
        """Raises BadRow for a doubt about a row, unless `--accept` names it. Then it is a warning."""
        if doubt.kind not in self.options.accept:
            raise BadRow(doubt.refusal)
        self.warn(place, doubt.problem)

    def doubt_file(self, name: str, doubt: Doubt) -> None:
        """As `doubt`, for a file or a folder, which `--skip-bad-rows` does not pass over."""
        if doubt.kind not in self.options.accept:
            raise UserError(_printable(f"{name}: {doubt.refusal}"))
        self.warn(name, _printable(doubt.problem))

    def note(self, name: str, text: str) -> None:
        """Add a line to the report, on how a file was read."""
        self.facts["notes"].append(_printable(f"{name}: {text}"))

    def reject(self, place: str, problem: BadRow) -> None:
        """Note a bad row. Unless they are to be skipped, a screenful of them ends the reading."""
        message = _printable(f"{place}: {problem}")
        if self.options.skip_bad_rows:
            self.db.execute("INSERT INTO skipped VALUES (?)", (message,))
            if self.on_skip:
                self.on_skip(message, problem.record)
            return
        self.problems.append(message)
        self.is_misread |= isinstance(problem, Misread)
        if len(self.problems) == SHOWN:
            self.fail()

    def fail(self) -> None:
        """Refuse the data if it has had bad rows."""
        if not self.problems:
            return
        message = "\n  ".join(self.problems)
        if self.has_good_rows and not self.is_misread:
            more = " and perhaps more" if len(self.problems) == SHOWN else ""
            message += f"\nmend these rows{more}, or use --skip-bad-rows"
        raise UserError(message)

    def warn(self, place: str, text: str) -> None:
        """Note something that was read, though perhaps not as meant. Repeats are counted."""
        first_place, count = self.facts["warnings"].get(text, (place, 0))
        self.facts["warnings"][text] = [first_place, count + 1]

    def recognised(self, source: str, name: str) -> None:
        """Note the name of a source's format, for the report."""
        entry = f"{source}: {name}"
        if entry not in self.facts["formats"]:
            self.facts["formats"].append(entry)

    def add(self, row: Any, place: str, tags: int = 0, key: Any = None, fingerprinted: Any = None) -> None:
        """Store a row. `tags` are bits to choose rows by; equal `key`s mark rows that two sets should not share.

        `fingerprinted` stands for the row in the data's fingerprint, where not all of the row counts.
        """
        body = encode(row)
        self.keys.frombytes(hashlib.blake2b(body if key is None else encode(key), digest_size=8).digest())
        self.hash.update(body if fingerprinted is None else encode(fingerprinted))
        self.tags.append(tags)
        self.files.append(self.positions.get(place.rpartition(":")[0], 0))
        self._unwritten.append((body, place))
        if len(self._unwritten) == _WRITTEN_TOGETHER:
            self.flush()

    def flush(self) -> None:
        """Write the rows that have been added."""
        self.db.executemany("INSERT INTO rows VALUES (?, ?)", self._unwritten)
        self._unwritten.clear()


class Rows(Sequence[Any]):
    """An index that is open for reading. `tags`, `keys` and `files` are arrays with a value for each row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # `Steps` reads on two threads, and from Python 3.12 on a cached statement can't be shared between them.
        uri = f"{path.absolute().as_uri()}?immutable=1"
        self.db = sqlite3.connect(uri, uri=True, check_same_thread=False, cached_statements=0)
        facts, tags, keys, positions = self.db.execute("SELECT * FROM meta").fetchone()
        self.facts = json.loads(facts)
        self.fingerprint: str = self.facts["fingerprint"]
        self.tags = np.frombuffer(tags, np.uint8)
        self.keys = np.frombuffer(keys, np.int64)
        self.files = np.frombuffer(positions, np.int32)  # the position in --train of the row's source

    def __len__(self) -> int:
        return len(self.tags)

    def __getitem__(self, index: Any) -> Any:
        return orjson.loads(self._column("body", index))

    def _column(self, name: str, index: int) -> Any:
        rowid = range(len(self))[index] + 1
        return self.db.execute(f"SELECT {name} FROM rows WHERE rowid = ?", (rowid,)).fetchone()[0]

    def place(self, index: int) -> str:
        """Where a row came from, as FILE:LINE."""
        return self._column("place", index)

    def refuse_overwriting(self, path: str) -> None:
        """`outputs.refuse_overwriting`, with the files and folders that these rows came from."""
        outputs.refuse_overwriting(path, [name for (name,) in self.db.execute("SELECT path FROM watched")])

    def report(self, name: str, counts: str) -> None:
        """Say what was recognised, found and left out."""
        formats = self.facts["formats"]
        more = f"; and {len(formats) - 5:,} more" if len(formats) > 5 else ""
        log.say(f"{name}: {counts} ({'; '.join(formats[:5])}{more})")
        for note in self.facts["notes"][:SHOWN]:
            log.say(note)
        for text, (place, count) in self.facts["warnings"].items():
            log.warn(f"{place}: {text}" + (f" (and {count - 1:,} more)" if count > 1 else ""))
        skipped = [problem for (problem,) in self.db.execute("SELECT * FROM skipped")]
        if not skipped:
            return
        lines = [f"{name}: skipped {len(skipped):,} bad rows", *skipped[:SHOWN]]
        if len(skipped) > SHOWN and log.is_main():
            listing = self.path.with_suffix(".skipped.txt")
            files.write_text(listing, "\n".join(skipped) + "\n")
            lines.append(f"… all are listed in {listing}")
        log.warn("\n  ".join(lines))


def index(sources: Sequence[str], cfg: object, split: str, fill: Callable[[Builder], None], *key: Any) -> Rows:
    """The rows that `fill` adds, from the cache unless a file that it read, the reader's code or `key` has changed.

    `cfg` is any config that has the fields of `ReadOptions`.
    """
    if not sources:
        raise UserError("there is no data: give --train")
    options = ReadOptions(*(getattr(cfg, name) for name in ReadOptions._fields))
    name = files.digest(_origin(sources), sources, options, split, _engine_digest(), code_digest(fill), key)
    path = files.cache_dir("data") / f"{name[:32]}.sqlite"
    if _is_current(path):
        with suppress(OSError):  # a shared cache may be read-only
            os.utime(path)
        return Rows(path)

    _prune(path.parent)
    with files.replacing(path) as scratch, closing(sqlite3.connect(scratch)) as db:
        db.executescript(_SCHEMA)
        builder = Builder(db, options, split)
        builder.positions = {source: sources.index(source) for source in sources}
        fill(builder)
        _finish(builder, ", ".join(sources))
    return Rows(path)


def _origin(names: Sequence[str]) -> str | None:
    """The working directory, if any of these sources is relative to it."""
    return None if all(os.path.isabs(sources.location(name)) for name in names) else os.getcwd()


def _prune(folder: Path) -> None:
    """Delete the indexes, and their lists of skipped rows, that no job has used lately."""
    oldest = time.time() - _DAYS_KEPT * 24 * 3600
    for path in (*folder.glob("*.sqlite"), *folder.glob("*.skipped.txt")):
        with suppress(OSError):  # another job may be pruning too
            if path.stat().st_mtime < oldest:
                path.unlink()


@functools.cache
def _engine_digest() -> str:
    """Changes with any of the engine's code, since a format may call on any of it."""
    return files.digest([files.file_digest(path) for path in sorted(Path(files.__file__).parent.rglob("*.py"))])


def code_digest(function: Callable[..., Any]) -> str:
    """Changes with any Python file in the function's folder; or, where it has no file, with its own code."""
    source = Path(function.__code__.co_filename)
    if not source.is_file():
        return files.digest(marshal.dumps(function.__code__))
    beside = sorted({source, *source.parent.glob("*.py")})
    return files.digest(function.__qualname__, [files.file_digest(path) for path in beside])


def _is_current(path: Path) -> bool:
    try:
        with closing(Rows(path).db) as db:
            return all(sources.stamp(name) == stamp for name, stamp in db.execute("SELECT * FROM watched"))
    except sqlite3.Error:
        return False


def _finish(builder: Builder, names: str) -> None:
    for entry in builder.options.columns:
        if entry not in builder.mapped and builder.needs_columns:
            raise UserError(f"--columns {entry}: {names} has no field {entry.partition('=')[2]!r}")
    builder.fail()
    builder.flush()
    if not builder.tags:
        skipped = builder.db.execute("SELECT * FROM skipped").fetchone()
        raise UserError(f"{names}: no rows" + (f" are left; the first: {skipped[0]}" if skipped else ""))
    facts = builder.facts | {"fingerprint": f"{len(builder.tags)} rows {builder.hash.hexdigest()[:16]}"}
    meta = (json.dumps(facts), builder.tags, builder.keys, builder.files)
    builder.db.execute("INSERT INTO meta VALUES (?, ?, ?, ?)", meta)
    builder.db.commit()
