"""Builds the `Identity` that a run folder checks on resume from a recipe's flags."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol

from engine import files
from engine.checkpoint import Identity
from engine.config.options import Options, run_path
from engine.errors import UserError
from engine.schedule import Plan
from engine.settings import JUDGES


class Fingerprinted(Protocol):
    """Data, a model's files or an input format."""

    @property
    def fingerprint(self) -> str:
        """A short digest of its content."""


def _absolute(value: Any) -> Any:
    """A path flag's value, `NAME=PATH` too, made absolute."""
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    if not isinstance(value, str):
        return value
    if os.path.exists(value):
        return os.path.abspath(value)
    name, _, path = value.partition("=")
    return f"{name}={os.path.abspath(path)}" if os.path.exists(path) else value


def identify(
    cfg: Options,
    plan: Plan,
    fixed: Mapping[str, Fingerprinted],
    dev: Mapping[str, Fingerprinted] | None = None,
    recipe: str | Path | None = None,
) -> Identity:
    """`fixed` names what must not change, such as the data and the base model. `recipe` is a file to keep a copy of."""
    if cfg.dry_run:
        raise UserError("this recipe does nothing with --dry-run")
    if cfg.dev and not dev:
        raise UserError("this recipe does nothing with --dev")
    settings = json.loads(files.to_json(vars(cfg)))
    for spec in fields(cfg):
        if spec.metadata.get("path"):
            settings[spec.name] = _absolute(settings[spec.name])
    return Identity(
        total_steps=plan.total_steps,
        settings=settings,
        fixed=[spec.name for spec in fields(cfg) if not spec.metadata.get("free")],
        fingerprints={name: thing.fingerprint for name, thing in fixed.items()},
        dev={name: thing.fingerprint for name, thing in (dev or {}).items()},
        evaluation_settings=[spec.name for spec in fields(cfg) if spec.metadata.get("free") == JUDGES],
        project=run_path(replace(cfg, out=None)).parent.name,
        recipe=Path(recipe).read_text(encoding="utf-8") if recipe else None,
    )
