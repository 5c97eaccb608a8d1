"""A recipe's config, from its flags, the files that they name, and the saved settings of the run that it resumes."""

import json
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from engine import command_line, distributed, files, log, schedule
from engine.checkpoint import folder, store, upgrade
from engine.command_line import given
from engine.config import ds_config
from engine.config.model import adapter_flags, base_settings, refuse_beside_full, refuse_other_default
from engine.config.options import Options, OptionsT, run_path
from engine.errors import UserError
from engine.settings import dashed

import pydantic
import yaml

T = TypeVar("T")
_PLANNABLE = ("zero", "micro_tokens", "grad_checkpoint", "compile")  # the memory plan chooses those left at None
_PER_LAUNCH = ("max_minutes", "config")  # a resume does not inherit these
_CONSENT = ("trust_remote_code", "allow_pickle", "allow_mismatch")  # a new run takes these from the command line only
_DERIVED = ("lr", "lora_alpha", "max_length")  # left at None, these follow the next few
_DERIVED_FROM = ("model", "full", "lora_rank")
# In a config.json, but not flags:
_RUN_RECORDS = ("run_id", "project", "total_steps", "trains", "chat_rules", "began_unchecked")


def _without_overridden(weaker: Mapping[str, Any], stronger: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the length or warm-up of `weaker` where `stronger` sets it in either unit."""
    overridden = {name for pair in schedule.WINS_OVER.items() if stronger.keys() & pair for name in pair}
    return {name: value for name, value in weaker.items() if name not in overridden}


def _from_json(hint: Any, value: Any) -> Any:
    """JSON has no tuples and no paths."""
    try:
        return pydantic.TypeAdapter(hint).validate_python(value) if isinstance(value, str | list) else value
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        return tuple(value) if isinstance(value, list) else value


def _inherited(config: type, saved: Mapping[str, Any], dropped: Collection[str] = ()) -> dict[str, Any]:
    """The saved settings that carry over. What the memory plan chose then, it chooses again."""
    hints = typing.get_type_hints(config)
    names = {spec.name for spec in fields(config)} - {*_PER_LAUNCH, *dropped, *saved.get("planned", ())}
    return {name: _from_json(hints[name], value) for name, value in saved.items() if name in names}


def _inherited_by_new_run(config: type, saved: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    is_another_model = any(typed.get(name, saved.get(name)) != saved.get(name) for name in ("model", "revision"))
    pins = ("commit", "revision") if is_another_model else ()
    return _without_overridden(_inherited(config, saved, ("out", *_CONSENT, *pins)), typed)


def merge_settings(config: type[OptionsT], saved: Mapping[str, Any], typed: Mapping[str, Any]) -> OptionsT:
    """Command-line values override saved ones."""
    cfg = command_line.build(config, {**saved, **typed})
    planned = tuple(name for name in _PLANNABLE if getattr(cfg, name) is None)
    derived = {name for name in saved.get("derived", ()) if name not in typed}
    derived |= set(typed.get("derived", ()))
    derived |= {name for name in _DERIVED if getattr(cfg, name, 0) is None}
    return replace(cfg, planned=planned, derived=tuple(sorted(derived)))


def _read_yaml(config: type, text: str) -> dict[str, Any]:
    try:
        entries = yaml.load(text, yaml.BaseLoader) or {}  # all text: YAML's own types make `no` False and `1e-4` text
    except yaml.YAMLError as error:
        raise UserError(" ".join(str(error).split())) from None
    if not isinstance(entries, dict):
        raise UserError("write a flag on each line, as in `lr: 1e-4`")
    for key, value in entries.items():
        if not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
            raise UserError(f"{key} must be a value or a list of values")
    settings = command_line.from_mapping(config, entries)
    if "config" in settings:
        raise UserError("it can't name another --config")
    return settings


def _of_run(config: type, saved: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """What a new run takes from another's config.json."""
    names = {spec.name for spec in fields(config)}
    unknown = saved.keys() - names - set(_RUN_RECORDS)
    if unknown:
        raise UserError(f"this recipe has no {dashed(min(unknown))}: is the run from another recipe?")
    saved = upgrade.settings(saved)
    is_another_recipe = not names - {"config", "derived"} <= saved.keys()
    if "train" in typed:  # an older release's rules are kept only for the data that they have read
        saved = upgrade.for_a_new_run(saved) | {"assumed": []}
    settings = _inherited_by_new_run(config, saved, typed)
    derived = [name for name in settings.pop("derived", ()) if name not in typed]
    if is_another_recipe or any(typed.get(name, saved.get(name)) != saved.get(name) for name in _DERIVED_FROM):
        return {name: value for name, value in settings.items() if name not in derived}
    return settings | {"derived": tuple(derived)}


def _read_config_file(config: type, path: str, typed: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a run's config.json or in a YAML file."""
    text = files.read_text(path, "--config")
    saved = None
    with suppress(ValueError):
        saved = json.loads(text)
    try:
        if isinstance(saved, dict) and "run_id" in saved:
            settings = _of_run(config, saved, typed)
        else:
            saved = _read_yaml(config, text)
            settings = {name: value for name, value in saved.items() if name not in _CONSENT}
    except UserError as error:
        raise UserError(f"--config {path}: {error}") from None
    for name in _CONSENT:
        if saved.get(name) and name not in typed:
            log.warn(f"{dashed(name)} is not taken from {path}: give it yourself if the run needs it")
    return _without_overridden(settings, typed)


def _with_adapter_settings(config: type[Options], settings: dict[str, Any]) -> dict[str, Any]:
    """Add the LoRA settings of the adapter in `--init-from`."""
    if not settings.get("init_from"):
        return settings
    names = {spec.name for spec in fields(config)}
    adapter = {name: value for name, value in adapter_flags(Path(settings["init_from"])).items() if name in names}
    for name, value in adapter.items():
        if settings.get(name, value) != value:
            raise UserError(f"--init-from keeps the adapter's own config: leave out {dashed(name)}")
    return settings | adapter


def _with_ds_config(settings: dict[str, Any]) -> dict[str, Any]:
    if not settings.get("ds_config"):
        return settings
    return _without_overridden(ds_config.read(settings["ds_config"]).settings, settings) | settings


def _with_files(config: type[Options], typed: dict[str, Any]) -> dict[str, Any]:
    """Add what `--ds-config`, `--init-from` and `--config` hold."""
    settings = _with_adapter_settings(config, _with_ds_config(typed))
    if not typed.get("config"):
        return settings
    from_file = _read_config_file(config, typed["config"], settings)
    if "assumed" not in from_file:  # a run's config.json already has what the files that it names hold
        from_file = _with_adapter_settings(config, _without_overridden(_with_ds_config(from_file), settings))
    return from_file | settings


def _from_checkpoint(config: type[OptionsT], checkpoint: str, settings: Mapping[str, Any]) -> OptionsT:
    saved = upgrade.for_a_new_run(store.read_manifest(Path(checkpoint)).get("settings", {}))
    if saved.get("init_from"):  # the checkpoint has the adapter's config, and the original may be gone
        saved["init_from"] = checkpoint
    return merge_settings(config, _inherited_by_new_run(config, saved, settings), settings)


def with_saved_settings(config: type[OptionsT], typed: dict[str, Any]) -> OptionsT:
    """A training config. Strongest first: flags, `--ds-config`, `--config`, the saved run, the defaults."""
    settings = _with_files(config, typed)
    cfg = merge_settings(config, {}, settings)
    is_under_way = cfg.out and folder.saved_settings(Path(cfg.out))
    if cfg.resume_from and not is_under_way:
        cfg = _from_checkpoint(config, cfg.resume_from, settings)
    path = run_path(cfg)
    if not cfg.out and not folder.saved_settings(path):
        path = upgrade.former_default_folder(path) or path
    saved = folder.saved_settings(path)
    if saved:
        if "epochs" in settings and saved.get("epochs") is None:  # it may lengthen a finished run
            saved.pop("max_steps", None)
        return merge_settings(config, _inherited(config, saved), settings | {"out": str(path)})
    if cfg.ds_config:
        ds_config.refuse_other_training(cfg.ds_config)
    if cfg.full:
        refuse_beside_full(typed)
    elif cfg.init_from and not cfg.resume_from:  # the base model as the adapter was trained on it
        if "model" not in settings:
            refuse_other_default(cfg.init_from, cfg.model)
        return merge_settings(config, base_settings(cfg.init_from, cfg.model), settings)
    return cfg


def parse(config: type[T], argv: Sequence[str], description: str | None = None) -> T:
    """The config that a launch with these flags gets."""
    typed = given(config, argv, description)
    if issubclass(config, Options):
        return cast(T, with_saved_settings(config, typed))
    return command_line.build(config, typed)


def on_every_rank(config: type[T], argv: Sequence[str]) -> T:
    """Collective. `parse` on rank 0, which alone sees the run folder."""
    return config(**distributed.start().on_main(lambda: vars(parse(config, argv))))


def run(main: Callable[[T], Any], config: type[T]) -> None:
    """A recipe's entry point: read the flags, call `main` on every rank, and end cleanly."""
    command_line.show_help_if_asked(config, sys.argv[1:], main.__globals__.get("__doc__"))
    with distributed.guard():
        main(on_every_rank(config, sys.argv[1:]))
