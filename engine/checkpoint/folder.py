"""A run folder: its lock, its checkpoints, their aliases and their pruning. Rank 0 only."""

import fcntl
import json
import re
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from engine import files, log
from engine.checkpoint import store
from engine.errors import UserError

CONFIG, ALIASES = "config.json", ("first", "best", "last")


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    named = (path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name))
    return dict(sorted((int(path.name.partition("-")[2]), path) for path in named))


def read_config(folder: Path) -> dict[str, Any]:
    """A run's settings, or {} where the folder holds no run. The newest manifest stands in for a damaged file."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        manifests = map(_manifest, (*reversed(checkpoints(folder).values()), folder / "last"))
        config = next((manifest["settings"] for manifest in manifests if "settings" in manifest), {})
    return config if isinstance(config, dict) and "run_id" in config else {}


def saved_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that would be resumed here. An attempt that saved nothing binds nobody."""
    return read_config(folder) if checkpoints(folder) or (folder / "last").exists() else {}


def lock(folder: Path, owner: str = CONFIG) -> IO[str]:
    """Claim the folder until the returned file is closed. The system lifts the lock of a process that dies.

    `owner` is the file that marks it as ours. Without that, it must hold nothing that we would overwrite.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [folder / name for name in (CONFIG, "metrics.jsonl", *ALIASES) if (folder / name).exists()]
        if not (read_config(folder) if owner == CONFIG else (folder / owner).exists()):
            for path in (*taken, *checkpoints(folder).values()):
                raise UserError(f"{folder} holds {path.name} but no zeroloop {owner}: choose another --out")
        file = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"--out {folder}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise UserError(f"another run is live in {folder}: stop it, or choose another --out") from None
    except OSError as error:
        log.warn(f"{folder} can't be locked ({error.strerror}): take care that only one run uses it")
    store.recover(folder)
    return file


def newest_whole(folder: Path) -> Path | None:
    """The checkpoint to resume from. Damaged ones that the run would use are named and set aside, never deleted."""
    run_id, aliases = read_config(folder).get("run_id"), [folder / name for name in ALIASES if (folder / name).exists()]
    steps = {path: step for step, path in checkpoints(folder).items()} | {
        p: _manifest(p).get("step", -1) for p in aliases
    }
    newest, damaged = None, []
    for path in sorted(steps, key=lambda path: -steps[path]):
        if newest and path not in aliases and steps[path] != _manifest(newest)["best"].get("step"):
            continue
        try:
            if store.verify(path).get("run_id") != run_id:
                raise store.Damaged(f"{path} belongs to another run")
            newest = newest or path
        except store.Damaged as error:
            log.warn(f"passing over {path.name}: {error}")
            damaged.append(path)
    if damaged and not newest:
        raise UserError(f"{folder} has no whole checkpoint: restore one, or start again in another --out")
    for path in damaged:
        path.rename(folder / f"damaged-{path.name}-{uuid.uuid4().hex[:6]}")
    return newest


def _manifest(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        return store.read_manifest(path)
    return {}


def find(folder: Path, step: int) -> list[Path]:
    """The folders that claim to hold a step."""
    paths = [folder / name for name in (f"checkpoint-{step}", *ALIASES)]
    return [path for path in paths if _manifest(path).get("step") == step]


def point(folder: Path, alias: str, step: int) -> None:
    """Make `alias` a self-contained copy of a step's checkpoint."""
    for source in find(folder, step)[:1]:
        if (manifest := _manifest(source)) not in ({}, _manifest(folder / alias)):
            theirs = _foreign(folder / alias)
            with store.staged(folder / alias) as stage:
                for path in (*theirs, *(source / name for name in (*manifest["files"], store.MANIFEST))):
                    (shutil.copytree if path.is_dir() else files.link_or_copy)(path, stage / path.name)


def _foreign(path: Path) -> list[Path]:
    """What someone else has put into one of our checkpoints."""
    ours = {*_manifest(path).get("files", ()), store.MANIFEST}
    return [entry for entry in path.iterdir() if entry.name not in ours] if _manifest(path) else []


def prune(folder: Path, keep: int, spare: Collection[int]) -> None:
    """Remove all but the `keep` newest of this run's checkpoints and the steps in `spare`. 0 keeps all."""
    run_id = read_config(folder)["run_id"]
    ours = [(step, path) for step, path in checkpoints(folder).items() if _manifest(path).get("run_id") == run_id]
    for step, path in ours[:-keep]:
        if step not in spare and not path.is_symlink() and not _foreign(path):
            shutil.rmtree(path.rename(folder / (store.STAGED + path.name)))  # never half a checkpoint under its name
