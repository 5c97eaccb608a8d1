"""The `zeroloop` command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

import argparse
import importlib.resources
import sys
from collections.abc import Callable
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, get_args

from engine import files, outputs
from engine.data import doubts
from engine.errors import BAD_INPUT, UserError


def _recipes() -> dict[str, Traversable]:
    found = importlib.resources.files("engine.recipes").iterdir()
    scripts = (file for file in found if file.name.endswith(".py") and not file.name.startswith("_"))
    return {file.name.removesuffix(".py"): file for file in scripts}


def _copy(recipe: str, out: Path | None) -> None:
    target = out or Path(f"{recipe}.py")
    if target.exists():
        raise UserError(f"{target} exists: move it away, or name another file with --out")
    files.write_text(target, _recipes()[recipe].read_text(encoding="utf-8"))
    print(f"wrote {target}; see its flags with: python {target} --help")


def _inspect(path: Path) -> None:
    from engine.cli.inspect import inspect

    problems = inspect(path)
    print("\n".join(f"problem: {problem}" for problem in problems) or "no problems")
    if problems:
        sys.exit(1)


def _export(**settings: Any) -> None:
    from engine import distributed
    from engine.serving.export import export

    distributed.quiet()
    export(**settings)


def _predict(out: Path, **settings: Any) -> None:
    from engine import distributed
    from engine.serving.predict import predict
    from engine.serving.request import Request

    distributed.quiet()
    predict(Request(**settings), out)


def _compare(words: list[str]) -> None:
    from engine.compare.command import run

    run(words)


def _plot(runs: list[Path], out: Path) -> None:
    from engine.cli.plot import plot

    outputs.claim(out, [run / "metrics.jsonl" for run in runs])
    plot(runs, out)
    print(f"wrote {out}")


def _add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base", help="where the adapter's base model is now (default: where it was in training)")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the base model")
    add("--allow-pickle", action="store_true", help="load the base model's pickled weights")
    add(
        "--allow-mismatch",
        action="store_true",
        help="use a model otherwise than it was trained: on another base, or without its head or pooling",
    )


def _add_predicting(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", help="a checkpoint, an export, or a Hugging Face name")
    add("--data", nargs="+", required=True, metavar="FILE", help="rows as in training, which need no labels")
    add("--out", type=Path, required=True, metavar="FILE", help="JSON Lines, with a line for each row")
    add("--columns", nargs="+", default=(), metavar="OURS=YOURS", help="other field names, or numbers from 1")
    add("--ignore-fields", nargs="+", default=(), metavar="FIELD", help="fields of a row or a message to read past")
    add(
        "--accept",
        nargs="+",
        default=(),
        choices=get_args(doubts.Kind),
        metavar="DOUBT",
        help="doubts about the data that are no reason to stop; a refusal names its own",
    )
    add("--encoding", default="utf-8", help="of text files that have no byte-order mark, such as cp1252")
    add("--skip-bad-rows", action="store_true", help="write an error in a bad row's place instead of stopping")
    add("--task", choices=("rerank", "embed", "chat"), help="for a model whose files do not say what it is for")
    add("--max-new-tokens", type=int, metavar="N", help="chat: the longest answer (default: 512)")
    add(
        "--parse-special-tokens",
        action="store_const",
        const=True,
        help="chat: read <|im_start|> and its kin in the data as tokens (default: as a checkpoint was trained)",
    )
    add("--embed-as", choices=("query", "document"), help="embed: which prompt a row's `text` gets")
    add("--image-root", metavar="FOLDER", help="rerank: where pictures' paths start (default: beside the file)")
    add("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto", help="auto: bf16 on a GPU that has it")
    add("--micro-tokens", type=int, metavar="N", help="token budget of a forward call; lower it to save memory")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("zeroloop", description="A training engine with no Trainer.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, call: Callable[..., None], purpose: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=purpose, description=purpose)
        own.set_defaults(call=call)
        return own

    copy = command("copy", _copy, "copy a recipe into the working directory, to run or to edit")
    copy.add_argument("recipe", choices=sorted(_recipes()), type=lambda name: name.removesuffix(".py"))
    copy.add_argument("--out", type=Path, help="the file to write (default: RECIPE.py)")

    inspect = command("inspect", _inspect, "verify and describe a run, a checkpoint or any PEFT adapter")
    inspect.add_argument("path", type=Path)

    export = command("export", _export, "merge a checkpoint into a model that stock transformers loads")
    export.add_argument("checkpoint", type=Path)
    export.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    export.add_argument("--precision", choices=("fp32", "bf16", "fp16"), default="fp32", help="default: fp32")
    export.add_argument("--classifier", action="store_true", help="write a yes/no scorer as a one-label classifier")
    export.add_argument("--onnx", dest="with_onnx", action="store_true", help="add ONNX graphs, in fp32 and int8")
    export.add_argument("--data", nargs="+", default=(), metavar="FILE", help="candidates to check and time those on")
    _add_loading(export)

    predict = command("predict", _predict, "write scores, classes, answers or vectors for the rows of a file")
    _add_predicting(predict)
    _add_loading(predict)

    # It reads its own flags: with no dash among the prefixes, they all pass for plain words here.
    purpose = "say whether one model or TREC run ranks better than another"
    compare = commands.add_parser("compare", help=purpose, add_help=False, prefix_chars="+")
    compare.add_argument("words", nargs="*")
    compare.set_defaults(call=_compare)

    plot = command("plot", _plot, "draw the loss, learning rate and dev metrics of runs")
    plot.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    plot.add_argument("--out", type=Path, default=Path("plot.png"), help="the picture to write (default: plot.png)")
    return parser


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand. A user's mistake is one line and exit code 2."""
    arguments = vars(_parser().parse_args(argv))
    call = arguments.pop("call")
    try:
        call(**arguments)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, files.WriteError) else BAD_INPUT)
