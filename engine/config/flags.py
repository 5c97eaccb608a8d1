"""A recipe's config, from its flags, a DeepSpeed file, and the saved settings of the run that it resumes."""

import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from engine import distributed, schedule
from engine.checkpoint import folder, store, upgrade
from engine.config import ds_config
from engine.config.command_line import given
from engine.config.model import adapter_flags, refuse_beside_full
from engine.config.options import Options, OptionsT, run_path
from engine.config.settings import dashed
from engine.errors import UserError

import pydantic

T = TypeVar("T")
_PLANNABLE = ("zero", "micro_tokens", "grad_checkpoint", "compile")
_OF_ONE_JOB = ("max_minutes",)
_OF_ONE_RUN = ("out", "trust_remote_code", "allow_pickle", "allow_mismatch")  # consent is not handed on


def _without_rivals(weaker: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A length or a warm-up that was chosen in one unit displaces a weaker source's in the other."""
    rivals = {name for pair in schedule.WINS_OVER.items() if chosen.keys() & pair for name in pair}
    return {name: value for name, value in weaker.items() if name not in rivals}


def _as_declared(hint: Any, value: Any) -> Any:
    """JSON has no tuples and no paths."""
    try:
        return pydantic.TypeAdapter(hint).validate_python(value) if isinstance(value, str | list) else value
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        return tuple(value) if isinstance(value, list) else value


def _build(config: type[T], settings: Mapping[str, Any]) -> T:
    for spec in fields(cast(Any, config)):
        if spec.name not in settings and spec.default is MISSING and spec.default_factory is MISSING:
            raise UserError(f"{dashed(spec.name)} must be given")
    return config(**settings)


def _over(config: type[OptionsT], saved: Mapping[str, Any], chosen: Mapping[str, Any], *dropped: str) -> OptionsT:
    """What was chosen, and for the rest what was saved. What the memory plan chose then, it chooses again."""
    hints = typing.get_type_hints(config)
    names = {spec.name for spec in fields(config)} - {*dropped, *saved.get("planned", ())}
    kept = {name: _as_declared(hints[name], value) for name, value in saved.items() if name in names}
    cfg = _build(config, kept | dict(chosen))
    return replace(cfg, planned=tuple(name for name in _PLANNABLE if getattr(cfg, name) is None))


def _with_the_adapters_own(config: type[Options], chosen: dict[str, Any]) -> dict[str, Any]:
    names = {spec.name for spec in fields(config)}
    theirs = {name: value for name, value in adapter_flags(Path(chosen["init_from"])).items() if name in names}
    for name, value in theirs.items():
        if chosen.get(name, value) != value:
            raise UserError(f"--init-from keeps the adapter's own config: leave out {dashed(name)}")
    return chosen | theirs


def _from_a_checkpoint(config: type[OptionsT], checkpoint: str, chosen: Mapping[str, Any]) -> OptionsT:
    stored = store.read_manifest(Path(checkpoint)).get("settings", {})
    saved = _without_rivals(upgrade.for_a_new_run(stored), chosen)
    if saved.get("init_from"):  # a run that took its adapter's config from elsewhere hands it on through its checkpoint
        saved["init_from"] = checkpoint
    is_another_model = any(chosen.get(name, saved.get(name)) != saved.get(name) for name in ("model", "revision"))
    pins = ("commit", "revision") if is_another_model else ()
    return _over(config, saved, chosen, *_OF_ONE_JOB, *_OF_ONE_RUN, *pins)


def _parse_training(config: type[OptionsT], typed: dict[str, Any]) -> OptionsT:
    chosen = typed
    if chosen.get("ds_config"):
        chosen = _without_rivals(ds_config.read(chosen["ds_config"]).settings, chosen) | chosen
    if chosen.get("init_from"):
        chosen = _with_the_adapters_own(config, chosen)
    cfg = _over(config, {}, chosen)
    is_under_way = cfg.out and folder.saved_settings(Path(cfg.out))
    if cfg.resume_from and not is_under_way:
        cfg = _from_a_checkpoint(config, cfg.resume_from, chosen)
    path = run_path(cfg)
    saved = folder.saved_settings(path)
    if saved:
        lengths = {name: value for name, value in chosen.items() if name == "epochs"}  # it may lengthen a finished run
        inherited = _without_rivals(saved, lengths) if saved.get("epochs") is None else saved
        return _over(config, inherited, chosen | {"out": str(path)}, *_OF_ONE_JOB)
    if cfg.ds_config:
        ds_config.refuse_other_training(cfg.ds_config)
    if cfg.full:
        refuse_beside_full(typed)
    return cfg


def parse(config: type[T], argv: Sequence[str], description: str | None = None) -> T:
    """Flags win over `--ds-config`, that over the saved run, and that over the defaults."""
    typed = given(config, argv, description)
    return cast(T, _parse_training(config, typed)) if issubclass(config, Options) else _build(config, typed)


def on_every_rank(config: type[T], argv: Sequence[str]) -> T:
    """Collective. `parse` on rank 0, which alone sees the run folder."""
    return config(**distributed.start().on_main(lambda: vars(parse(config, argv))))


def run(main: Callable[[T], Any], config: type[T]) -> None:
    """A recipe's entry point: read the flags, call `main` on every rank, and end cleanly."""
    if {"-h", "--help"} & set(sys.argv):
        given(config, ["--help"], main.__globals__.get("__doc__"))
    with distributed.guard():
        main(on_every_rank(config, sys.argv[1:]))
