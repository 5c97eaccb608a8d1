"""Delimited text: CSV and TSV as they are really saved, and TREC's qrels and runs."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from engine.data.values import BadRow, field_name, is_number, shown
from engine.errors import UserError

Lines = Callable[[], Iterator[str]]  # reads the file from its start
Record = tuple[int, Any]  # a line number, and a dict, a list (from a table with no header) or a BadRow
_TREC = {
    ("query_id", "", "corpus_id", "relevance"): re.compile(r"\S+\s+(Q0|[\d.]+)\s+\S+\s+-?\d+(\s+\d+)?"),
    ("query_id", "", "corpus_id", "rank", "run_score"): re.compile(r"\S+\s+(Q0|\d)\s+\S+\s+\d+\s+[-+\d.,eE]+\s+\S+"),
}


class _Unclosed(BadRow):
    """A quote that takes in further lines. How many rows those are can't be told, so they can't be skipped."""


def _trec(lines: Lines, names: tuple[str, ...]) -> Iterator[Record]:
    for number, line in enumerate(map(str.strip, lines()), 1):
        if _TREC[names].fullmatch(line):
            yield number, dict(zip(names, line.split(), strict=False))
        elif line:
            yield number, BadRow(f"not a line of TREC {'qrels' if len(names) == 4 else 'run'}: {shown(line)}")


def _split(lines: Iterable[str], delimiter: str, quoted: bool, spaced: bool = False) -> Iterator[Record]:
    """The rows that aren't blank."""
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            kind = _Unclosed if reader.line_num > number else BadRow
            yield number, kind(f"a quote is not closed or not doubled ({error} at line {reader.line_num})")
        else:
            if any(cell.strip() for cell in cells):
                yield number, cells


def _usual_width(rows: Iterable[Record]) -> tuple[int, float]:
    """The commonest number of cells, and the share of the rows that have it."""
    widths = Counter(len(cells) if isinstance(cells, list) else 0 for _, cells in rows)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / (widths.total() or 1)


def _known(cells: Any, names: Collection[str]) -> int:
    found = [field_name(cell) for cell in cells if len(cell) < 100] if isinstance(cells, list) else []
    return sum(name in names or re.sub(r"_?\d+$", "", name) in names for name in found)


def is_header(line: str, names: Collection[str]) -> bool:
    return _known(cells := re.split(r"[\t;,|]", line), names) >= min(2, len(cells))


def _delimiter(sample: list[str], names: Collection[str], suffix: str) -> str:
    def fit(delimiter: str) -> tuple[int, float]:
        rows = list(_split(sample, delimiter, delimiter != "\t"))
        readings = _usual_width(rows), _usual_width(_split(sample, delimiter, True))
        share = max(share * (width > 1) for width, share in readings)
        header = max((_known(cells, names) for _, cells in rows[:10]), default=0)
        return header * (header > 1), share * (share > 0.6 or {".csv": ",", ".tsv": "\t"}.get(suffix) == delimiter)

    best = max("\t;,|", key=fit)
    return best if any(fit(best)) else "," if suffix == ".csv" else "\t"


def _is_quoted(lines: Lines) -> bool:
    """Whether a TSV's quotes are a CSV writer's, rather than stray characters of the text."""
    for _, cells in _split((line for line in lines() if '"' in line), "\t", False):
        if any('"' in cell and not re.fullmatch(r'"([^"]++|"")*+"', cell) for cell in cells):
            # Stray, or part of a quoted cell that holds a tab or a line break: the more even table decides.
            return _usual_width(_split(lines(), "\t", False))[1] < _usual_width(_split(lines(), "\t", True))[1]
    return True


def _header(head: list[Record], names: Collection[str]) -> int | None:
    """Which of the first rows names the columns, if any does."""
    width = _usual_width(head)[0]
    rows = [cells if isinstance(cells, list) else [] for _, cells in head]
    for at, cells in enumerate(rows[:10]):
        filled = sum(bool(cell.strip()) for cell in cells)
        alone = filled == 1 and width > 1  # a title, perhaps padded with delimiters
        if not alone and not any(map(is_number, cells)) and _known(cells, names) >= min(2, filled):
            return at
    first, rest = rows[0], [cells for cells in rows[1:] if len(cells) == len(rows[0])]
    if rest and width > 1 and len(first) == width and not any(map(is_number, first)):
        numeric = any(all(map(is_number, column)) for column in zip(*rest, strict=True))
        terse = all(re.fullmatch(r"\s*[\w.-]*\s*", cell) for cell in first) and all(" " in "".join(c) for c in rest)
        if numeric or terse:
            return 0
    return None


def records(path: Any, lines: Lines, names: Collection[str], suffix: str) -> Iterator[Record]:
    """A table's rows. `names` are the column names that the caller knows, by which a header is recognised."""
    sample = list(itertools.islice(lines(), 200))
    filled = [line.strip() for line in sample if line.strip()]
    for columns, pattern in _TREC.items():
        if sum(bool(pattern.fullmatch(line)) for line in filled) > 0.6 * len(filled):
            yield from _trec(lines, columns)
            return
    announced = re.fullmatch(r"sep=(.)", sample[0].strip("\r\n"))  # Excel's own first line
    delimiter = announced[1] if announced else _delimiter(sample, names, suffix)
    spaced = (
        delimiter != "\t" and f"{delimiter} " in filled[-1] and not re.search(re.escape(delimiter) + r"\S", filled[0])
    )
    rows = itertools.islice(
        _split(lines(), delimiter, delimiter != "\t" or _is_quoted(lines), spaced), bool(announced), None
    )
    if not (head := list(itertools.islice(rows, 50))):
        return
    at = _header(head, names)
    header = [] if at is None else [field_name(cell) for cell in head[at][1]]
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f"{path}: the column {twice[0]} appears twice")
    width = len(header) or _usual_width(head)[0]
    while (
        not header and width > 1 and not any(isinstance(c, list) and "".join(c[width - 1 :]).strip() for _, c in head)
    ):
        width -= 1  # a spreadsheet's empty columns
    for number, cells in itertools.chain(head[0 if at is None else at + 1 :], rows):
        if isinstance(cells, _Unclosed):
            raise UserError(f"{path}:{number}: {cells}")
        if isinstance(cells, BadRow):
            yield number, cells
        elif (len(cells) < width and any(header[len(cells) :] or [not header])) or "".join(cells[width:]).strip():
            title = ": delete a title, or add a header below it" * (number == head[0][0])
            yield number, BadRow(f"{len(cells)} cells, where the table has {width} (split at {delimiter!r}){title}")
        elif at is None:
            yield number, cells[:width]
        elif cells != head[at][1]:  # files that were joined repeat their header
            yield number, dict(zip(header, cells, strict=False))
