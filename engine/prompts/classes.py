"""From labels as people type them to classes."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from engine.data.values import BadRow, ClassNumber, as_id, as_number, is_number

NO_LABEL = "the label is -1, which means that the row has none (if -1 is a class, give --raw-values)"


def label(value: Any) -> str:
    """A row's label as text. 1, 1.0 and "1" are one class, and so are true and TRUE."""
    if isinstance(value, ClassNumber):
        if not 0 <= value < len(value.names):
            raise BadRow(NO_LABEL if value == -1 else f"the label {value} is none of {', '.join(value.names)}")
        return value.names[value]
    text = as_id(str(value) if isinstance(value, bool) else value, "the label")
    if text.lower() in ("true", "false"):
        return text.lower()
    if text.isdigit() or not is_number(text):
        return text
    number = as_number(text, "the label")
    return str(int(number)) if number.is_integer() else text.replace(",", ".")


def _plain(name: str) -> str:
    """What spellings of one class have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") or name


def by_spelling(counts: Counter[str], classes: Sequence[str] = ()) -> dict[str, str]:
    """Each label's class: the one among `classes` that it spells, or else its own commonest spelling."""
    chosen: dict[str, str] = {}
    commonest_first = sorted(counts, key=lambda name: (-counts[name], name != _plain(name)))
    for name in (*classes, *commonest_first):
        chosen.setdefault(_plain(name), name)
    return {name: name if name in classes else chosen[_plain(name)] for name in counts}


def minus_one_is_no_label(counts: Counter[str]) -> bool:
    """-1 beside two or more whole numbers is a class only where those are 0 and 1, and all come in like numbers."""
    others = counts.keys() - {"-1"}
    if "-1" not in counts or len(others) < 2 or not all(name.isdecimal() for name in others):
        return False
    fewer, more = sorted((counts["0"], counts["1"]))
    return others != {"0", "1"} or not fewer / 2 < counts["-1"] < more * 2


def in_order(classes: set[str], declared: Sequence[str] = ()) -> list[str]:
    """As the data set has `declared` them, or by number, or by name."""
    if declared and classes <= set(declared):
        return [name for name in declared if name in classes]
    if all(name.removeprefix("-").isdecimal() for name in classes):
        return sorted(sorted(classes), key=float)
    return sorted(classes)
