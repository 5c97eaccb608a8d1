"""The flags that name the data and say how to read it."""

from dataclasses import dataclass

from engine.config.settings import Settings, flag


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    # What these produce is held fixed by the data's fingerprint.
    columns: tuple[str, ...] = flag((), "Other field names, as OURS=YOURS (a name, or a number from 1).", free=True)
    skip_bad_rows: bool = flag(False, "Count, list and leave out bad rows instead of stopping.", free=True)


@dataclass(frozen=True, kw_only=True)
class Data(Settings):
    train: tuple[str, ...] = flag((), "Training data. Without it, a small embedded set.", path=True)
    dev: tuple[str, ...] = flag((), "Dev sets, each as [NAME=]PATH.", path=True)
    dry_run: bool = flag(False, "Check the data and show one rendered input, without training.", free=True)
