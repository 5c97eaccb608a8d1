"""The flags for reading data files. They need no torch, so that `zeroloop predict --help` answers at once."""

from dataclasses import dataclass

from engine.data import doubts
from engine.errors import UserError
from engine.settings import Settings, flag


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    """How data files are read."""

    # These may change on a resume, since the data's fingerprint catches any change in what they produce.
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
