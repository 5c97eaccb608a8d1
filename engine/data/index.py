"""Checked rows in an SQLite file in the cache: made once per host, read by index, held by no rank."""

import hashlib
import json
import os
import sqlite3
from array import array
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from engine import files, log
from engine.data import containers, fields
from engine.data.values import BadRow, shown
from engine.errors import UserError

import numpy as np
import orjson

SHOWN = 20  # bad rows that one message lists
_SCHEMA = """
    PRAGMA page_size = 32768; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE rows (body BLOB, place TEXT);
    CREATE TABLE meta (facts TEXT, tags BLOB, keys BLOB, files BLOB);
    CREATE TABLE watched (path TEXT PRIMARY KEY, stamp TEXT);
    CREATE TABLE skipped (problem TEXT);
    CREATE TABLE pictures (digest TEXT PRIMARY KEY, path TEXT, width INT, height INT);
"""


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=list)
    except orjson.JSONEncodeError:
        raise BadRow("the text is not valid UTF-8: save the file as UTF-8") from None


class Builder:
    """Takes a format's rows as they are read, and keeps account of the bad ones."""

    def __init__(self, db: sqlite3.Connection, cfg: Any, split: str) -> None:
        self.db, self.cfg, self.split = db, cfg, split
        self.facts: dict[str, Any] = {"formats": [], "warnings": {}}  # whatever a format wants to find again
        self.problems: list[str] = []
        self.prose = False  # whether a .txt file with no header holds one text a line
        self.tags, self.keys, self.hash = array("B"), array("q"), hashlib.sha256()
        self.files = array("i")
        self.positions: dict[str, int] = {}  # of each source among the sources
        self.mapped: set[str] = set()  # the entries of --columns that some file has had

    def watch(self, path: Any) -> None:
        self.db.execute("INSERT OR IGNORE INTO watched VALUES (?, ?)", (os.path.abspath(path), files.stamp(path)))

    def read(self, source: str, names: Collection[str], take: Callable[[Any, str], None], kind: str = "") -> None:
        """Give each record of a file, with its place, to `take`, which may raise BadRow.

        A table's header is recognised by `names`. `kind` is for a file beside the data, such as the corpus.
        """
        columns, layouts = fields.Columns(self.cfg.columns, kind), set[Any]()
        records = containers.records(source, {*names, *columns.names}, self.split, self.watch, self.prose)
        for count, (number, raw) in enumerate(records):
            place = f"{source}:{number}"
            try:
                record = columns(raw)
                if not count and isinstance(raw, list):
                    self.warn(place, f"there is no header, so {shown(raw)} is a row of data")
                elif not count and any(map(str.isdigit, columns.names)):
                    self.warn(place, f"{shown(list(raw))} names the fields, and is no row of data")
                # Watching is slow, so in a long file it is kept for rows with new fields.
                if (layout := isinstance(record, dict) and tuple(record)) in layouts and count >= 1000:
                    take(record, place)
                    continue
                take(record := fields.watched(record), place)
                layouts.add(layout)
                if unread := dict.fromkeys(fields.unread(record)):
                    self.facts["warnings"].setdefault(f"not read: {', '.join(unread)}", [place, 1])
            except BadRow as problem:
                self.reject(place, problem)
        self.mapped |= columns.found

    def reject(self, place: str, problem: BadRow) -> None:
        message = f"{place}: {problem}".encode(errors="replace").decode()
        if self.cfg.skip_bad_rows:
            self.db.execute("INSERT INTO skipped VALUES (?)", (message,))
        else:
            self.problems.append(message)
            if len(self.problems) == SHOWN:
                self.fail()

    def fail(self) -> None:
        if self.problems:
            more = " and perhaps more" * (len(self.problems) == SHOWN)
            raise UserError("\n  ".join(self.problems) + f"\nmend these rows{more}, or use --skip-bad-rows")

    def warn(self, place: str, text: str) -> None:
        """Note something that was read, though perhaps not as meant."""
        self.facts["warnings"].setdefault(text, [place, 0])[1] += 1

    def recognised(self, source: str, name: str) -> None:
        if (entry := f"{source}: {name}") not in self.facts["formats"]:
            self.facts["formats"].append(entry)

    def add(self, row: Any, place: str, tags: int = 0, key: Any = None) -> None:
        """Store a row. `tags` are bits to choose rows by; equal `key`s mark rows that two sets should not share."""
        body = encode(row)
        self.db.execute("INSERT INTO rows VALUES (?, ?)", (body, place))
        self.hash.update(body)
        self.tags.append(tags)
        self.files.append(self.positions.get(place.rpartition(":")[0], 0))
        self.keys.frombytes(hashlib.blake2b(body if key is None else encode(key), digest_size=8).digest())


class Rows(Sequence[Any]):
    """An index that is open for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.db = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
        facts, tags, keys, positions = self.db.execute("SELECT * FROM meta").fetchone()
        self.facts, self.tags, self.keys = (
            json.loads(facts),
            np.frombuffer(tags, np.uint8),
            np.frombuffer(keys, np.int64),
        )
        self.files = np.frombuffer(positions, np.int32)  # for each row, its source's position in --train
        self.fingerprint: str = self.facts["fingerprint"]

    def __len__(self) -> int:
        return len(self.tags)

    def _column(self, name: str, index: Any) -> Any:
        return self.db.execute(f"SELECT {name} FROM rows WHERE rowid = ?", (range(len(self))[index] + 1,)).fetchone()[0]

    def __getitem__(self, index: Any) -> Any:
        return orjson.loads(self._column("body", index))

    def place(self, index: Any) -> str:
        return self._column("place", index)

    def refuse_overwriting(self, path: str) -> None:
        if os.path.realpath(path) in {
            os.path.realpath(file) for (file,) in self.db.execute("SELECT path FROM watched")
        }:
            raise UserError(f"{path} is one of the input files: write to another")

    def report(self, name: str, counts: str) -> None:
        """Say what was recognised, found and left out."""
        log.say(f"{name}: {counts} ({'; '.join(self.facts['formats'])})")
        for text, (place, count) in self.facts["warnings"].items():
            log.warn(f"{place}: {text}" + f" (and {count - 1:,} more)" * (count > 1))
        if skipped := [problem for (problem,) in self.db.execute("SELECT * FROM skipped")]:
            listing = self.path.with_suffix(".skipped.txt")
            if log.is_main():
                files.write_text(listing, "\n".join(skipped) + "\n")
            rest = [f"… all are listed in {listing}"] * (len(skipped) > SHOWN)
            log.warn("\n  ".join([f"{name}: skipped {len(skipped):,} bad rows", *skipped[:SHOWN], *rest]))


def _is_current(path: Path) -> bool:
    try:
        with closing(Rows(path).db) as db:
            return all(files.stamp(file) == stamp for file, stamp in db.execute("SELECT * FROM watched"))
    except sqlite3.Error:
        return False


def index(sources: Sequence[str], cfg: Any, split: str, fill: Callable[[Builder], None], *key: Any) -> Rows:
    """The rows that `fill` adds, from the cache unless a file that it read, the reader's code or `key` has changed."""
    if not sources:
        raise UserError("there is no data: give --train")
    code = [files.file_digest(p) for p in sorted({*Path(__file__).parent.glob("*.py"), *_beside(fill)})]
    name = files.digest(os.getcwd(), sources, cfg.columns, cfg.skip_bad_rows, split, fill.__qualname__, code, key)
    path = files.cache_dir("data") / f"{name[:32]}.sqlite"
    if not _is_current(path):
        with files.replacing(path) as scratch, closing(sqlite3.connect(scratch)) as db:
            db.executescript(_SCHEMA)
            builder = Builder(db, cfg, split)
            builder.positions = {source: at for at, source in enumerate(sources)}
            fill(builder)
            for entry in (entry for entry in cfg.columns if entry not in builder.mapped and split != "dev"):
                raise UserError(f"--columns {entry}: {', '.join(sources)} has no field {entry.partition('=')[2]!r}")
            builder.fail()
            if not builder.tags:
                first = db.execute("SELECT * FROM skipped").fetchone()
                raise UserError(
                    f"{', '.join(sources)}: no rows" + (f" are left; the first: {first[0]}" if first else "")
                )
            facts = builder.facts | {"fingerprint": f"{len(builder.tags)} rows {builder.hash.hexdigest()[:16]}"}
            meta = (json.dumps(facts), builder.tags, builder.keys, builder.files)
            db.execute("INSERT INTO meta VALUES (?, ?, ?, ?)", meta)
            db.commit()
    return Rows(path)


def _beside(function: Any) -> list[Path]:
    source = Path(function.__code__.co_filename)
    return list(source.parent.glob("*.py")) if source.is_file() else []
