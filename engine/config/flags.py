"""From the command line to a recipe's config, with the saved values of the run that it resumes."""

import contextlib
import difflib
import io
import re
import sys
import typing
from collections.abc import Callable, Sequence
from dataclasses import field, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from engine import schedule
from engine.checkpoint import folder, store
from engine.config import ds_config
from engine.config.model import adapter_flags
from engine.config.options import Options, run_path
from engine.config.settings import dashed
from engine.distributed import stopping
from engine.errors import UserError

import tyro

T = TypeVar("T")


def _grouped(config: Any) -> Any:
    """`config` with its fields nested by the class that declares them, which tyro shows as groups."""
    hints, left, groups = typing.get_type_hints(config), {spec.name: spec for spec in fields(config)}, []
    for owner in reversed(config.__mro__):
        own = [left.pop(name) for name in vars(owner).get("__annotations__", ()) if name in left]
        members = [
            (s.name, hints[s.name], field(default=s.default, default_factory=s.default_factory, metadata=s.metadata))  # type: ignore[call-overload]
            for s in own
        ]
        if members:
            group = make_dataclass(owner.__name__, members, kw_only=True, namespace={"__doc__": " "})
            groups.append(("recipe" if owner is config else owner.__name__.lower(), group))
    return make_dataclass("Flags", groups, kw_only=True)


def given(config: Any, argv: Sequence[str], description: str | None = None) -> dict[str, Any]:
    """The settings that `argv` names, and only those."""
    hints = typing.get_type_hints(config)
    known = {dashed(spec.name): spec.name for spec in fields(config)}
    known |= {dashed(f"no_{name}"): name for name in known.values() if hints[name] in (bool, bool | None)}
    words, named, rest = [], set(), {}
    if "--" in argv and "rest" in hints:  # what follows is for another program
        argv, rest = argv[: argv.index("--")], {"rest": tuple(argv[argv.index("--") + 1 :])}
    for word in argv:
        if word.startswith("--") and word != "--help":
            option = word.partition("=")[0].replace("_", "-")
            if option == "--local-rank":  # the launcher's; the environment says the same
                continue
            if option not in known:
                close = difflib.get_close_matches(option, known, 1)
                raise UserError(f"unknown flag {option}: " + (f"did you mean {close[0]}?" if close else "see --help"))
            if known[option] in named and typing.get_args(hints[known[option]])[-1:] == (...,):
                raise UserError(f"{option} is given twice: list all its values after one {option}")
            named.add(known[option])
            if hints[known[option]] == bool | None and "=" not in word:  # a switch whose default is automatic
                word = f"{dashed(known[option])}={option == dashed(known[option])}"
        words.append(word)
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        try:
            groups = tyro.cli(
                _grouped(config), args=words, description=description, config=(tyro.conf.OmitArgPrefixes,)
            )
        except SystemExit as error:
            if not error.code:
                raise
            text = re.sub(r"\x1b\[[\d;]*m|[╭╮╰╯│─]", " ", complaint.getvalue()).split("For full helptext")[0]
            text = " ".join(text.split())
            if wrong := re.search(r"Error parsing (--\S+):.*Argument helptext: \S+ (\S+)", text):
                text = f"{wrong[1]} takes a value of the form {wrong[2]}"
            raise UserError(text) from None
    return {
        name: value for group in vars(groups).values() for name, value in vars(group).items() if name in named
    } | rest


def _without_rivals(weaker: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """A length or a warm-up that was chosen in one unit displaces a weaker source's in the other."""
    rivals = [name for pair in schedule.WINS_OVER.items() if chosen.keys() & pair for name in pair]
    return {name: value for name, value in weaker.items() if name not in rivals}


def parse(config: type[T], argv: Sequence[str], description: str | None = None) -> T:
    """Flags win over `--ds-config`, that over the saved run, and that over the defaults."""
    chosen = given(config, argv, description)
    if not issubclass(config, Options):
        return config(**chosen)
    names = {spec.name for spec in fields(config)}

    def over(weaker: dict[str, Any], *dropped: str) -> Any:
        kept: Any = {n: tuple(v) if isinstance(v, list) else v for n, v in weaker.items() if n in names - {*dropped}}
        return config(**kept | chosen)

    if chosen.get("ds_config"):
        chosen = _without_rivals(ds_config.read(chosen["ds_config"])[0], chosen) | chosen
    if chosen.get("init_from"):
        theirs = {name: value for name, value in adapter_flags(Path(chosen["init_from"])).items() if name in names}
        for name in (name for name in theirs if chosen.get(name, theirs[name]) != theirs[name]):
            raise UserError(f"--init-from keeps the adapter's own config: leave out {dashed(name)}")
        chosen |= theirs
    cfg = over({})
    if cfg.resume_from and not (cfg.out and folder.saved_settings(Path(cfg.out))):
        source = _without_rivals(store.read_manifest(Path(cfg.resume_from)).get("settings", {}), chosen)
        # A run that took its adapter's config from elsewhere hands it on through its checkpoint.
        source["init_from"] = source.get("init_from") and cfg.resume_from
        cfg = over(source, "out", "max_minutes", "trust_remote_code", "allow_pickle")  # consent is not inherited
    if saved := folder.saved_settings(path := run_path(cfg)):
        cfg = replace(over(saved, "max_minutes"), out=str(path))  # a time limit belongs to one job
    return cfg


def run(main: Callable[[T], Any], config: type[T]) -> None:
    """A recipe's entry point: read the flags on rank 0, call `main` on every rank, and end cleanly."""
    description = main.__globals__.get("__doc__")
    if {"-h", "--help"} & set(sys.argv):
        given(config, ["--help"], description)
    with stopping.guard() as world:
        main(config(**world.on_main(lambda: vars(parse(config, sys.argv[1:], description)))))
