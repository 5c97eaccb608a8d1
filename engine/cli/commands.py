"""The `zeroloop` command. A subcommand is a dataclass of flags, and imports what it needs only when it runs."""

import importlib.resources
import sys
from dataclasses import MISSING, dataclass
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Literal

from engine import command_line, files, outputs
from engine.errors import BAD_INPUT, UserError
from engine.serving.request import Loading, Request
from engine.settings import Settings, flag


def _recipes() -> dict[str, Traversable]:
    found = importlib.resources.files("engine.recipes").iterdir()
    scripts = (file for file in found if file.name.endswith(".py") and not file.name.startswith("_"))
    return {file.name.removesuffix(".py"): file for file in scripts}


@dataclass(frozen=True, kw_only=True)
class Copy(Settings):
    """Copy a recipe into the working directory, to run or to edit."""

    recipe: str = flag(MISSING, f"One of {', '.join(sorted(_recipes()))}.", positional=True)
    out: Path | None = flag(None, "The file to write. None: RECIPE.py.")

    def run(self) -> None:
        name = self.recipe.removesuffix(".py")
        recipes = _recipes()
        if name not in recipes:
            raise UserError(f"there is no recipe {name}: choose from {', '.join(sorted(recipes))}")
        target = self.out or Path(f"{name}.py")
        if target.exists():
            raise UserError(f"{target} exists: move it away, or name another file with --out")
        files.write_text(target, recipes[name].read_text(encoding="utf-8"))
        print(f"wrote {target}; see its flags with: python {target} --help")


@dataclass(frozen=True, kw_only=True)
class Inspect(Settings):
    """Verify and describe a run, a checkpoint or any PEFT adapter."""

    path: Path = flag(MISSING, "Its folder.", positional=True)

    def run(self) -> None:
        from engine.cli.inspect import inspect

        problems = inspect(self.path)
        print("\n".join(f"problem: {problem}" for problem in problems) or "no problems")
        if problems:
            sys.exit(1)


@dataclass(frozen=True, kw_only=True)
class Export(Loading):
    """Merge a checkpoint into a model that stock transformers loads."""

    checkpoint: Path = flag(MISSING, "A checkpoint's folder.", positional=True)
    out: Path = flag(MISSING, "A new or empty folder.")
    precision: Literal["fp32", "bf16", "fp16"] = flag("fp32", "Of the exported weights.")
    adapter: bool = flag(False, "Do not merge: write the adapter, its tokenizer and a card, ready to upload.")
    classifier: bool = flag(False, "Write a yes/no scorer as a one-label classifier.")
    onnx: bool = flag(False, "Add ONNX graphs, in fp32 and int8.")
    data: tuple[str, ...] = flag((), "Candidates to check and time those on.")

    def run(self) -> None:
        from engine import distributed
        from engine.serving.export import export

        distributed.quiet()
        settings = dict(vars(self))
        export(with_onnx=settings.pop("onnx"), adapter_only=settings.pop("adapter"), **settings)


@dataclass(frozen=True, kw_only=True)
class Predict(Request):
    """Write scores, classes, answers or vectors for the rows of a file."""

    out: Path = flag(MISSING, "JSON Lines, with a line for each row.")

    def run(self) -> None:
        from engine import distributed
        from engine.serving.predict import predict

        distributed.quiet()
        predict(self, self.out)


@dataclass(frozen=True, kw_only=True)
class Plot(Settings):
    """Draw the loss, learning rate and dev metrics of runs."""

    runs: tuple[Path, ...] = flag(MISSING, "Run folders.", positional=True)
    out: Path = flag(Path("plot.png"), "The picture to write.")

    def run(self) -> None:
        from engine.cli.plot import plot

        outputs.claim(self.out, [run / "metrics.jsonl" for run in self.runs])
        plot(list(self.runs), self.out)
        print(f"wrote {self.out}")


_COMMANDS: dict[str, Any] = {"copy": Copy, "inspect": Inspect, "export": Export, "predict": Predict, "plot": Plot}


def _usage() -> str:
    purposes = {name: command.__doc__ for name, command in _COMMANDS.items()}
    purposes["compare"] = "Say whether one model or TREC run ranks better than another."
    lines = "".join(f"  {name:9}{purpose}\n" for name, purpose in purposes.items())
    return f"usage: zeroloop COMMAND [--help]\n\nA training engine with no Trainer.\n\n{lines}"


def _run(name: str, words: list[str]) -> None:
    if name == "compare":  # its flags extend the tasks' own, which need torch
        from engine.compare.command import run

        run(words)
    elif name in _COMMANDS:
        command = _COMMANDS[name]
        typed = command_line.given(command, words, command.__doc__, f"zeroloop {name}")
        command_line.build(command, typed).run()
    else:
        raise UserError(f"there is no command {name}: see zeroloop --help")


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand. A user's mistake is one line and exit code 2."""
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in ("-h", "--help"):
        print(_usage(), end="", file=sys.stdout if argv else sys.stderr)
        sys.exit(0 if argv else BAD_INPUT)
    try:
        _run(argv[0], argv[1:])
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, files.WriteError) else BAD_INPUT)
