"""Any file or dataset as a stream of records. The container is recognised by its content."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from engine.data import tables
from engine.data.tables import Record
from engine.data.values import BadRow
from engine.errors import UserError, require

MAX_ROW, MAX_DEPTH = 1 << 25, 64  # characters, and levels of nesting
HUB = "hf:"  # hf:NAME or hf:NAME:SPLIT
_TOO_LONG = f"a row is longer than the limit of {MAX_ROW:,} characters"
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def _open(path: Path) -> IO[str]:
    raw: Any = path.open("rb")
    if raw.peek(2)[:2] == b"\x1f\x8b":
        raw.close()
        raw = gzip.open(path)  # noqa: SIM115
    utf16 = raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    # Bytes that aren't UTF-8 pass as surrogates, and are reported with their row when it is stored.
    return io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8-sig", errors="surrogateescape")


def _lines(path: Path) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise UserError(f"{path}:{number}: {_TOO_LONG}")
            yield line.lstrip("\ufeff")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise BadRow(f"the key {next(k for k in record if sum(k == key for key, _ in pairs) > 1)!r} appears twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _checked(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") <= MAX_DEPTH or isinstance(value, str):
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [inner for outer in level for inner in (outer.values() if isinstance(outer, dict) else outer)]
        level = [inner for inner in level if isinstance(inner, list | dict)]
    return BadRow(_TOO_DEEP) if level else value


def _parse(text: str) -> Any:
    try:
        return _checked(_DECODER.decode(text), text)
    except RecursionError:
        return BadRow(_TOO_DEEP)
    except BadRow as problem:
        return problem
    except ValueError as error:
        return BadRow(f"not valid JSON: {getattr(error, 'msg', error)} at column {getattr(error, 'colno', 1)}")


def _json_stream(path: Path, in_list: bool) -> Iterator[Record]:
    """The items of a JSON list, or objects spread over several lines, without holding the file."""
    gap, line, closed = re.compile(r"[\s,]*"), 1, not in_list
    with _open(path) as file:
        text = file.read(1 << 20)
        start, at = 0, text.index("[") + 1 if in_list else 0
        while True:
            at = gap.match(text, at).end()  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, at), at
            if not closed and text[at : at + 1] == "]":
                closed, at = True, at + 1
                continue
            try:
                value, at = _DECODER.raw_decode(text, at)
            except (RecursionError, BadRow) as error:
                raise UserError(f"{path}:{line}: {error if isinstance(error, BadRow) else _TOO_DEEP}") from None
            except ValueError as error:
                more = file.read(max(1 << 20, len(text) - start)) if len(text) - start <= MAX_ROW else ""
                if more:
                    text, start, at = text[start:] + more, 0, 0
                    continue
                if at == len(text) and closed:
                    return
                place = getattr(error, "pos", at)
                cause = (
                    _TOO_LONG + ", or is broken" if file.read(1) else f"not valid JSON: {getattr(error, 'msg', error)}"
                )
                raise UserError(f"{path}:{line + text.count(chr(10), start, place)}: {cause}") from None
            yield line, _checked(value, text[start:at])


def _json(path: Path, head: str) -> Iterator[Record]:
    lines = [line for line in head.split("\n") if line.strip()][:20]
    whole = sum(line[0] in "{[" and not isinstance(_parse(line), BadRow) for line in lines)
    if head[0] == "[":
        one_a_line = len(lines) > 1 and not isinstance(_parse(lines[0]), BadRow)
    else:
        one_a_line = whole > 0 or path.name.removesuffix(".gz").endswith("l") and lines[0].strip() != "{"
    if one_a_line:
        yield from ((number, _parse(line)) for number, line in enumerate(_lines(path), 1) if not line.isspace())
    else:
        yield from _json_stream(path, head[0] == "[")


def _dataset(source: str, split: str, watch: Callable[[Any], None]) -> Iterator[Record]:
    datasets = require("datasets", "datasets")
    datasets.disable_progress_bars()
    name, _, named = source.removeprefix(HUB).partition(":")
    try:
        saved = any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json"))
        data = (datasets.load_from_disk if saved else datasets.load_dataset)(name)
    except Exception as error:
        raise UserError(f"{source}: datasets can't load it: {str(error).splitlines()[0]}") from None
    if isinstance(data, dict):
        wanted = [named] if named else ["train"] if split == "train" else ["dev", "validation"]
        if not (
            found := [key for key in wanted if key in data] or (list(data) if len(data) == 1 and not named else [])
        ):
            raise UserError(f"{source} has the splits {', '.join(data)}: name one as {HUB}{name}:SPLIT")
        data = data[found[0]]
    for file in (
        *(entry["filename"] for entry in data.cache_files),
        *((name, *Path(name).rglob("*")) if Path(name).is_dir() else ()),
    ):
        watch(file)
    yield from enumerate(data, 1)


def records(
    source: str, names: Collection[str], split: str, watch: Callable[[Any], None], prose: bool = False
) -> Iterator[Record]:
    """(line or row number, record). `watch` is told of every file that is read.

    With `prose`, each line of a .txt file with no header is a text.
    """
    path = Path(source)
    if source.startswith(HUB) or path.is_dir():
        yield from _dataset(source, split, watch)
        return
    watch(path)
    csv.field_size_limit(MAX_ROW)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    try:
        with _open(path) as file:
            head = file.read(1 << 20).lstrip()
        if head.startswith("PAR1"):
            batches = require("pyarrow.parquet", "parquet").ParquetFile(path).iter_batches(1024)
            yield from enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1)
        elif "\0" in head[:200]:
            raise UserError(
                f"{path} is not UTF-8, or UTF-16 with a byte-order mark: save it as UTF-8 CSV or JSON Lines"
            )
        elif head and (suffix.startswith(".json") or re.match(r'\{\s*"|\[\s*[{\["]', head)) and suffix != ".tsv":
            yield from _json(path, head)
        elif prose and suffix == ".txt" and not tables.is_header(head.partition("\n")[0], names):
            yield from ((at, {"text": line.rstrip("\n")}) for at, line in enumerate(_lines(path), 1) if line.strip())
        elif head:
            yield from tables.records(path, lambda: _lines(path), names, suffix)
    except (OSError, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
