"""From words on the command line to the settings that they name. tyro reads each value, and writes `--help`."""

import copy
import difflib
import types
import typing
from collections.abc import Sequence
from dataclasses import Field, fields, make_dataclass
from typing import Any, Literal

from engine.config.settings import dashed
from engine.errors import UserError

import tyro

# What people who come from Trainer, PEFT and TRL type, and ours.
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


def _typeable(config: type) -> dict[str, Field[Any]]:
    return {spec.name: spec for spec in fields(config) if not spec.metadata.get("hidden")}


def _dataclass_of(title: str, specs: Sequence[Field[Any]], hints: dict[str, Any]) -> type:
    members = [(spec.name, hints[spec.name], copy.copy(spec)) for spec in specs]
    return make_dataclass(title, members, kw_only=True, namespace={"__doc__": " "})


def _show_help(config: type, description: str | None) -> None:
    """The flags in groups, by the class that declares them. It ends the process."""
    hints = typing.get_type_hints(config)
    left = _typeable(config)
    groups = []
    for owner in reversed(config.__mro__):
        own = [left.pop(name) for name in vars(owner).get("__annotations__", ()) if name in left]
        if own:
            groups.append(("recipe" if owner is config else owner.__name__.lower(), _dataclass_of("Group", own, hints)))
    grouped = make_dataclass("Flags", groups, kw_only=True)
    tyro.cli(grouped, args=["--help"], description=description, config=(tyro.conf.OmitArgPrefixes,))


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
        return UserError(f"unknown flag {option}: here that is {_OUR_NAMES[option]} (see docs/from-trainer.md)")
    close = difflib.get_close_matches(option, [*known, *_OUR_NAMES], 1, cutoff=0.75)
    meant = [name for name in (_OUR_NAMES.get(word, word) for word in close) if name in known]
    return UserError(f"unknown flag {option}: " + (f"did you mean {meant[0]}?" if meant else "see --help"))


def _by_flag(argv: Sequence[str]) -> list[list[str]]:
    """Each flag with the words that follow it."""
    phrases: list[list[str]] = []
    for word in argv:
        if word.startswith("--"):
            phrases.append([word])
        elif phrases:
            phrases[-1].append(word)
        else:
            raise UserError(f"{word} follows no flag: see --help")
    return phrases


def _value(spec: Field[Any], hint: Any, phrase: list[str]) -> Any:
    is_bare = len(phrase) == 1 and "=" not in phrase[0]
    if hint in (bool, bool | None) and is_bare:
        return phrase[0].replace("_", "-") == dashed(spec.name)  # else it starts with --no-
    try:
        parsed: object = tyro.cli(_dataclass_of("Flag", [spec], {spec.name: hint}), args=phrase, console_outputs=False)
    except SystemExit:
        wanted = "no value" if hint is bool else f"a value of the form {_form(hint)}"
        raise UserError(f"{dashed(spec.name)} takes {wanted}, unlike in: {' '.join(phrase)}") from None
    return getattr(parsed, spec.name)


def given(config: type, argv: Sequence[str], description: str | None = None) -> dict[str, Any]:
    """The settings that `argv` names, and only those."""
    hints = typing.get_type_hints(config)
    specs = _typeable(config)
    chosen: dict[str, Any] = {}
    if "--" in argv and "rest" in specs:  # what follows is for another program
        chosen["rest"] = tuple(argv[argv.index("--") + 1 :])
        argv = argv[: argv.index("--")]
    if "--help" in argv or "-h" in argv:
        _show_help(config, description)
    names = {dashed(name): name for name in specs}
    names |= {dashed(f"no_{name}"): name for name in specs if hints[name] in (bool, bool | None)}
    for phrase in _by_flag(argv):
        option = phrase[0].partition("=")[0].replace("_", "-")
        if option == "--local-rank":  # the launcher's; the environment says the same
            continue
        if option not in names:
            raise _unknown(option, list(names))
        name = names[option]
        if name in chosen and ... in typing.get_args(hints[name]):
            raise UserError(f"{option} is given twice: list all its values after one {option}")
        chosen[name] = _value(specs[name], hints[name], phrase)
    return chosen
