"""Tables: CSV and TSV as they are really saved, a workbook's rows, and TREC's qrels and runs."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine.data.values import BadRow, field_name, is_number, shown
from engine.errors import Doubt, UserError

Lines = Callable[[], Iterator[str]]  # reads the file from its start
# A line's number, and a dict, a list (from a table with no header), a line of JSON that is yet to be parsed or a BadRow
Record = tuple[int, Any]
_TREC = {
    ("query_id", "", "corpus_id", "relevance"): re.compile(r"\S+\s+(Q0|[\d.]+)\s+\S+\s+-?\d+(\s+\d+)?"),
    ("query_id", "", "corpus_id", "rank", "run_score"): re.compile(r"\S+\s+(Q0|\d)\s+\S+\s+\d+\s+[-+\d.,eE]+\s+\S+"),
}
_LIKE_A_NAME = re.compile(r"\s*[^\W\d]{1,20}([ /-]\(?[^\W\d]{1,20}\)?){0,2}( ?\d)?\s*")
_WORDS_OF_HEADERS = {"message", "reply", "response", "comment", "review", "sentiment", "user", "assistant", "request"}
BLANK = "the row is blank"
NO_RESULT = "#NO_RESULT"  # stands for a formula whose result is not saved
ERRORS = {
    *("#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A", "#SPILL!", "#CALC!", "#ERROR!", NO_RESULT),
    # A CSV has them in the language of the program that saved it:
    *("#WERT!", "#BEZUG!", "#ZAHL!", "#NV", "#VALEUR!", "#NOM?", "#NOMBRE!", "#VALORE!", "#RIF!", "#NOME?", "#N/D"),
    *("#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¿NOMBRE?", "#¡NUM!", "#VALOR!", "#WAARDE!", "#VERW!", "#NAAM?", "#N/B"),
    *(f"Err:{code}" for code in range(501, 541)),  # LibreOffice's
}
_HEAD = 50  # the rows by which a table's header and width are judged


@dataclass(frozen=True)
class Hints:
    """What a file can't say about itself, and where to report on it."""

    names: Collection[str]  # the columns that the format knows, by which a header is recognised
    doubt: Callable[[Doubt], None]  # refuses the file, unless the doubt is accepted
    note: Callable[[str], None]
    split: str = "train"  # chooses among a workbook's sheets
    encoding: str = "utf-8"
    prose: bool = False  # whether each line of a .txt file with no header is a text
    every_row: bool = False  # whether rows are answered by position, so that even a blank one counts
    by_number: bool = False  # whether --columns picks columns by their numbers alone
    raw_values: bool = False  # whether to keep Arrow's nulls and bare class numbers
    accept: Collection[str] = ()
    ignored: Collection[str] = ()


class _Unclosed(BadRow):
    """A quote that takes in further lines. How many rows those are can't be told, so they can't be skipped."""


def records(path: Path, lines: Lines, hints: Hints, suffix: str) -> Iterator[Record]:
    """The rows of delimited text."""
    sample = list(itertools.islice(itertools.dropwhile(str.isspace, lines()), 200))
    texts = [line.strip() for line in sample if line.strip()]
    for columns, pattern in _TREC.items():
        if sum(bool(pattern.fullmatch(line)) for line in texts) > 0.6 * len(texts):
            return _trec(lines, columns)
    announced = re.fullmatch(r"sep=(.)", sample[0].strip("\r\n"))  # Excel's own first line
    delimiter = announced[1] if announced else _delimiter(sample, hints.names, suffix)
    if delimiter == "\t":
        rows = _split(lines(), delimiter, _is_quoted(lines), with_blank=True)
    else:
        is_spaced = f"{delimiter} " in texts[-1] and not re.search(re.escape(delimiter) + r"\S", texts[0])
        rows = _split(lines(), delimiter, True, is_spaced, with_blank=True)
    if announced:
        next(row for row in rows if not _is_blank(row))
    return named(path, rows, hints, f" (split at {delimiter!r})")


def _trec(lines: Lines, columns: tuple[str, ...]) -> Iterator[Record]:
    for number, line in enumerate(map(str.strip, lines()), 1):
        if _TREC[columns].fullmatch(line):
            yield number, dict(zip(columns, line.split(), strict=False))
        elif line:
            yield number, BadRow(f"not a line of TREC {'run' if 'rank' in columns else 'qrels'}: {shown(line)}")


def _split(
    lines: Iterable[str], delimiter: str, quoted: bool, spaced: bool = False, with_blank: bool = False
) -> Iterator[Record]:
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced, quoting=quoting)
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
            if with_blank or any(map(str.strip, cells)):
                yield number, cells


def _is_blank(row: Record) -> bool:
    return isinstance(row[1], list) and not any(map(str.strip, row[1]))


def filled(rows: Iterable[Record]) -> list[Record]:
    """The rows that aren't blank."""
    return [row for row in rows if not _is_blank(row)]


def _cells(rows: Iterable[Record]) -> Iterator[list[str]]:
    """Each row's cells. A bad row has none."""
    return (cells if isinstance(cells, list) else [] for _, cells in rows)


def usual_width(rows: Iterable[Record]) -> tuple[int, float]:
    """The commonest number of cells, and the share of the rows that have it."""
    widths = Counter(map(len, _cells(rows)))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / (widths.total() or 1)


def _delimiter(sample: list[str], names: Collection[str], suffix: str) -> str:
    """The one that shows the most known columns; failing that, the one that splits the most evenly."""
    usual = {".csv": ",", ".tsv": "\t"}.get(suffix)

    def fit(delimiter: str) -> tuple[int, float]:
        rows = list(_split(sample, delimiter, quoted=delimiter != "\t"))
        known = max((_count_known(cells, names) for cells in _cells(rows[:10])), default=0)
        readings = usual_width(rows), usual_width(_split(sample, delimiter, quoted=True))
        evenness = max((share for width, share in readings if width > 1), default=0)
        return (known if known > 1 else 0), (evenness if evenness > 0.6 or delimiter == usual else 0)

    best = max("\t;,|", key=fit)
    return best if any(fit(best)) else usual or "\t"


def _is_quoted(lines: Lines) -> bool:
    """Whether a TSV's quotes are a CSV writer's, rather than stray characters of the text."""
    with_quotes = _split((line for line in lines() if '"' in line), "\t", quoted=False)
    cells = (cell for row in _cells(with_quotes) for cell in row if '"' in cell)
    if all(re.fullmatch(r'"([^"]++|"")*+"', cell) for cell in cells):
        return True
    # Stray, or part of a quoted cell that holds a tab or a line break: the more even table decides.
    _, evenness_if_stray = usual_width(_split(lines(), "\t", quoted=False))
    _, evenness_if_quoted = usual_width(_split(lines(), "\t", quoted=True))
    return evenness_if_stray < evenness_if_quoted


def _count_known(cells: Sequence[str], names: Collection[str]) -> int:
    found = [field_name(cell) for cell in cells if len(cell) < 100]
    return sum(name in names or re.sub(r"_?\d+$", "", name) in names for name in found)


def is_header(line: str, names: Collection[str]) -> bool:
    """Whether a line names columns that the caller knows."""
    cells = re.split(r"[\t;,|]", line)
    return _count_known(cells, names) >= min(2, len(cells))


def known_header(rows: list[Record], names: Collection[str]) -> int | None:
    """Which of the first rows names columns that the caller knows, if any does."""
    width, _ = usual_width(rows[:50])
    for at, cells in enumerate(_cells(rows[:10])):
        count = sum(bool(cell.strip()) for cell in cells)
        is_title = count == 1 and width > 1  # perhaps padded with delimiters
        if not is_title and not any(map(is_number, cells)) and _count_known(cells, names) >= min(2, count):
            return at
    return None


def _begins_with_title(head: list[Record], names: Collection[str]) -> bool:
    first, *others = _cells(head)
    is_alone = bool(first) and not "".join(first[1:]).strip() and not _count_known(first, names)
    return is_alone and sum(bool("".join(cells[1:]).strip()) for cells in others) > len(others) / 2


def _first_row_and_others(head: list[Record]) -> tuple[list[str], list[list[str]]]:
    """The others are those of its width; there are none where the first row can't be a header."""
    first, *others = _cells(head)
    if len(first) != usual_width(head)[0] or any(map(is_number, first)):
        return first, []
    return first, [cells for cells in others if len(cells) == len(first)]


def _has_words_above_numbers(head: list[Record]) -> bool:
    first, others = _first_row_and_others(head)
    return len(first) > 1 and any(all(map(is_number, column)) for column in zip(*others, strict=True))


def _has_unknown_header(head: list[Record], names: Collection[str]) -> bool:
    """Whether the first row is so unlike the others that it seems to name the columns."""
    first, others = _first_row_and_others(head)
    if not others:
        return False
    columns = list(zip(*others, strict=True))
    is_terse = all(re.fullmatch(r"\s*[\w.-]*\s*", cell) for cell in first)
    if len(first) > 1 and is_terse and all(" " in "".join(cells) for cells in others):
        return True
    titled = [(cell, column) for cell, column in zip(first, columns, strict=True) if cell.strip()]
    if not all(_LIKE_A_NAME.fullmatch(cell) and cell not in column for cell, column in titled):
        return False
    words = set(re.findall(r"[^\W_]+", " ".join(first).lower()))
    if not words.isdisjoint({*names, *_WORDS_OF_HEADERS}):
        return True
    return len(first) > 1 and any(_is_prose(column) for _, column in titled)


def _is_prose(column: Sequence[str]) -> bool:
    return sum(" " in cell and not _LIKE_A_NAME.fullmatch(cell) for cell in column) > 0.8 * len(column)


def _is_plainly_data(head: list[Record]) -> bool:
    """Whether the first row has what no header has: a number, an id, a sentence, or a value that comes again."""
    first, others = _first_row_and_others(head)
    if not others:
        return True
    for cell, *column in zip(first, *others, strict=True):
        is_id = all(re.fullmatch(r"\S*\d\S*", text) for text in (cell, *column))
        if is_id or len(cell) > 40 or cell.endswith((".", "!", "。")) or (cell.strip() and cell in column):
            return True
    return False


def _find_header(head: list[Record], hints: Hints) -> int | None:
    """Which of the first rows is the header, where none names columns that the caller knows."""
    if _has_words_above_numbers(head):
        return 0
    first = shown(head[0][1])
    if _has_unknown_header(head, hints.names):
        if hints.by_number:  # otherwise the row's own words must name the fields, so a wrong guess is refused
            problem = f"{first} is taken for the header, and may be a row of data"
            hints.doubt(Doubt("header-guess", problem, "give --columns those names, or add a header"))
        return 0
    if not _is_plainly_data(head):
        problem = f"{first} is taken for a row of data, and may be the header"
        hints.doubt(Doubt("header-guess", problem, "add a header with our names, or map its names with --columns"))
    hints.note("there is no header")
    return None


def _doubt_rows_above(head: list[Record], header_at: int, hints: Hints) -> None:
    """A title or a note is passed over. A row that fills the table's width may be data."""
    *above, header = _cells(head[: header_at + 1])
    width = sum(bool(cell.strip()) for cell in header)
    for cells in above:
        if sum(bool(cell.strip()) for cell in cells) == width:
            problem = f"{shown(cells)} lies above the header {shown(header)}, and is not read"
            hints.doubt(Doubt("header-guess", problem, "put the header first"))


def named(path: Path, rows: Iterator[Record], hints: Hints, how_split: str = "") -> Iterator[Record]:
    """Rows of cells as records: dicts where there is a header, else lists."""
    rows, ahead = itertools.tee(rows)
    head = list(itertools.islice(itertools.filterfalse(_is_blank, ahead), _HEAD))
    del ahead  # which would keep every row
    if not head:
        return
    above = 0  # the number of the last line that holds no data
    header_at = known_header(head, hints.names)
    if header_at is None and _begins_with_title(head, hints.names):
        above, cells = head.pop(0)
        yield above, BadRow(f"{shown(cells[0])} stands alone: delete a title, or add a header below it")
    elif header_at is None:
        header_at = _find_header(head, hints)
    else:
        _doubt_rows_above(head, header_at, hints)
    if header_at is None:
        header_cells: list[str] = []
        width, _ = usual_width(head)
        while width > 1 and not any("".join(cells[width - 1 :]).strip() for cells in _cells(head)):
            width -= 1  # a spreadsheet's empty columns
        fewest = width
    else:
        above, header_cells = head[header_at]
        width = len(header_cells)
        fewest = max((at for at, cell in enumerate(header_cells, 1) if field_name(cell)), default=0)
    header = [field_name(cell) for cell in header_cells]
    for name, count in Counter(header).items():
        if name and count > 1:
            raise UserError(f"{path}: the column {name} appears twice")

    for number, cells in _body(rows, above, width, hints.every_row):
        if isinstance(cells, _Unclosed):
            raise UserError(f"{path}:{number}: {cells}")
        if isinstance(cells, BadRow):
            yield number, cells
        elif len(cells) < fewest or "".join(cells[width:]).strip():
            yield number, BadRow(f"{len(cells)} cells, where the table has {width}{how_split}")
        elif not ERRORS.isdisjoint(cells) and (error := _error_in(cells, header, hints)):
            error.record = dict(zip(header, cells, strict=False)) if header else cells[:width]
            yield number, error
        elif not header:
            yield number, cells[:width]
        elif cells != header_cells or (hints.every_row and width == 1):
            yield number, dict(zip(header, cells, strict=False))
        elif hints.every_row:  # files that were joined repeat their header
            yield number, BadRow("the row repeats the header")


def _body(rows: Iterator[Record], above: int, width: int, every_row: bool) -> Iterator[Record]:
    """The rows below line `above`. Blank ones at the end are none, and an empty line is one only in a single column."""
    blank_lines: list[int] = []
    for number, cells in itertools.dropwhile(lambda row: row[0] <= above, rows):
        is_blank = _is_blank((number, cells))
        if not is_blank or (every_row and width == 1 and cells != []):
            yield from ((line, BadRow(BLANK)) for line in blank_lines)
            blank_lines.clear()
            yield number, BadRow(BLANK) if is_blank else cells
        elif every_row and (width == 1 or cells != []):
            blank_lines.append(number)


def _error_in(cells: list[str], header: list[str], hints: Hints) -> BadRow | None:
    """A spreadsheet's error, which a CSV that is saved from it spells out."""
    if "raw-cells" in hints.accept:
        return None
    for name, cell in itertools.zip_longest(header, cells):
        if cell in ERRORS and name not in hints.ignored:
            what = "a formula with no saved result" if cell == NO_RESULT else f"the error {cell}"
            is_spare = name and name not in hints.names
            remedy = f" (if the column is not needed, give --ignore-fields {name})" if is_spare else ""
            return BadRow(f"{name or 'a cell'} holds {what}{remedy}")
    return None
