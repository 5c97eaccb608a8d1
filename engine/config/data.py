"""The flags that name the data and say how to read it."""

from dataclasses import dataclass

from engine.config.settings import Settings, flag
from engine.data import doubts
from engine.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    """How data files are read."""

    # What these produce is held fixed by the data's fingerprint.
    columns: tuple[str, ...] = flag((), "Other field names, as OURS=YOURS (a name, or a number from 1).", free=True)
    ignore_fields: tuple[str, ...] = flag((), "Fields of a row or a message to read past.", free=True)
    accept: tuple[doubts.Kind, ...] = flag((), "Doubts about the data that are no reason to stop.", free=True)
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


@dataclass(frozen=True, kw_only=True)
class Data(Settings):
    """The data of a training run."""

    train: tuple[str, ...] = flag((), "Training data. Without it, a small embedded set.", path=True)
    dev: tuple[str, ...] = flag((), "Dev sets, each as [NAME=]PATH.", path=True)
    dry_run: bool = flag(False, "Check the data and show one rendered input, without training.", free=True)
