"""A workbook's sheet as a table, with each cell as the sheet shows it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from engine.data import sources, tables
from engine.data.tables import Hints, Record
from engine.data.values import FormattedNumber
from engine.errors import Doubt, UserError, require

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|.')  # of a number format
_DIGITS = re.compile(r"(?P<whole>[#0?,]*[#0?])(\.(?P<fixed>0*)(?P<optional>[#?]*))?")


def records(path: Path, hints: Hints) -> Iterator[Record]:
    """The rows of the one sheet that holds the data, or the split."""
    workbook = require("python_calamine", "excel").CalamineWorkbook.from_path(path)
    values = {name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in workbook.sheet_names}
    name = _choose_sheet(path, {name: tables.filled(_as_text(rows)) for name, rows in values.items()}, hints)
    if name is None:
        return
    rows = values[name]
    if "raw-cells" not in hints.accept:
        if _is_xlsx(path):
            rows = _as_shown(path, name, rows)
            _fill_merged(rows, workbook.get_sheet_by_name(name).merged_cell_ranges or [])
        elif _may_hide_something(rows):
            problem = "only in .xlsx can its empty cells and fractions be told from errors and percentages"
            hints.doubt(Doubt("raw-cells", problem, "save it as .xlsx"))
    yield from tables.named(path, iter(_as_text(rows)), hints)


def _as_text(rows: list[list[Any]]) -> list[Record]:
    """Numbered rows, without the empty margins above, below and to the left."""
    used = [at for at, cells in enumerate(rows) if any(cell != "" for cell in cells)]
    if not used:
        return []
    left = min(next(column for column, cell in enumerate(rows[at]) if cell != "") for at in used)
    return [(at + 1, list(map(_text, rows[at][left:]))) for at in range(used[0], used[-1] + 1)]


def _text(value: object) -> str:
    """A workbook holds 7 as 7.0."""
    if isinstance(value, str):
        return value
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _choose_sheet(path: Path, sheets: dict[str, list[Record]], hints: Hints) -> str | None:
    filled = [name for name, rows in sheets.items() if rows]
    if not filled:
        return None
    with_header = [name for name in filled if tables.known_header(sheets[name], hints.names) is not None]
    chosen = sources.of_split(with_header or filled, hints.split, loosely="loose-names" in hints.accept)
    if len(chosen) != 1:
        raise UserError(f"{path} has the sheets {', '.join(filled)}: save the one to read as a file of its own")
    width, _ = tables.usual_width(sheets[chosen[0]])
    others = [name for name in filled if name != chosen[0]]
    splits = sources.splits_of(with_header or filled)
    alike = [name for name in others if name in with_header or tables.usual_width(sheets[name])[0] == width]
    if doubtful := [name for name in alike if len(sheets[name]) > 1 and not splits.get(name)]:
        problem = f"only the sheet {chosen[0]} is read, and {', '.join(doubtful)} may hold rows too"
        hints.doubt(Doubt("left-out", problem, "save each sheet to read as a file of its own"))
    if "loose-names" not in hints.accept:
        for doubt in sources.doubt_splits(with_header or filled):
            hints.doubt(doubt._replace(remedy="save each sheet to read as a file of its own"))
    if others:
        hints.note(f"of the sheets {', '.join(filled)}, only {chosen[0]} is read")
    return chosen[0]


def _is_xlsx(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def _may_hide_something(rows: list[list[Any]]) -> bool:
    """calamine gives an error as an empty cell, and 15% as 0.15."""
    has_fraction = any(isinstance(cell, float) and not cell.is_integer() for cells in rows for cell in cells)
    return has_fraction or any("" in cells for _, cells in _as_text(rows))


def _as_shown(path: Path, sheet: str, values: list[list[Any]]) -> list[list[Any]]:
    """calamine's values, with the errors and the number formats, which only openpyxl reads."""
    shown: dict[tuple[int, int], str] = {}
    load = require("openpyxl", "excel").load_workbook
    with (
        warnings.catch_warnings(action="ignore"),  # about styles and extensions that it could not write back
        path.open("rb") as file,  # given a path, it goes by the suffix
        closing(load(file, read_only=True, data_only=True)) as results,
        closing(load(file, read_only=True)) as formulas,
    ):
        results[sheet].reset_dimensions()  # some programs store wrong ones
        formulas[sheet].reset_dimensions()
        for cells, sources_of_cells in zip(results[sheet].rows, formulas[sheet].rows, strict=True):
            for cell, source in zip(cells, sources_of_cells, strict=True):
                if text := _special_text(cell, is_formula=source.data_type == "f"):
                    shown[cell.row - 1, cell.column - 1] = text
    height = max([len(values), *(row + 1 for row, _ in shown)])
    width = max([*map(len, values), *(column + 1 for _, column in shown)])
    rows = [cells + [""] * (width - len(cells)) for cells in values + [[]] * (height - len(values))]
    for (row, column), text in shown.items():
        rows[row][column] = text
    return rows


def _fill_merged(rows: list[list[Any]], ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A cell that is merged downwards stands in each of its rows. One that spans columns is a title."""
    for (top, left), (bottom, right) in ranges:
        for cells in rows[top + 1 : bottom + 1]:
            if left == right < len(cells) and any(cell != "" for cell in cells):
                cells[left] = rows[top][left]


def _special_text(cell: Any, is_formula: bool) -> str | None:
    """What an openpyxl cell shows, where that is not its plain value."""
    if cell.data_type == "e":
        return cell.value if cell.value in tables.ERRORS else "#VALUE!"
    if cell.data_type != "n":
        return None
    if cell.value is None:
        return tables.NO_RESULT if is_formula else None
    text = None if cell.number_format == "General" else formatted(cell.value, cell.number_format)
    return FormattedNumber.of(text, cell.value) if text else None


def formatted(number: float, code: str) -> str | None:
    """A number under a format such as `0.0%`, `$#,##0.00` or `000-0000`. None for exponents, fractions and the like."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    has_own_sign = number < 0 and len(sections) > 1
    tokens = sections[2] if number == 0 and len(sections) > 2 else sections[has_own_sign]
    places = [at for at, token in enumerate(tokens) if token in "#0?"]
    if not places or any(token in "Ee/" or token.startswith(("[<", "[>", "[=")) for token in tokens):
        return None
    before, middle, after = tokens[: places[0]], tokens[places[0] : places[-1] + 1], tokens[places[-1] + 1 :]
    if "." in before or after[:1] == [","]:  # the second scales by a thousand
        return None
    value = abs(Decimal(f"{number:.15g}")) * 100 ** tokens.count("%")
    pattern = _DIGITS.fullmatch("".join(middle))
    digits = _decimal(value, pattern) if pattern else _grouped(value, middle)
    if digits is None:
        return None
    sign = "-" if number < 0 and not has_own_sign else ""
    return (sign + "".join(map(_literal, before)) + digits + "".join(map(_literal, after))).strip()


def _decimal(value: Decimal, pattern: re.Match[str]) -> str:
    fixed = len(pattern["fixed"] or "")
    decimals = fixed + len(pattern["optional"] or "")
    rounded = value.scaleb(decimals).to_integral_value(ROUND_HALF_UP).scaleb(-decimals)
    whole, _, fraction = f"{rounded:{',' if ',' in pattern['whole'] else ''}.{decimals}f}".partition(".")
    fraction = fraction.rstrip("0").ljust(fixed, "0")
    return whole.zfill(pattern["whole"].count("0")) + (f".{fraction}" if fraction else "")


def _grouped(value: Decimal, tokens: list[str]) -> str | None:
    """A whole number with text between its digits, as a telephone number has."""
    if value != value.to_integral_value() or "." in tokens:
        return None
    digits = list(str(int(value)))
    parts = []
    for token in reversed(tokens):
        if token not in "#0?":
            parts.append(_literal(token))
        elif digits or token == "0":
            parts.append(digits.pop() if digits else "0")
    return "".join([*digits, *reversed(parts)])


def _literal(token: str) -> str:
    """The text of a format's token. Padding and colours have none, and `[$€-407]` is a currency with its locale."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if token[0] in "[_*":
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')
