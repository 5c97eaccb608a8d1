"""A file as a stream of records. Its container (JSON, a table, Parquet…) is recognised by its content."""

import codecs
import csv
import io
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TextIO, cast

from engine import log
from engine.data import jsons, tables, workbooks
from engine.data.tables import Hints, Record
from engine.data.values import BadRow, ClassNumber
from engine.errors import UserError, require

import webencodings
from xopen import xopen

MAX_ROW = 1 << 25  # characters
_MEGABYTE = 1 << 20
_DOCUMENTS = (".md", ".markdown", ".rst", ".html", ".htm", ".xml", ".rtf", ".pdf", ".docx", ".doc")
_PANDAS_BY_COLUMN = re.compile(r'\{("columns":\[|"\d+":\{|"[^"]*":\{"\d+":)')
_WRONG_BEGINNINGS = {
    "version https://git-lfs": "is a Git LFS pointer, and the data was not downloaded: run git lfs pull",
    "<!doctype html": "is a web page: download the raw file",
    "<html": "is a web page: download the raw file",
    "```": "begins with a Markdown code fence: delete the fence's two lines",
}


def read(path: Path, hints: Hints) -> Iterator[Record]:
    """The file's records."""
    suffix = Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix
    try:
        with path.open("rb") as file:
            signature = file.read(6)
        if suffix in _DOCUMENTS:
            raise UserError(f"{path} is a document, and has no rows: put its texts into JSON Lines, CSV or .txt")
        if signature.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from enumerate(_arrow_rows(path, signature, hints.raw_values), 1)
        elif signature.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            yield from workbooks.records(path, hints)
        else:
            yield from _text_records(path, suffix, hints)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        raise UserError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from error


def _text_records(path: Path, suffix: str, hints: Hints) -> Iterator[Record]:
    names = hints.names
    encoding = hints.encoding
    with _opened(path, encoding) as file:
        head = file.read(_MEGABYTE).lstrip("\ufeff").lstrip()
    if not head:
        return
    for beginning, problem in _WRONG_BEGINNINGS.items():
        if head[:30].lower().startswith(beginning):
            raise UserError(f"{path} {problem}")
    if head[:200].count("\0") > len(head[:200]) / 10:
        raise UserError(
            f"{path} is not text: unpack a tar, or for UTF-16 with no byte-order mark give --encoding utf-16le"
        )
    if _PANDAS_BY_COLUMN.match(head) and "\n" not in head.rstrip():
        raise UserError(f"{path} is a data frame that is not saved row by row: use to_json(orient='records')")
    is_json = suffix.startswith(".json") or (suffix != ".tsv" and re.match(r'\{\s*"|\[\s*[{\["]', head))
    first_line = head.partition("\n")[0]
    may_be_prose = hints.prose and suffix not in (".csv", ".tsv") and not tables.is_header(first_line, names)
    if is_json and jsons.is_one_a_line(head, suffix, names):
        yield from ((number, line) for number, line in enumerate(_lines(path, encoding), 1) if not line.isspace())
    elif is_json:
        with _opened(path, encoding) as file:
            yield from jsons.Stream(path, file, MAX_ROW).records(hints)
    elif may_be_prose and suffix == ".txt":
        yield from _prose(_lines(path, encoding), hints.every_row)
    elif may_be_prose and not re.search(r"\t|\||[,;]\S", first_line):
        raise UserError(f"{path} looks like prose: name it .txt if each line is a text, or .csv if it is a table")
    else:
        csv.field_size_limit(MAX_ROW)
        yield from tables.records(path, lambda: _lines(path, encoding), hints, suffix)


def _prose(lines: Iterator[str], every_row: bool) -> Iterator[Record]:
    """A text a line. Blank lines at the end are no rows."""
    last = 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            if every_row:
                yield from ((blank, BadRow(tables.BLANK)) for blank in range(last + 1, number))
            yield number, {"text": line.rstrip("\n")}
            last = number


class _FileWithProgress(io.FileIO):
    """Opened by its descriptor, so that xopen sees no name, and goes by the content."""

    def __init__(self, path: Path) -> None:
        super().__init__(os.open(path, os.O_RDONLY))
        self.progress = log.Progress(f"reading {path.name}, MB", math.ceil(path.stat().st_size / _MEGABYTE))

    def readinto(self, buffer: Any) -> int | None:
        if self.tell() // _MEGABYTE > self.progress.done:
            self.progress.advance()
        return super().readinto(buffer)


@contextmanager
def _opened(path: Path, encoding: str) -> Iterator[TextIO]:
    with _FileWithProgress(path) as raw, closing(raw.progress):
        decompressed = cast(io.RawIOBase, xopen(io.BufferedReader(raw), "rb", threads=0))
        binary = io.BufferedReader(decompressed, _MEGABYTE)
        named = webencodings.Encoding(encoding, codecs.lookup(encoding))
        _, used = webencodings.decode(binary.peek(3)[:3], named)  # a byte-order mark overrules the name
        # Bytes that the encoding lacks pass as surrogates, and are reported with their row when it is stored.
        with io.TextIOWrapper(binary, used.codec_info.name, "surrogateescape") as text:
            yield text


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with _opened(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise UserError(f"{path}:{number}: a row is longer than the limit of {MAX_ROW:,} characters")
            yield line.lstrip("\ufeff")  # files that were joined repeat their byte-order mark


def _arrow_rows(path: Path, signature: bytes, raw: bool) -> Iterator[dict[str, Any]]:
    arrow = require("pyarrow", "parquet")
    if signature.startswith(b"PAR1"):
        parquet = require("pyarrow.parquet", "parquet").ParquetFile(path)
        schema = parquet.schema_arrow
        count = parquet.metadata.num_rows
        batches = parquet.iter_batches(1024)
    else:
        open_file = arrow.ipc.open_file if signature == b"ARROW1" else arrow.ipc.open_stream
        table = open_file(arrow.memory_map(str(path))).read_all()
        schema = table.schema
        count = table.num_rows
        batches = table.to_batches(1024)
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    with closing(log.Progress(f"reading {path.name}", max(count, 1))) as progress:
        for batch in batches:
            for row in batch.to_pylist():
                yield {name: _as_written(value, features.get(name), raw) for name, value in row.items()}
            progress.advance(max(len(batch), 1))


def _as_written(value: Any, feature: Any, raw: bool) -> Any:
    """An Arrow value as it was before it was stored. `feature` is the `datasets` library's note on its type."""
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    feature = feature if isinstance(feature, dict) else {}
    if isinstance(value, dict):  # Arrow gives each object the keys of all, with nulls for those that it lacked
        return {key: _as_written(part, feature.get(key), raw) for key, part in value.items() if raw or part is not None}
    if isinstance(value, list):
        return [_as_written(item, feature.get("feature"), raw) for item in value]
    if feature.get("_type") == "Json" and isinstance(value, str):
        return json.loads(value)
    if feature.get("_type") == "ClassLabel" and isinstance(value, int) and not raw:
        value = ClassNumber(value)
        value.names = feature["names"]
    return value
