"""A search space over a recipe's own flags, checked against that recipe before any trial starts."""

import importlib.util
import itertools
import json
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from engine.config import Options, dashed, flags
from engine.errors import UserError
from engine.search.trial import as_argv

RANGES = ("uniform", "loguniform", "int")
RESERVED = ("out", "keep", "save_every", "threads", "best_metric", "best_direction", "dry_run", "max_minutes", "log")
_MOST_COMBINATIONS = 1000  # that are tried before a value is refused


class Domain(NamedTuple):
    """The values that one flag is searched over."""

    kind: str  # "choice", or one of RANGES
    values: list[Any]  # the choices, or the range's two ends


Space = dict[str, Domain]  # by the setting's name


def recipe_config(recipe: Path) -> type[Options]:
    """Import a recipe's file, and find its class of flags."""
    spec = importlib.util.spec_from_file_location("searched_recipe", recipe)
    if not recipe.is_file() or recipe.suffix != ".py" or spec is None or spec.loader is None:
        raise UserError(f"--recipe {recipe} is no Python file")
    sys.path.insert(0, str(recipe.parent))  # as when it runs, for what it imports from beside it
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    found = [value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Options)]
    if not found:
        raise UserError(f"--recipe {recipe} is no training recipe: it has no subclass of engine.config.Options")
    return max(found, key=lambda config: len(config.__mro__))  # the others are its bases


def _file_entries(file: str) -> dict[str, Any]:
    parse = tomllib.loads if file.endswith(".toml") else json.loads
    try:
        return dict(parse(Path(file).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"--space-file {file}: {error}") from None


def _entries(written: Sequence[str], file: str | None) -> dict[str, Any]:
    """For each setting a list of choices or {KIND: [LOW, HIGH]}, unchecked. The command line wins over the file."""
    entries = _file_entries(file) if file else {}
    for entry in written:
        name, _, values = entry.partition("=")
        kind, _, ends = values.partition(":")
        if kind in RANGES:
            entries[name] = {kind: ends.split(":")}
        else:
            entries[name] = values.removeprefix("choice:").split(",")
    return {name.lstrip("-").replace("-", "_"): entry for name, entry in entries.items()}


def _as_the_recipe_reads(config: type[Options], name: str, value: Any) -> Any:
    if str(value).lower() in ("true", "false"):
        value = str(value).lower() == "true"
    return flags.given(config, as_argv({name: value}))[name]


def _range(name: str, kind: str, ends: list[Any]) -> Domain:
    if kind == "int":  # a flag that takes floats may be searched over whole numbers
        ends = [int(end) if isinstance(end, float) and end.is_integer() else end for end in ends]
    number = int if kind == "int" else float
    are_two_numbers = [type(end) for end in ends] == [number, number]
    if not (are_two_numbers and ends[0] < ends[1]):
        raise UserError(f"{name}={kind} needs a flag that takes {number.__name__}s, and two ends, the lower first")
    if kind == "loguniform" and ends[0] <= 0:
        raise UserError(f"{name}=loguniform needs ends above 0")
    return Domain(kind, ends)


def _domain(config: type[Options], name: str, entry: Any) -> Domain:
    if isinstance(entry, dict) and len(entry) == 1:
        ((kind, values),) = entry.items()
    else:
        kind = "choice"
        values = entry
    if kind not in ("choice", *RANGES) or not isinstance(values, list) or not values:
        raise UserError(f"the space of {name} must be a list of choices, or one of {', '.join(RANGES)} with two ends")
    values = [_as_the_recipe_reads(config, name, value) for value in values]
    return Domain(kind, values) if kind == "choice" else _range(name, kind, values)


def _check(config: type[Options], settings: dict[str, Any], others: dict[str, list[Any]]) -> None:
    """Refuse settings that the recipe takes with none of the other searched flags' values."""
    refusals = []
    for values in itertools.islice(itertools.product(*others.values()), _MOST_COMBINATIONS):
        try:
            config(**settings, **dict(zip(others, values, strict=True)))
            return
        except UserError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def read(written: Sequence[str], file: str | None, config: type[Options], fixed: Mapping[str, Any]) -> Space:
    """The space of `--space` and `--space-file`, for a recipe with the flags `config` and the settings `fixed`."""
    entries = _entries(written, file)
    for name in RESERVED:
        if name in entries or name in fixed:
            raise UserError(f"{dashed(name)} can't be given to a trial: it is set by the search")
    if not entries:
        raise UserError("nothing to search: give --space lr=loguniform:1e-4:1e-3, say, or --space-file")
    for name in entries:
        if name in fixed:
            raise UserError(f"{dashed(name)} is both searched and fixed")

    space = {name: _domain(config, name, entry) for name, entry in entries.items()}
    for name, domain in space.items():
        others = {other: space[other].values for other in space if other != name}
        for value in domain.values:
            _check(config, {**fixed, name: value}, others)
    return space


def _on_a_grid(name: str, kind: str, values: list[Any]) -> list[Any]:
    if kind == "choice":
        return values
    if kind != "int":
        raise UserError(f"--search grid takes choices and whole ranges, and {name} is {kind}")
    low, high = values
    return list(range(low, high + 1))


def _sampled(kind: str, values: list[Any], tune: ModuleType) -> object:
    if kind == "choice":
        return tune.choice(values)
    low, high = values
    if kind == "int":
        return tune.randint(low, high + 1)
    if kind == "uniform":
        return tune.uniform(low, high)
    return tune.loguniform(low, high)


def for_ray(space: Space, grid: bool, tune: ModuleType) -> dict[str, Any]:
    """The space as Ray Tune's `param_space`."""
    if grid:
        return {name: tune.grid_search(_on_a_grid(name, kind, values)) for name, (kind, values) in space.items()}
    return {name: _sampled(kind, values, tune) for name, (kind, values) in space.items()}
