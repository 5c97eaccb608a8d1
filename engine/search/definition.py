"""search.json: what a search was started with, so that the trials in one folder can be compared with each other."""

import importlib.resources
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from engine import files, log
from engine.errors import UserError
from engine.search.trial import Launch

FILE = "search.json"
ROUNDS = "rounds"  # each --trials that the search has been given; a round of trials runs up to that total
_TEXT = "recipe's text"  # as a digest
_OURS = "recipe of ours"  # its file's name if it is one, unedited; else None
_FREE = ("address", "out")  # flags that a resumed search may change

# The first release did not note whether a recipe was ours. These are the digests of its recipes.
_FIRST_RELEASE = {
    "102a724c819626c26c22461e8f6e5a125c1bbc59d5fb600b21e33fe9acd7d6fc": "lora_rerank.py",
    "fde5ad77f199893fc2e0e47b1feaf6fcec9129abc539c734322afb9eeab6ec2b": "lora_sft.py",
    "c494580c5ca879bb27491291c05bf128501dc9dec2f44a5237a127d97b717413": "prompt_tune.py",
}


def bundled_recipes() -> Path:
    """The folder of the recipes that come with zeroloop."""
    return Path(str(importlib.resources.files("engine.recipes")))


def _is_edited_in_place(recipe: Path) -> bool:
    """In a checkout, our recipes are files that a user may edit, and git knows of it."""
    if not shutil.which("git"):
        return False
    command = ["git", "status", "--porcelain", "--untracked-files=no", "--", recipe.name]
    return bool(subprocess.run(command, cwd=recipe.parent, capture_output=True).stdout)


def _name_if_ours(source: str) -> str | None:
    for recipe in bundled_recipes().glob("*.py"):
        if recipe.read_text(encoding="utf-8") == source and not _is_edited_in_place(recipe):
            return recipe.name
    return _FIRST_RELEASE.get(files.digest(source))


def settle(out: Path, settings: dict[str, Any], launch: Launch) -> dict[str, Any]:
    """What search.json should hold for a search with these settings. Refuses those that differ from a stored search's.

    Two things may differ: `trials` may grow, and a recipe of ours may have been replaced by an upgrade.
    """
    wanted = json.loads(files.to_json(settings | dict.fromkeys(_FREE)))
    wanted[_TEXT] = files.digest(launch.source)
    wanted[_OURS] = _name_if_ours(launch.source)
    wanted[ROUNDS] = [wanted["trials"]]
    stored = _stored(out)
    if stored is None:
        return wanted

    changed = [key for key in stored if key not in (_TEXT, _OURS, ROUNDS, "trials") and wanted.get(key) != stored[key]]
    if wanted[_TEXT] == stored[_TEXT]:
        wanted[_OURS] = stored[_OURS]  # a copy of ours stays one, though we have since changed the original
    elif wanted[_OURS] is None or wanted[_OURS] != stored[_OURS]:
        changed.append(_TEXT)
    if changed:
        raise UserError(f"{out} holds a search with another {', '.join(changed)}: choose another --out")

    wanted[ROUNDS] = stored[ROUNDS]
    if wanted["trials"] != stored["trials"]:
        if (wanted["trials"] or 0) < (stored["trials"] or 0):
            raise UserError(f"{out} holds a search with --trials {stored['trials']}: give that number, or a higher one")
        wanted[ROUNDS].append(wanted["trials"])
    if wanted[_TEXT] != stored[_TEXT]:
        log.warn(f"{wanted[_OURS]} has changed with zeroloop since this search began: trials now run today's version")
    return wanted


def _stored(out: Path) -> dict[str, Any] | None:
    path = out / FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        first_release = {_OURS: _FIRST_RELEASE.get(stored[_TEXT]), ROUNDS: [stored["trials"]]}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged: restore it, or choose another --out") from None
    return first_release | stored


def save(out: Path, definition: dict[str, Any]) -> None:
    """Write what `settle` returned. Later launches in this folder must match it."""
    files.write_text(out / FILE, files.to_json(definition))
