"""From the command's words to its table and its page."""

import importlib.resources
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from engine import command_line, distributed, files, log, outputs
from engine.compare import reading, sides
from engine.compare.comparison import Comparison, Pair, answers
from engine.compare.options import Comparing
from engine.config import flags
from engine.errors import UserError
from engine.log import differences

import jinja2
import numpy as np
import torch

SHOWN = 10  # queries that gained most, and as many that lost most
_MOST_BARS = 400
_USAGE = (
    "zeroloop compare A B --data DATA [--out PAGE.html] says whether B ranks better than A. Each is a TREC run; "
    "a checkpoint, an export or a Hugging Face name of a reranker or an embedder; "
    "or the word retriever, for the order that the data's candidates came in."
)


@dataclass(frozen=True)
class Move:
    """How much a query gains from A to B."""

    pair: Pair
    change: float


@dataclass(frozen=True)
class Plot:
    """One measure's moves, from the greatest gain to the greatest loss."""

    measure: str
    bars: list[Move]  # evenly spaced among the queries, where those are too many
    limit: float  # of the vertical axis, both ways


def _moves(comparison: Comparison, measure: str) -> list[Move]:
    changes = differences.changes(*comparison.values(measure)).tolist()
    return sorted(map(Move, comparison.pairs, changes), key=lambda move: -move.change)


def _plot(measure: str, moves: list[Move]) -> Plot:
    places = np.linspace(0, len(moves) - 1, min(len(moves), _MOST_BARS)).round().astype(int)
    return Plot(measure, [moves[at] for at in places], limit=max(abs(move.change) for move in moves) or 1.0)


def _page(comparison: Comparison) -> str:
    """One HTML file, with no script. Whatever comes from the user's files or flags is escaped."""
    moves = {measure: _moves(comparison, measure) for measure in comparison.differences}
    first = next(iter(moves))
    source = importlib.resources.files("engine.compare").joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        comparison=comparison,
        plots=[_plot(measure, own) for measure, own in moves.items()],
        measure=first,
        gains=[move for move in moves[first] if move.change > 0][:SHOWN],
        losses=[move for move in reversed(moves[first]) if move.change < 0][:SHOWN],
    )


def compare(first: str, second: str, cfg: Comparing) -> Comparison:
    """Judge both sides on `--data`, one after the other, and write the page where `--out` asks for it."""
    outputs.claim(cfg.out, [first, second, cfg.base, cfg.template, *cfg.data])
    world = distributed.alone("cuda" if torch.cuda.is_available() else "cpu")
    a, b = both = [sides.recognise(name, cfg, world) for name in (first, second)]
    needs_texts = any(side.is_model for side in both)
    data = reading.judged(cfg, needs_texts, for_retriever=all(side.kind is sides.Kind.EMBEDDER for side in both))
    sides.check(a, b, data)
    sides.check(b, a, data)
    with files.writing(cfg.out) as out:
        loaded = {}
        found = {}
        for side in sorted(both, key=lambda side: side.is_model):  # a bad run is refused before a model has worked
            loaded[side], ranked = sides.ranked(side, data, cfg, world)
            found[side] = answers(side, ranked, cfg.metrics)
        comparison = Comparison(loaded[a], loaded[b], found[a], found[b])
        out.write(_page(comparison))
    return comparison


def run(words: Sequence[str]) -> None:
    """`zeroloop compare`, given the words that follow that."""
    command_line.show_help_if_asked(Comparing, words, _USAGE, "zeroloop compare")
    names = list(itertools.takewhile(lambda word: not word.startswith("--"), words))
    if len(names) != 2:
        raise UserError(f"name two sides before the flags: {_USAGE}")
    first, second = names
    cfg = flags.parse(Comparing, words[2:])
    distributed.quiet()
    if cfg.threads:
        torch.set_num_threads(cfg.threads)

    comparison = compare(first, second, cfg)
    log.say("\n".join(["", *comparison.introductions(), log.counted(len(comparison.pairs), "query"), ""]))
    log.say("\n".join([log.table(comparison.table()), "", *comparison.verdicts()]))
    if cfg.out:
        log.say(f"wrote {cfg.out}")
