"""A recipe's training set and its named dev sets."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from engine import log
from engine.data.index import Rows
from engine.distributed import World
from engine.errors import UserError

import numpy as np

if TYPE_CHECKING:
    from engine.config import Data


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
    cfg: "Data",
    world: World,
    read: Callable[[Sequence[str], str, Rows | None], Rows],
    default: Callable[[], dict[str, tuple[str, ...]]],
    what: str = "examples",
) -> tuple[Rows, dict[str, Rows]]:
    """`read(paths, name, train)` indexes a set; `train` is None for that set itself. `default` stands in for flags."""
    paths = {"train": cfg.train, "dev": ()} if cfg.train else world.host_first(default)
    train = read(paths["train"], "train", None)
    dev = {name: read([path], name, train) for name, path in _named(cfg.dev or paths["dev"]).items()}
    for name, rows in dev.items():
        shared = np.count_nonzero(np.isin(rows.keys, train.keys))
        if shared:
            log.warn(f"{shared:,} of the {len(rows):,} {what} of {name} are in the training data too")
    return train, dev
