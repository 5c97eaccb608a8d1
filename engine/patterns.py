"""Choosing modules and parameters by patterns over their dotted names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from engine.errors import UserError


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern covers whole dotted parts of the name: `layer.1` is not `layer.11`, and `*_proj` is a glob."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def select(names: Iterable[str], patterns: Sequence[str], flag: str) -> list[str]:
    """The names that match. A pattern that matches none is an error."""
    names = list(names)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in names):
            parts = Counter(part for name in names for part in name.split(".") if not part.isdigit())
            raise UserError(f"{flag} {pattern} matches nothing; names are made of {', '.join(list(parts)[:24])}")
    return [name for name in names if matches(name, patterns)]
