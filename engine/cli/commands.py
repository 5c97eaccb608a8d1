"""The `zeroloop` command. A subcommand is a dataclass of flags, and imports what it needs only when it runs."""

import importlib.resources
import sys
from dataclasses import MISSING, dataclass
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Literal

from engine import command_line, files, outputs
from engine.data import doubts
from engine.errors import BAD_INPUT, UserError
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
class Loading(Settings):
    """How a checkpoint's base model is found and loaded."""

    base: str | None = flag(None, "Where the adapter's base model is now. None: where it was in training.")
    trust_remote_code: bool = flag(False, "Run the code that comes with the base model.")
    allow_pickle: bool = flag(False, "Load the base model's pickled weights.")
    allow_mismatch: bool = flag(
        False, "Use a model otherwise than it was trained: on another base, or without its head or pooling."
    )


@dataclass(frozen=True, kw_only=True)
class Export(Loading):
    """Merge a checkpoint into a model that stock transformers loads."""

    checkpoint: Path = flag(MISSING, "A checkpoint's folder.", positional=True)
    out: Path = flag(MISSING, "A new or empty folder.")
    precision: Literal["fp32", "bf16", "fp16"] = flag("fp32", "Of the exported weights.")
    classifier: bool = flag(False, "Write a yes/no scorer as a one-label classifier.")
    onnx: bool = flag(False, "Add ONNX graphs, in fp32 and int8.")
    data: tuple[str, ...] = flag((), "Candidates to check and time those on.")

    def run(self) -> None:
        from engine import distributed
        from engine.serving.export import export

        distributed.quiet()
        settings = dict(vars(self))
        export(with_onnx=settings.pop("onnx"), **settings)


@dataclass(frozen=True, kw_only=True)
class Predict(Loading):
    """Write scores, classes, answers or vectors for the rows of a file."""

    checkpoint: str = flag(MISSING, "A checkpoint, an export, or a Hugging Face name.", positional=True)
    data: tuple[str, ...] = flag(MISSING, "Rows as in training, which need no labels.", (bool, "given"))
    out: Path = flag(MISSING, "JSON Lines, with a line for each row.")
    columns: tuple[str, ...] = flag((), "Other field names, as OURS=YOURS (a name, or a number from 1).")
    ignore_fields: tuple[str, ...] = flag((), "Fields of a row or a message to read past.")
    accept: tuple[doubts.Kind, ...] = flag((), "Doubts about the data that are no reason to stop.")
    encoding: str = flag("utf-8", "Of text files that have no byte-order mark, such as cp1252.")
    skip_bad_rows: bool = flag(False, "Write an error in a bad row's place instead of stopping.")
    task: Literal["rerank", "embed", "chat"] | None = flag(None, "For a model whose files do not say what it is for.")
    max_new_tokens: int | None = flag(None, "chat: the longest answer. None: 512.")
    parse_special_tokens: bool | None = flag(
        None, "chat: read <|im_start|> and the like in the data as tokens. None: as a checkpoint was trained."
    )
    embed_as: Literal["query", "document"] | None = flag(None, "embed: which prompt a row's `text` gets.")
    image_root: str | None = flag(None, "rerank: where pictures' paths start. None: beside the file.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto: bf16 on a GPU that has it.")
    micro_tokens: int | None = flag(None, "Token budget of a forward call; lower it to save memory.")

    def run(self) -> None:
        from engine import distributed
        from engine.serving.predict import predict
        from engine.serving.request import Request

        distributed.quiet()
        settings = dict(vars(self))
        out = settings.pop("out")
        predict(Request(**settings), out)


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
