"""A record's fields as text, numbers and lists, as people and spreadsheets write them."""

import ast
import functools
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


class BadRow(Exception):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


@functools.lru_cache(4096)
def field_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\r\n\xa0\ufeff")).lower()


def first_key(record: Any, names: Iterable[str]) -> str | None:
    for name in names:
        if name in record:
            return name
    return None


def shown(value: Any) -> str:
    return text[:57] + "…" if len(text := repr(value)) > 60 else text


def as_text(value: Any, what: str, may_be_empty: bool = False) -> str:
    if type(value) is not str:
        if value is not None and type(value) not in (int, float):
            raise BadRow(f"{what} must be text, not {shown(value)}")
        value = "" if value is None or value != value else str(value)
    if not may_be_empty and (not value or value.isspace()):
        raise BadRow(f"{what} is missing or empty")
    return value.replace("\r\n", "\n")


def as_id(value: Any, what: str) -> str:
    """pandas and spreadsheets write 7 as 7.0."""
    text = as_text(value, what).strip()
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def as_number(value: Any, what: str) -> float:
    plain = value
    if isinstance(value, str):
        plain = value.strip().lower().replace("\u2212", "-")
        if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", plain):
            raise BadRow(f"the comma in {what} {value!r} may mark decimals or thousands: write it with a point")
        plain = {"true": 1, "false": 0}.get(plain, plain.replace(",", ".").replace("_", "!"))
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(plain)):
            return number
    raise BadRow(f"{what} must be a finite number, not {shown(value)}")


def is_number(value: Any) -> bool:
    with suppress(BadRow):
        return as_number(value, "") is not None
    return False


def as_list(value: Any, what: str) -> list[Any]:
    """A list; or one that a table's cell spells out; or a lone value as a list of one."""
    if isinstance(value, list):
        return value
    if isinstance(value, str) and re.fullmatch(r"\[\s*(['\"{].*['\"}]|[-+\d\s.,eE]*)\s*\]", value, re.DOTALL):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if repr(parsed := ast.literal_eval(value)) == value:  # ['a' 'b'] would quietly become ['ab']
                return parsed
        raise BadRow(f"{what} looks like a list but is not valid JSON: {shown(value)}")
    return [] if value is None or value == "" else [value]
