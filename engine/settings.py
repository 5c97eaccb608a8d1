"""What a flag is: a dataclass field with its help, its rule, and whether a resumed run may change it.

It imports no torch, so that the `zeroloop` command starts at once.
"""

import math
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any

from engine.errors import DoubtKind, UserError

Rule = tuple[Callable[[Any], bool], str]  # a test of a value, and what the value must be
POSITIVE: Rule = (lambda x: 0 < x < math.inf, "above 0")
NOT_NEGATIVE: Rule = (lambda x: 0 <= x < math.inf, "0 or more")
SHARE: Rule = (lambda x: 0 <= x <= 1, "between 0 and 1")
BELOW_ONE: Rule = (lambda x: 0 <= x < 1, "at least 0 and below 1")
SEED: Rule = (lambda x: 0 <= x < 1 << 63, "0 or more, and below 2^63")
# As `free=JUDGES`: the flag may change on a resume, but evaluations from before and after can't be compared. Which
# flags have it is part of a stored run's format, as a further one would make `best` start anew.
JUDGES = "judges"


def flag(
    default: Any,
    help: str,
    rule: Rule | None = None,
    *,
    free: bool | str = False,
    path: bool = False,
    hidden: bool = False,
    positional: bool = False,
) -> Any:
    """A setting with its help text. A `free` one may change when a run is resumed.

    So may a `path`: it is saved as an absolute one, and a fingerprint watches over what it holds. A `hidden` one is
    saved with the run, and is not for the command line. A `positional` one is typed without its name. With
    `dataclasses.MISSING` as the default, a setting must be given.
    """
    kinds = {"free": free or path, "path": path, "hidden": hidden, "positional": positional}
    return field(default=default, metadata={"help": help, "rule": rule, **kinds})


def dashed(name: str) -> str:
    """A setting's name as it is typed."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each value against its flag's rule. A direct subclass is one group in `--help`."""

    def __init_subclass__(cls) -> None:
        """A subclass that gives a flag another default, as a plain value, keeps its help and its rules."""
        for name in vars(cls).get("__annotations__", ()):
            declared = (getattr(base, "__dataclass_fields__", {}).get(name) for base in cls.__bases__)
            inherited = next(filter(None, declared), None)
            if inherited and name in vars(cls) and not isinstance(vars(cls)[name], Field):
                setattr(cls, name, field(default=vars(cls)[name], metadata=inherited.metadata))

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if spec.metadata.get("rule") and value is not None:
                is_valid, wanted = spec.metadata["rule"]
                if not is_valid(value):
                    raise UserError(f"{dashed(spec.name)} must be {wanted}, not {value}")

    def resolved(self) -> dict[str, Any]:
        """The effective values of flags left at None, so that a run is saved with those values."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    """How data files are read."""

    # These may change on a resume, since the data's fingerprint catches any change in what they produce.
    columns: tuple[str, ...] = flag((), "Other field names, as OURS=YOURS (a name, or a number from 1).", free=True)
    ignore_fields: tuple[str, ...] = flag((), "Fields of a row or a message to read past.", free=True)
    accept: tuple[DoubtKind, ...] = flag((), "Doubts about the data that are no reason to stop.", free=True)
    skip_bad_rows: bool = flag(False, "Count, list and leave out bad rows instead of stopping.", free=True)
    encoding: str = flag("utf-8", "Of text files that have no byte-order mark, such as cp1252.", free=True)
    raw_values: bool = flag(False, "Keep class numbers, -1, labels' case and Parquet's nulls as stored.", free=True)
    datasets_folders: bool = flag(
        False, "The datasets library chooses and reads a folder's files.", free=True, hidden=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown: give a name such as cp1252 or gbk") from None
