"""A search space over a recipe's own flags, checked against that recipe before any trial starts."""

import importlib.util
import itertools
import json
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config import Options, dashed, flags
from engine.errors import UserError
from engine.search.trial import as_argv

RANGES = ("uniform", "loguniform", "int")
RESERVED = ("out", "keep", "save_every", "threads", "best_metric", "best_direction", "dry_run", "max_minutes", "log")
Space = dict[str, tuple[str, list[Any]]]  # by flag: choice and its values, or a range and its two ends


def recipe_config(recipe: Path) -> Any:
    if not recipe.is_file() or recipe.suffix != ".py":
        raise UserError(f"--recipe {recipe} is no Python file")
    sys.path.insert(0, str(recipe.parent))  # as when it runs, for what it imports from beside it
    spec: Any = importlib.util.spec_from_file_location("searched_recipe", recipe)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    values = vars(module).values()
    found = [value for value in values if isinstance(value, type) and issubclass(value, Options)]
    if not found:
        raise UserError(f"--recipe {recipe} is no training recipe: it has no subclass of engine.config.Options")
    return max(found, key=lambda config: len(config.__mro__))


def _entries(written: Sequence[str], file: str | None) -> dict[str, Any]:
    try:
        parse = tomllib.loads if str(file).endswith(".toml") else json.loads
        entries = dict(parse(Path(file).read_text(encoding="utf-8-sig"))) if file else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"--space-file {file}: {error}") from None
    for entry in written:
        name, _, values = entry.partition("=")
        kind, _, ends = values.partition(":")
        entries[name] = {kind: ends.split(":")} if kind in RANGES else values.removeprefix("choice:").split(",")
    return {name.lstrip("-").replace("-", "_"): entry for name, entry in entries.items()}


def _check(config: Any, settings: dict[str, Any], others: dict[str, list[Any]]) -> None:
    """Refuse settings that the recipe takes with none of the other flags' values."""
    refusals = []
    for values in itertools.islice(itertools.product(*others.values()), 1000):
        try:
            config(**settings, **dict(zip(others, values, strict=True)))
            return
        except UserError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def read(written: Sequence[str], file: str | None, config: Any, fixed: Mapping[str, Any]) -> Space:
    space: Space = {}
    entries = _entries(written, file)
    for name in (name for name in RESERVED if name in entries or name in fixed):
        raise UserError(f"{dashed(name)} can't be given to a trial: it is set by the search")
    for name, entry in entries.items():
        kind, values = next(iter(entry.items()), ("", [])) if isinstance(entry, dict) else ("choice", entry)
        if kind not in ("choice", *RANGES) or not isinstance(values, list) or not values:
            raise UserError(
                f"the space of {name} must be a list of choices, or one of {', '.join(RANGES)} with two ends"
            )
        if name in fixed:
            raise UserError(f"{dashed(name)} is both searched and fixed")
        switches = ({"true": True, "false": False}.get(str(value).lower(), value) for value in values)
        typed = [flags.given(config, as_argv({name: value}))[name] for value in switches]
        typed = [int(x) if kind == "int" and type(x) is float and x.is_integer() else x for x in typed]
        number = int if kind == "int" else float
        if kind in RANGES and not (len(typed) == 2 and all(type(x) is number for x in typed) and typed[0] < typed[1]):
            raise UserError(f"{name}={kind} needs a flag that takes {number.__name__}s, and two ends, the lower first")
        if kind == "loguniform" and typed[0] <= 0:
            raise UserError(f"{name}=loguniform needs ends above 0")
        space[name] = kind, typed
    for name, (_, values) in space.items():
        for value in values:
            _check(config, {**fixed, name: value}, {other: space[other][1] for other in space if other != name})
    if not space:
        raise UserError("nothing to search: give --space lr=loguniform:1e-4:1e-3, say, or --space-file")
    return space


def for_ray(space: Space, grid: bool, tune: Any) -> dict[str, Any]:
    def domain(name: str, kind: str, values: list[Any]) -> Any:
        if grid and kind in ("uniform", "loguniform"):
            raise UserError(f"--search grid takes choices and whole ranges, and {name} is {kind}")
        if grid:
            return tune.grid_search(values if kind == "choice" else list(range(values[0], values[1] + 1)))
        if kind == "int":
            return tune.randint(values[0], values[1] + 1)
        return tune.choice(values) if kind == "choice" else getattr(tune, kind)(*values)

    return {name: domain(name, *entry) for name, entry in space.items()}
