"""The `zeroloop` command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

import argparse
import functools
import importlib.resources
import sys
from pathlib import Path
from typing import Any

from engine.errors import BAD_INPUT, UserError


def _recipes() -> dict[str, Any]:
    found = importlib.resources.files("engine.recipes").iterdir()
    return {file.name.removesuffix(".py"): file for file in found if file.name.endswith(".py") and file.name[0] != "_"}


def _copy(recipe: str, out: Path | None) -> None:
    target = out or Path(f"{recipe}.py")
    if target.exists():
        raise UserError(f"{target} exists: move it away, or name another file with --out")
    target.write_bytes(_recipes()[recipe].read_bytes())
    print(f"wrote {target}; see its flags with: python {target} --help")


def _inspect(path: Path) -> None:
    from engine.cli.inspect import inspect

    problems = inspect(path)
    print("\n".join(f"problem: {problem}" for problem in problems) or "no problems")
    if problems:
        sys.exit(1)


def _export(checkpoint: Path, out: Path, precision: str, classifier: bool, **settings: Any) -> None:
    from engine import distributed
    from engine.models import export
    from engine.rerank import export as reranking
    from engine.sft.export import chat_model

    distributed.quiet()
    if classifier or reranking.is_reranker(checkpoint):
        job = functools.partial(reranking.reranker, str(checkpoint), classifier, **settings)
    else:
        job = functools.partial(chat_model, str(checkpoint), **settings)
    export.export(job, checkpoint, out, precision, any_base=bool(settings["base"]))


def _plot(runs: list[Path], out: Path) -> None:
    from engine.cli.plot import plot

    plot(runs, out)
    print(f"wrote {out}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("zeroloop", description="A training engine with no Trainer.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(call: Any, help: str) -> Any:
        sub = commands.add_parser(call.__name__.strip("_"), help=help, description=help)
        sub.set_defaults(call=call)
        return sub.add_argument

    add = command(_copy, "copy a recipe into the working directory, to run or to edit")
    add("recipe", choices=sorted(_recipes()), type=lambda name: name.removesuffix(".py"))
    add("--out", type=Path, help="the file to write (default: RECIPE.py)")
    add = command(_inspect, "verify and describe a run, a checkpoint or any PEFT adapter")
    add("path", type=Path)
    add = command(_export, "merge a checkpoint into a model that stock transformers loads")
    add("checkpoint", type=Path)
    add("--out", type=Path, required=True, help="a new or empty folder")
    add("--base", help="where the adapter's base model is now (default: where it was in training)")
    add("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="of the weights (default: fp32)")
    add("--classifier", action="store_true", help="write a yes/no scorer as a one-label sequence classifier")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the base model")
    add("--allow-pickle", action="store_true", help="load the base model's pickled weights")
    add = command(_plot, "draw the loss, learning rate and dev metrics of runs")
    add("runs", type=Path, nargs="+", metavar="RUN")
    add("--out", type=Path, default=Path("plot.png"), help="the picture to write (default: plot.png)")

    arguments = vars(parser.parse_args(argv))
    try:
        arguments.pop("call")(**arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
