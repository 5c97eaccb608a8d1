"""The one command-line parser, for recipes and `zeroloop` commands: from words to a dataclass's fields.

tyro converts the values and writes `--help`. Nothing here reads a file; `engine.config.flags` adds saved settings.
"""

import copy
import difflib
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, Field, fields, make_dataclass
from typing import Annotated, Any, Literal, TypeVar, cast

from engine.errors import UserError
from engine.settings import dashed

import tyro

T = TypeVar("T")

# Each of our flags, and what Trainer, PEFT and TRL call it.
_THEIR_NAMES = {
    "--lr": "learning-rate",
    "--epochs": "num-train-epochs num-epochs",
    "--batch-size": "per-device-train-batch-size train-batch-size gradient-accumulation-steps",
    "--micro-tokens": "per-device-eval-batch-size micro-batch-size",
    "--schedule": "lr-scheduler-type lr-scheduler",
    "--clip": "max-grad-norm",
    "--betas": "adam-beta1 adam-beta2",
    "--eps": "adam-epsilon",
    "--precision": "bf16 fp16 dtype torch-dtype",
    "--grad-checkpoint": "gradient-checkpointing",
    "--out": "output-dir output resume-from-checkpoint",
    "--eval-every": "eval-steps eval-strategy evaluation-strategy",
    "--save-every": "save-steps save-strategy",
    "--keep": "save-total-limit",
    "--best-metric": "metric-for-best-model",
    "--best-direction": "greater-is-better",
    "--log": "report-to",
    "--deterministic": "full-determinism",
    "--ds-config": "deepspeed deepspeed-config",
    "--model": "model-name-or-path model-name",
    "--revision": "model-revision",
    "--train": "train-file train-data dataset dataset-name",
    "--dev": "validation-file eval-file eval-data",
    "--max-length": "max-seq-length max-seq-len cutoff-len",
    "--lora-rank": "lora-r",
    "--lora-targets": "target-modules lora-target-modules",
    "--dropout": "lora-dropout",
    "--quantize": "load-in-4bit load-in-8bit",
    "--suffix": "run-name",
}
_OUR_NAMES = {f"--{theirs}": ours for ours, names in _THEIR_NAMES.items() for theirs in names.split()}


def _visible_fields(config: type) -> dict[str, Field[Any]]:
    return {spec.name: spec for spec in fields(config) if not spec.metadata.get("hidden")}


def _dataclass_of(specs: Collection[Field[Any]], hints: Mapping[str, Any]) -> type:
    members = [(spec.name, hints[spec.name], copy.copy(spec)) for spec in specs]
    return make_dataclass("Flags", members, kw_only=True, namespace={"__doc__": " "})


def _is_switch(hint: Any) -> bool:
    return hint in (bool, bool | None)


def _name(option: str) -> str:
    """The field that `--max-steps`, `--max_steps` or `--max-steps=3` names."""
    return option.partition("=")[0].removeprefix("--").replace("-", "_")


def show_help_if_asked(
    config: type, argv: Sequence[str], description: str | None = None, program: str | None = None
) -> None:
    """Print the flags, grouped by the class that declares them, and exit. A flag's value may be `-h`."""
    hints = typing.get_type_hints(config)
    argv = argv[: argv.index("--")] if "--" in argv else argv

    def needs_value(word: str) -> bool:
        return word.startswith("--") and "=" not in word and not _is_switch(hints.get(_name(word), bool))

    pairs = zip(["", *argv], argv, strict=False)
    if not any(word == "--help" or (word == "-h" and not needs_value(previous)) for previous, word in pairs):
        return
    left = _visible_fields(config)
    for name in _positionals(config):
        hints[name] = Annotated[hints[name], tyro.conf.Positional, tyro.conf.arg(metavar=name.upper())]
    groups = []
    for owner in reversed(config.__mro__):
        own = [left.pop(name) for name in vars(owner).get("__annotations__", ()) if name in left]
        if own:
            title = "recipe" if owner is config and not program else owner.__name__.lower()
            groups.append((title, _dataclass_of(own, hints)))
    grouped = make_dataclass("Flags", groups, kw_only=True)
    tyro.cli(grouped, prog=program, args=["--help"], description=description, config=(tyro.conf.OmitArgPrefixes,))


def _positionals(config: type) -> list[str]:
    return [spec.name for spec in fields(config) if spec.metadata.get("positional")]


def _form(hint: Any) -> str:
    """How a value of this type is written."""
    kind = typing.get_origin(hint)
    parts = typing.get_args(hint)
    if kind is Literal:
        return "{" + ",".join(map(str, parts)) + "}"
    if kind in (typing.Union, types.UnionType):
        return " or ".join(map(_form, parts))
    if kind in (tuple, list):
        return " ".join("…" if part is ... else _form(part) for part in parts)
    return "None" if hint is type(None) else getattr(hint, "__name__", "value").upper()


def _unknown(option: str, known: Sequence[str]) -> UserError:
    if _OUR_NAMES.get(option) in known:
        return UserError(f"unknown flag {option}: here that is {_OUR_NAMES[option]} (see docs/start.md)")
    close = difflib.get_close_matches(option, [*known, *_OUR_NAMES], 1, cutoff=0.75)
    meant = [name for name in (_OUR_NAMES.get(word, word) for word in close) if name in known]
    return UserError(f"unknown flag {option}: " + (f"did you mean {meant[0]}?" if meant else "see --help"))


def _split_at_flags(argv: Sequence[str]) -> list[list[str]]:
    """The words before the first flag, and then each flag with the words that follow it."""
    groups: list[list[str]] = [[]]
    for word in argv:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    return groups


def _takes_many(hint: Any) -> bool:
    return typing.get_origin(hint) in (tuple, list) or any(map(_takes_many, typing.get_args(hint)))


def _convert(config: type, words: Mapping[str, list[str]]) -> dict[str, Any]:
    """The value of each field in `words`, which holds its flag and the words after that."""
    hints = typing.get_type_hints(config)
    specs = _visible_fields(config)
    argv = []
    for own in words.values():  # joined by `=`, a single value may start with a dash
        argv += ["=".join(own)] if len(own) == 2 and "=" not in own[0] else own
    try:
        subset = _dataclass_of([specs[name] for name in words], hints)
        parsed: object = tyro.cli(subset, args=argv, console_outputs=False, add_help=False)
    except SystemExit:
        if len(words) > 1:  # tyro does not tell which flag it refused
            for name, own in words.items():
                _convert(config, {name: own})
        name, own = next(iter(words.items()))
        wanted = "no value" if hints[name] is bool else f"a value of the form {_form(hints[name])}"
        if name in _positionals(config):
            raise UserError(f"{name.upper()} is {wanted}, unlike: {' '.join(own[1:])}") from None
        raise UserError(f"{dashed(name)} takes {wanted}, unlike in: {' '.join(own)}") from None
    return {name: getattr(parsed, name) for name in words}


def given(
    config: type, argv: Sequence[str], description: str | None = None, program: str | None = None
) -> dict[str, Any]:
    """The settings that `argv` names, and only those. A config has at most one positional field."""
    show_help_if_asked(config, argv, description, program)
    hints = typing.get_type_hints(config)
    positionals = _positionals(config)
    known = [name for name in _visible_fields(config) if name not in positionals]
    values: dict[str, Any] = {}
    if "--" in argv and "rest" in known:  # what follows is for another program
        values["rest"] = tuple(argv[argv.index("--") + 1 :])
        argv = argv[: argv.index("--")]
    names = {name: name for name in known} | {f"no_{name}": name for name in known if _is_switch(hints[name])}
    words: dict[str, list[str]] = {}
    unnamed, *groups = _split_at_flags(argv)
    for option, *after in groups:
        if _name(option) == "local_rank":  # the launcher's; the environment says the same
            continue
        if _name(option) not in names:
            raise _unknown(dashed(_name(option)), list(map(dashed, names)))
        name = names[_name(option)]
        if name in words and ... in typing.get_args(hints[name]):
            raise UserError(f"{dashed(name)} is given twice: list all its values after one {dashed(name)}")
        if positionals and not _takes_many(hints[name]):
            count = 0 if _is_switch(hints[name]) or "=" in option else 1
            unnamed += after[count:]
            after = after[:count]
        if _is_switch(hints[name]) and not after and "=" not in option:
            values[name] = _name(option) == name  # else it starts with --no-
            words.pop(name, None)
        else:
            words[name] = [option, *after]
    if unnamed and not positionals:
        raise UserError(f"{unnamed[0]} follows no flag: see --help")
    if unnamed:
        words[positionals[0]] = [dashed(positionals[0]), *unnamed]
    return values | (_convert(config, words) if words else {})


def from_mapping(config: type, entries: Mapping[str, str | list[str]]) -> dict[str, Any]:
    """`given`, for flags that a file holds as names and unconverted text."""
    hints = typing.get_type_hints(config)
    argv = []
    for key, text in entries.items():
        name = _name(key)
        if isinstance(text, list):
            argv += [dashed(name), *text]
        elif _is_switch(hints.get(name)) and text.lower() in ("true", "false"):
            argv.append(dashed(name if text.lower() == "true" else f"no_{name}"))
        else:
            argv.append(f"{dashed(name)}={'None' if text in ('null', '~') else text}")
    return given(config, argv)


def build(config: type[T], settings: Mapping[str, Any]) -> T:
    """The dataclass with these settings. A required one that is missing is the user's error."""
    for spec in fields(cast(Any, config)):
        if spec.name not in settings and spec.default is MISSING and spec.default_factory is MISSING:
            name = spec.name.upper() if spec.metadata.get("positional") else dashed(spec.name)
            raise UserError(f"{name} must be given")
    return config(**settings)
