"""A record's fields as text, numbers and lists, as people and spreadsheets write them."""

import ast
import functools
import json
import math
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any

_SPELLED_LIST = re.compile(r"\[\s*(['\"{].*['\"}]|[-+\d\s.,eE]*)\s*\]", re.DOTALL)
_SPELLED_OBJECTS = re.compile(r"\s*\[?\s*\{.*\}\s*\]?\s*", re.DOTALL)
_SPELLED_KEY = re.compile(r"""['"](\w+)['"]\s*:""")
_MESSAGE_FIELDS = (("role", "content"), ("role", "tool_calls"), ("from", "value"))


class BadRow(Exception):
    """What is wrong with one row. Whoever catches it knows the file and the line."""

    record: Any = None  # the row, where its fields could be told apart


class ClassNumber(int):
    """A label of a data set that stores its classes as numbers, and their `names` beside them."""

    names: list[str]


class FormattedNumber(str):
    """A workbook's cell as it is shown, such as 15%, with the `number` that it holds."""

    number: float

    @classmethod
    def of(cls, text: str, number: float) -> "FormattedNumber":
        """The cell that holds `number` and shows `text`."""
        cell = cls(text)
        cell.number = number
        return cell


@functools.lru_cache(4096)
def field_name(name: str) -> str:
    """The name in lower case, with underscores for spaces and dashes."""
    return re.sub(r"[\s-]+", "_", name.strip(" \t\r\n\xa0\ufeff")).lower()


def first_key(record: Container[str], names: Iterable[str]) -> str | None:
    """The first of `names` that the record has."""
    for name in names:
        if name in record:
            return name
    return None


def shown(value: object) -> str:
    """A value, cut to fit a message."""
    text = repr(value)
    return text[:57] + "…" if len(text) > 60 else text


def as_text(value: object, what: str, may_be_empty: bool = False) -> str:
    """Text or a number as text. `what` names the value in a refusal."""
    if isinstance(value, str):
        text = value.replace("\r\n", "\n")
    elif value is None or value != value:  # pandas writes NaN for an empty cell
        text = ""
    elif isinstance(value, int | float) and not isinstance(value, bool):
        text = str(value)
    else:
        raise BadRow(f"{what} must be text, not {shown(value)}")
    if not may_be_empty and (not text or text.isspace()):
        raise BadRow(f"{what} is missing or empty")
    return text


def as_id(value: object, what: str) -> str:
    """An id as text. pandas and spreadsheets write 7 as 7.0."""
    text = as_text(value, what).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def as_number(value: Any, what: str) -> float:
    """A finite number, which may be spelled with a decimal comma, or as true or false."""
    if isinstance(value, FormattedNumber):
        return float(value.number)
    plain = value
    if isinstance(value, str):
        plain = value.strip().lower().replace("\u2212", "-")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", plain):
            raise BadRow(f"the comma in {what} {value!r} may mark decimals or thousands: write it with a point")
        plain = {"true": "1", "false": "0"}.get(plain, plain).replace(",", ".")
    with suppress(TypeError, ValueError, OverflowError):
        number = float(plain)
        if math.isfinite(number) and "_" not in str(value):  # Python reads 1_0 as 10
            return number
    raise BadRow(f"{what} must be a finite number, not {shown(value)}")


def is_number(value: object) -> bool:
    """Whether `as_number` takes it."""
    try:
        as_number(value, "")
    except BadRow:
        return False
    return True


def as_list(value: object, what: str) -> list[Any]:
    """A list; or one that a table's cell spells out; or a lone value as a list of one."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and _SPELLED_LIST.fullmatch(value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            parsed = ast.literal_eval(value)
            if repr(parsed) == value:  # ['a' 'b'] would quietly become ['ab']
                return parsed
        raise BadRow(f"{what} looks like a list but is not valid JSON: {shown(value)}")
    return [] if value is None or value == "" else [value]


def spelled_messages(text: str, what: str) -> list[Any] | None:
    """The messages that a table's cell spells in JSON or Python. None for any other text, and for other JSON."""
    keys = set(_SPELLED_KEY.findall(text)) if _SPELLED_OBJECTS.fullmatch(text) else set()
    if not any(keys.issuperset(fields) for fields in _MESSAGE_FIELDS):
        return None
    return as_list(f"[{text.strip().removeprefix('[').removesuffix(']')}]", what)
