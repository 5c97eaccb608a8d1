"""From the command's words to its table and its page."""

import itertools
from collections.abc import Sequence

from engine import distributed, files, log, outputs
from engine.compare import page, reading, sides
from engine.compare.comparison import Comparison, answers
from engine.compare.options import Comparing
from engine.config import flags
from engine.errors import UserError

import torch

_USAGE = (
    "zeroloop compare A B --data DATA [--out PAGE.html] says whether B ranks better than A. Each is a TREC run; "
    "a checkpoint, an export or a Hugging Face name of a reranker or an embedder; "
    "or the word retriever, for the order that the data's candidates came in."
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
        out.write(page.render(comparison))
    return comparison


def run(words: Sequence[str]) -> None:
    """`zeroloop compare`, given the words that follow that."""
    if {"-h", "--help"} & set(words):
        flags.given(Comparing, ["--help"], _USAGE)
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
