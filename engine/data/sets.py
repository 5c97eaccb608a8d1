"""The one way to read a set of any task, and a run's training set with its named dev sets."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from engine import log
from engine.data import index, stdlib
from engine.data.index import Builder, Rows
from engine.distributed import World
from engine.errors import UserError

import numpy as np


class Format(NamedTuple):
    """How a task makes rows of files."""

    fill: Callable[[Builder, Sequence[str]], None]  # adds the rows of these sources to an index
    key: Any = None  # what the rows depend on besides the files and the flags for reading, as JSON
    noun: str = "example"  # what a row is called
    details: Callable[[Rows], list[str]] = lambda rows: []  # further counts for the report


class Paths(Protocol):
    """A config with `--train` and `--dev`, and the fields of `index.ReadOptions`."""

    @property
    def train(self) -> tuple[str, ...]:
        """The training set's sources."""

    @property
    def dev(self) -> tuple[str, ...]:
        """Each dev set, as [NAME=]PATH."""


def read(
    sources: Sequence[str], cfg: object, world: World, format: Format, name: str = "train", split: str = "train"
) -> Rows:
    """Collective. Index the sources once per host, and report them under `name`. `split` is train, dev or score."""

    def fill(builder: Builder) -> None:
        format.fill(builder, sources)

    key = (index.code_digest(format.fill), format.key)
    rows = world.host_first(lambda: index.index(sources, cfg, split, fill, key))
    rows.report(name, ", ".join([log.counted(len(rows), format.noun), *format.details(rows)]))
    return rows


def _named(entries: Sequence[str]) -> dict[str, str]:
    """`--dev [NAME=]PATH…` as paths by name. A lone unnamed set is `dev`; several take their files' names."""
    sets: dict[str, str] = {}
    for entry in entries:
        name, path = "", entry
        if "=" in entry and not os.path.exists(entry):
            name, path = entry.split("=", 1)
        if not name:
            name = "dev" if len(entries) == 1 else Path(path).name.split(".")[0]
        if name in sets or "/" in name:
            raise UserError(f"--dev {entry}: each set needs a name of its own, without a slash, as NAME=PATH")
        sets[name] = path
    return sets


def load(
    cfg: Paths, world: World, format: Format, default: str, dev_format: Callable[[Rows], Format] | None = None
) -> tuple[Rows, dict[str, Rows]]:
    """Collective. The training set, and the dev sets by name. Without `--train`, the set `default` of `stdlib`.

    `dev_format` is for dev sets whose reading depends on the training set.
    """
    train_paths, dev_paths = cfg.train, cfg.dev
    if not train_paths:
        paths = world.host_first(lambda: stdlib.paths(default))
        train_paths = (paths["train"],)
        dev_paths = dev_paths or (paths["dev"],)
    train = read(train_paths, cfg, world, format)
    if dev_format:
        format = dev_format(train)
    dev = {name: read([path], cfg, world, format, name, "dev") for name, path in _named(dev_paths).items()}
    for name, rows in dev.items():
        shared = np.count_nonzero(np.isin(rows.keys, train.keys))
        if shared:
            log.warn(f"{shared:,} of the {log.counted(len(rows), format.noun)} of {name} are in the training data too")
    return train, dev
