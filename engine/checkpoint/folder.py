"""A run folder: its lock, its checkpoints, their aliases and their pruning. Rank 0 only.

An *alias* is `first/`, `best/` or `last/`: a self-contained copy of a checkpoint, which outlives pruning.
"""

import difflib
import json
import re
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from engine import files, log
from engine.checkpoint import store, upgrade
from engine.errors import UserError

CONFIG = "config.json"
ALIASES = ("first", "best", "last")


def _numbered(folder: Path, stem: str, suffix: str = "") -> dict[int, Path]:
    pattern = re.compile(rf"{stem}-(0|[1-9][0-9]*){re.escape(suffix)}")
    matches = filter(None, (pattern.fullmatch(path.name) for path in folder.glob(f"{stem}-*")))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches))


def checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    return _numbered(folder, "checkpoint")


def aliases(folder: Path) -> list[Path]:
    """The aliases that exist."""
    return [folder / name for name in ALIASES if (folder / name).exists()]


def _manifest(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        return store.read_manifest(path)
    return {}


def read_config(folder: Path) -> dict[str, Any]:
    """A run's settings, or {} where the folder holds no run. If the file is damaged, the newest manifest is used."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError):
        manifests = map(_manifest, (*reversed(checkpoints(folder).values()), folder / "last"))
        config = next((manifest["settings"] for manifest in manifests if "settings" in manifest), {})
    return config if isinstance(config, dict) and "run_id" in config else {}


def saved_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run that would be resumed here. {} if it has no checkpoint yet."""
    saved = read_config(folder) if checkpoints(folder) or (folder / "last").exists() else {}
    return upgrade.settings(saved) if saved else {}


def start_of(folder: Path, started_from: str | None) -> Path | None:
    """The checkpoint whose input settings a run inherits: its own newest, or else the one that it starts from."""
    for path in (*reversed(checkpoints(folder).values()), folder / "last"):
        with suppress(store.Damaged):
            store.verify(path, "*.json")
            return path
    return Path(started_from) if started_from else None


def _refuse_to_overwrite(folder: Path, owner: str) -> None:
    is_ours = read_config(folder) if owner == CONFIG else (folder / owner).exists()
    names = (CONFIG, "metrics.jsonl", *ALIASES)
    taken = [folder / name for name in names if (folder / name).exists()] + list(checkpoints(folder).values())
    if taken and not is_ours:
        raise UserError(f"{folder} holds {taken[0].name} but no zeroloop {owner}: choose another --out")


def lock(folder: Path, owner: str = CONFIG) -> IO[str]:
    """Lock the folder until the returned file is closed, or the process dies.

    `owner` is the file that marks it as ours. Without that, it must hold nothing that we would overwrite.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_to_overwrite(folder, owner)
        file = files.lock(folder / ".lock", wait=False)
    except BlockingIOError:
        raise UserError(f"another run is live in {folder}: stop it, or choose another --out") from None
    except files.LockUnsupported as error:
        log.warn(f"{folder} can't be locked ({error.strerror}): take care that only one run uses it")
        file = files.lock(folder / ".lock")
    except OSError as error:
        raise UserError(f"--out {folder}: {error.strerror}") from None
    files.recover(folder)
    return file


def newest_valid(folder: Path) -> Path | None:
    """The checkpoint to resume from. Damaged ones that the run would use are reported and renamed, never deleted."""
    run_id = read_config(folder).get("run_id")
    steps = {path: step for step, path in checkpoints(folder).items()}
    steps |= {path: _manifest(path).get("step", -1) for path in aliases(folder)}
    newest = None
    best_step = None
    damaged = []
    for path in sorted(steps, key=lambda path: -steps[path]):
        would_be_used = newest is None or path.name in ALIASES or steps[path] == best_step
        if not would_be_used:
            continue
        try:
            manifest = store.verify(path)
            if manifest.get("run_id") != run_id:
                raise store.Damaged(f"{path} belongs to another run")
        except store.Damaged as error:
            log.warn(f"passing over {path.name}: {error}")
            damaged.append(path)
            continue
        if newest is None:
            newest = path
            best_step = manifest["best"].get("step")
    if damaged and not newest:
        raise UserError(f"{folder} has no whole checkpoint: restore one, or start again in another --out")
    for path in damaged:
        path.rename(folder / f"damaged-{path.name}-{uuid.uuid4().hex[:6]}")
    return newest


def find(folder: Path, step: int) -> list[Path]:
    """The folders that claim to hold a step."""
    paths = [folder / name for name in (f"checkpoint-{step}", *ALIASES)]
    return [path for path in paths if _manifest(path).get("step") == step]


def point(folder: Path, alias: str, step: int) -> None:
    """Make `alias` a self-contained copy of a step's checkpoint."""
    sources = find(folder, step)
    if not sources:
        return
    manifest = _manifest(sources[0])
    if manifest == _manifest(folder / alias):
        return
    with store.replacing(folder / alias) as stage:
        for path in (sources[0] / name for name in store.own_names(manifest)):
            if path.is_dir():
                shutil.copytree(path, stage / path.name)
            else:
                files.link_or_copy(path, stage / path.name)


def prune(folder: Path, keep: int, spare: Collection[int]) -> None:
    """Remove all but the `keep` newest of this run's checkpoints and the steps in `spare`. 0 keeps all."""
    run_id = read_config(folder)["run_id"]
    ours = [(step, path) for step, path in checkpoints(folder).items() if _manifest(path).get("run_id") == run_id]
    for step, path in ours[:-keep]:
        if step not in spare and not path.is_symlink() and not store.foreign(path):
            files.remove(path)


def keep_recipe(folder: Path, text: str, step: int) -> None:
    """Keep the recipe that takes the steps after `step` as `recipe-STEP.py`, and show how it differs from the last."""
    copies = _numbered(folder, "recipe", ".py")
    if copies:
        last = copies[max(copies)]
        former = last.read_text(encoding="utf-8")
        if former != text:
            lines = difflib.unified_diff(former.splitlines(), text.splitlines(), str(last), "now", n=1, lineterm="")
            log.warn(
                "\n".join([f"the recipe has changed, and the run goes on under the new one from step {step}", *lines])
            )
    for start, path in copies.items():
        if start > step:  # its steps are about to be repeated
            path.unlink()
    earlier = [path for start, path in copies.items() if start <= step]
    if not earlier or earlier[-1].read_text(encoding="utf-8") != text:
        files.write_text(folder / f"recipe-{step}.py", text)
