"""Older checkpoints, upgraded in memory as they are read. No other module knows of a format's version."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine import files

# For each flag that a release added, the value that gives what runs did before it. A new flag belongs here if a
# resume may not change it, or if its default differs from what stored runs did.
_ADDED_IN_FORMAT_2: dict[str, Any] = {
    "raw_values": True,
    "datasets_folders": True,
    "train_turn_ends": False,
    "day": "2025-01-01",
    "parse_special_tokens": False,
    "revision": None,
    "quantize": None,
    "sparse_backward": False,
}
_ADDED_SINCE: dict[str, Any] = {
    "ignore_fields": ["step_loss_mask", "loss_mask", "trainable", "masked"],
    "accept": [
        *("header-guess", "ids-as-texts", "left-out", "long-prompts", "loose-names", "no-template", "odd-labels"),
        *("raw-cells", "special-tokens", "swift-labels", "template", "unknown-characters", "unread-fields"),
    ],
    "one_positive": True,
    "default_data": "code_search",
    "add_tokens": [],
    "train_new_tokens": False,
}
FORMER_SETTINGS = _ADDED_IN_FORMAT_2 | _ADDED_SINCE

_SHAPE_THE_ADAPTER = ("train_turn_ends", "train_new_tokens")  # so they go with the weights into a new run


def settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with the former value of each flag that is newer than the run, listed under `assumed`."""
    assumed = {name: value for name, value in FORMER_SETTINGS.items() if name not in saved}
    names = [*saved.get("assumed", ()), *assumed]
    if saved.get("datasets_folders"):  # format 2 resumed a format-1 run, and did not list what it assumed
        names += [name for name, value in _ADDED_IN_FORMAT_2.items() if saved.get(name) == value]
    return {**saved, **assumed, "assumed": sorted(set(names))}


def former_default_folder(path: Path) -> Path | None:
    """Where the chat run whose default folder is `path` lies, if it began before such names started with `sft-`."""
    former = path.with_name(path.name.removeprefix("sft-"))
    with suppress(OSError, ValueError):  # rerankers have that name too
        if former != path and "chat_template" in json.loads((former / "config.json").read_bytes()):
            return former
    return None


def for_a_new_run(saved: Mapping[str, Any]) -> dict[str, Any]:
    """What `--resume-from` inherits of upgraded settings: a new run gets today's defaults."""
    dropped = {"assumed", *saved.get("assumed", ())} - set(_SHAPE_THE_ADAPTER)
    return {name: value for name, value in saved.items() if name not in dropped}


def manifest(stored: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The manifest of the checkpoint in `folder`, with every key that the current format has."""
    upgraded = _from_format_1(stored) if stored["format"] == 1 else dict(stored)
    saved = stored.get("settings")
    if "run_id" not in stored or not isinstance(saved, dict):  # `checkpoint.save` wrote it, outside a run folder
        return upgraded
    upgraded["settings"] = settings(saved)
    if "chat_template" in saved and (stored["format"] == 1 or saved.get("chat_rules") == "0.1"):
        fingerprint = _chat_fingerprint(folder, saved["max_length"])
        upgraded["fingerprints"] = stored["fingerprints"] | {"input format": fingerprint}
    return upgraded


def _from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Its optimizer is Adam, and what trained beside the model lies only among the master weights."""
    counters = {"step": [stored["adam_step"]]} if stored.get("adam_step") else {}
    return {
        **stored,
        "shadowed_notes": {name: stored[name] for name in ("optimizer", "engine", "own") if name in stored},
        "optimizer": {"kind": "Adam", "counters": {"": counters}},
        "engine": {},
        "own": {},
        "beside_in_masters": True,
    }


def _chat_fingerprint(folder: Path, max_length: int) -> str:
    """Today's fingerprint of the input format, from the one template that a format-1 chat run had."""
    path = folder / "chat_template.jinja"
    template = path.read_bytes().decode() if path.exists() else None
    chat = files.digest({"default": template}, False)[:16]
    return files.digest(chat, max_length)[:16]
