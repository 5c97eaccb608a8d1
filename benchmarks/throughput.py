"""Training speed against a tuned, length-sorted loop, sentence-transformers and TRL, on the same steps.

Contenders take turns, each in a fresh process. The first step of each is a warm-up, and is not timed.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, get_args

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, overheads, peers, sets, sorted_loop
from benchmarks.common import CUDA, DTYPE, MINILM, PRECISION, PRECISIONS, SMOLLM, SMOLVLM
from benchmarks.sets import Row
from engine import distributed, models
from engine.config import flags
from engine.data import pictures
from engine.packing import Packer
from engine.rerank import roles, templates
from engine.rerank.inputs import InputBuilder
from engine.retrieval.groups import Group, Item
from engine.sft.encoder import tokenise
from engine.sft.format import ChatFormat
from engine.sft.options import Chat
from recipes import lora_rerank

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PretrainedConfig

Work = Literal["code", "trecqa", "scifact", "yes-no", "pictures", "sft", "zero3", "loop"]
Contender = Callable[[], list[float] | None]  # it trains, and may return each step's loss
Contenders = dict[str, Contender]
OURS = "zeroloop"
LR = 1e-4
LORA_RANK = 16


@dataclass(frozen=True)
class Config:
    """The benchmark's flags."""

    data: Path
    """The folder that holds trecqa/, scifact/, emoji/ and gsm8k/."""
    work: tuple[Work, ...] = get_args(Work)
    """What to measure."""
    rounds: int = 2
    """Turns of each contender; its best counts."""
    scale: int = 10 if CUDA else 1
    """Multiplies the number of steps."""
    compile: bool = False
    """Also run ours with --compile, on texts."""


@dataclass(frozen=True)
class Ranking:
    """A reranker and its data."""

    model: str
    read: Callable[[Path, str], list[Row]]
    queries: int  # a step
    candidates: int  # a query
    steps: int  # at --scale 1
    cpu_calls: tuple[int, ...]  # the pairs a call at which the sorted loop is tried on a CPU
    trainer_call: int  # and the number at which sentence-transformers is fastest there

    @property
    def calls(self) -> tuple[int, ...]:
        """The sorted loop's sizes of call. A GPU is at its best with large ones."""
        pairs = self.queries * self.candidates
        return (pairs // 4, pairs // 2, pairs) if CUDA else self.cpu_calls


RERANKING = {
    "code": Ranking(MINILM, sets.code, queries=16, candidates=4, steps=4, cpu_calls=(4, 8, 16), trainer_call=4),
    "trecqa": Ranking(MINILM, sets.trecqa, queries=8, candidates=8, steps=7, cpu_calls=(8, 16, 32), trainer_call=16),
    "scifact": Ranking(MINILM, sets.scifact, queries=8, candidates=4, steps=3, cpu_calls=(1, 2, 4), trainer_call=4),
    "yes-no": Ranking(SMOLLM, sets.trecqa, queries=2, candidates=8, steps=3, cpu_calls=(4, 8, 16), trainer_call=4),
}


def clock() -> float:
    """The time, once the device has done all that it was given."""
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate() -> float:
    """FLOP/s of the best of several large products."""
    size = 8192 if CUDA else 2048
    matrix = torch.randn(size, size, dtype=DTYPE, device="cuda" if CUDA else "cpu")
    times = []
    for _ in range(12):
        began = clock()
        torch.mm(matrix, matrix)
        times.append(clock() - began)
    return 2 * size**3 / min(times)


@dataclass
class Watch:
    """Watches any trainer from outside, through torch's global hooks, in a process that ends with it."""

    first_input: float | None = None  # when a token or a picture first went into the model
    updates: list[float] = field(default_factory=list)  # when each step ended
    embedded: int = 0  # tokens after the first step, padding among them

    def install(self) -> None:
        """From here on, see every module that is made and every optimizer's step."""
        register_module_module_registration_hook(self._on_new_module)
        register_optimizer_step_post_hook(lambda *_: self.updates.append(clock()))

    def _on_new_module(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(child, nn.Embedding | nn.Conv2d):
            child.register_forward_pre_hook(self._on_input)

    def _on_input(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self.first_input is None:
            self.first_input = clock()
        embeds_words = isinstance(module, nn.Embedding) and module.num_embeddings > 10_000
        if embeds_words and self.updates:
            self.embedded += inputs[0].numel()


@dataclass(frozen=True)
class Turn:
    """What was measured of one contender, once."""

    ticks: list[float]  # the seconds to each of the optimizer's steps
    embedded: int
    peak_bytes: int
    losses: list[float]

    @property
    def seconds(self) -> float:
        """To the last step."""
        return self.ticks[-1]


def measured(contender: Contender, from_cold: bool) -> Turn:
    """Timed from the end of the first step, or with `from_cold` from the first input."""
    watch = Watch()
    watch.install()
    losses = contender()
    began = watch.first_input if from_cold else watch.updates[0]
    assert began is not None
    return Turn([update - began for update in watch.updates], watch.embedded, common.peak(), losses or [])


def race(contenders: Contenders, rounds: int, from_cold: bool = False) -> dict[str, Turn]:
    """Each contender's fastest turn."""
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            turns[name].append(common.run(measured, contender, from_cold, join=name.startswith(OURS)))
    return {name: min(own, key=lambda turn: turn.seconds) for name, own in turns.items()}


def table(best: dict[str, Turn], count: int, unit: str, tokens: int) -> dict[str, Row]:
    """A row for each contender, all of which were timed on `count` units with `tokens` real tokens."""
    our_best = min(turn.seconds for name, turn in best.items() if name in at_each_precision(OURS).values())
    return {
        name: {
            "contender": name,
            f"{unit}/s": count / turn.seconds,
            "real tokens/s": round(tokens / turn.seconds),
            "padding": max(0.0, 1 - tokens / turn.embedded),
            "peak MB": turn.peak_bytes >> 20,
            "zeroloop ×": turn.seconds / our_best,
            "loss gap": loss_gap(turn, best),
        }
        for name, turn in best.items()
    }


def at_each_precision(name: str) -> dict[str, str]:
    """A contender's name at each precision that the machine has."""
    return {precision: f"{name}, {precision}" for precision in PRECISIONS}


def ours(recipe: str, *argv: object) -> list[float]:
    """A recipe at the peers' rate. Returns each step's loss."""
    as_the_peers = ("--lr", LR, "--precision", PRECISION, "--schedule", "constant", "--warmup-steps", 0)
    return [row["loss"] for row in common.history(recipe, *as_the_peers, *argv)]


def ours_from_cold(recipe: str, *argv: object) -> list[float]:
    """A recipe with nothing in its cache."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ZEROLOOP_CACHE"] = cache
        return ours(recipe, *argv)


def our_contenders(train: Callable[..., list[float]], *argv: object, name: str = OURS) -> Contenders:
    """`train(*argv)` at each precision."""
    return {own: partial(train, *argv, "--precision", precision) for precision, own in at_each_precision(name).items()}


def sorted_loops(loop: Callable[..., list[float]], model: str, calls: tuple[int, ...], *args: object) -> Contenders:
    """The sorted loop at each size of call and each precision."""
    return {
        name: partial(loop, sorted_loop.Setup(model, micro, LR, precision), *args)
        for micro in calls
        for precision, name in at_each_precision(f"sorted loop, {micro} a call").items()
    }


def loss_gap(turn: Turn, best: dict[str, Turn]) -> float | str:
    """How far a contender's losses are from ours at the usual precision, where it tells them."""
    own = best[at_each_precision(OURS)[PRECISION]].losses
    return max(abs(a - b) for a, b in zip(turn.losses, own, strict=True)) if turn.losses else ""


def sentence_transformers(work: Ranking, chat_template: str | None, rows: list[Row], micro: int) -> None:
    """The peer on texts, with `micro` pairs a call."""
    peers.fit(peers.cross_encoder(work.model, chat_template), rows, work.queries, micro, LR)


def sentence_transformers_with_pictures(answers: tuple[int, ...], rows: list[Row]) -> None:
    """The peer on pictures, with a whole step in a call."""
    peers.fit(peers.picture_encoder(SMOLVLM, answers), rows, groups=2, micro=16, lr=LR)


def flops(config: PretrainedConfig, lengths: list[int], causal: bool) -> float:
    """Of the layers' products, forward and backward, for real tokens: frozen weights, LoRA and attention."""
    width = config.hidden_size
    heads = config.num_attention_heads
    key_width = width * getattr(config, "num_key_value_heads", heads) // heads
    mlp_matrices = 3 if causal else 2  # a gated MLP has one more
    outer_widths = [width, width, key_width, key_width] + [config.intermediate_size] * mlp_matrices
    frozen = sum(4 * width * other for other in outer_widths)  # they have no gradient of their own
    adapters = sum(6 * LORA_RANK * (width + other) for other in outer_widths)
    attention = (6 if causal else 12) * width  # for each pair of tokens
    return config.num_hidden_layers * sum(length * (frozen + adapters) + length**2 * attention for length in lengths)


def describe(name: str) -> tuple[models.Source, InputBuilder]:
    """A model's files, and the inputs that lora_rerank.py would build for it."""
    cfg = flags.parse(lora_rerank.Config, ["--model", name])
    source = models.fetch(cfg, distributed.alone("cpu"))
    packer = Packer(source.config, True, torch.device("cpu"))
    return source, InputBuilder(source, templates.choose(cfg, source), packer, 1)


def _length(builder: InputBuilder, query: str, doc: Item) -> int:
    sequence, _cut = builder.tokens(Group(Item(query), [], []), [doc])
    return len(sequence.ids)


def reranking(cfg: Config, work: Ranking, scratch: Path) -> list[Row]:
    """Pairs a second on texts, and the share of the machine's arithmetic that goes into real tokens."""
    rows = sets.drawn(work.read(cfg.data, "train"), work.queries * work.steps * cfg.scale, work.candidates)
    train = common.write_rows(scratch / "rows", rows)
    steps = peers.pairs_by_step(rows, work.queries)
    source, builder = describe(work.model)
    chat_template = roles.chat_template(builder.spec) if builder.spec.template else None

    argv = ("lora_rerank", "--model", work.model, "--train", train, "--batch-size", work.queries, "--loss", "bce")
    contenders = our_contenders(ours, *argv)
    if cfg.compile:
        contenders |= our_contenders(ours, *argv, "--compile", name=f"{OURS} --compile")
    contenders |= sorted_loops(sorted_loop.pointwise, work.model, work.calls, builder.spec, steps)
    micro = work.queries * work.candidates if CUDA else work.trainer_call  # accumulating is its one way to pad less
    peer = partial(sentence_transformers, work, chat_template, rows, micro)
    contenders[f"sentence-transformers, {micro} a call, {PRECISION}"] = peer
    best = race(contenders, cfg.rounds)

    lengths = [_length(builder, pair.query, Item(pair.doc)) for step in steps[1:] for pair in step]
    useful = flops(source.config, lengths, causal=chat_template is not None)
    rate = common.run(matmul_rate, join=False)
    return [
        row | {f"of {rate / 1e9:.0f} GFLOP/s": useful / best[name].seconds / rate if name.endswith(PRECISION) else ""}
        for name, row in table(best, len(lengths), "pairs", sum(lengths)).items()
    ]


def with_pictures(cfg: Config, scratch: Path) -> list[Row]:
    """Pairs a second on pictures. Timed from the first picture, so that filling the cache counts."""
    rows = sets.emoji(cfg.data, "train", subgroups=min(cfg.scale, 20))
    train = common.write_rows(scratch / "rows", rows)
    steps = peers.pairs_by_step(rows, 2)
    _, builder = describe(SMOLVLM)
    argv = ("lora_rerank", "--model", SMOLVLM, "--train", train, "--batch-size", 2, "--loss", "bce")
    contenders = our_contenders(ours_from_cold, *argv)
    contenders |= sorted_loops(sorted_loop.pointwise, SMOLVLM, (16 if CUDA else 4,), builder.spec, steps)
    peer = partial(sentence_transformers_with_pictures, builder.spec.answers, rows)
    contenders[f"sentence-transformers, {PRECISION}"] = peer
    best = race(contenders, cfg.rounds, from_cold=True)

    pairs = [pair for step in steps for pair in step]
    shown = {pair.doc: Item("", (pictures.describe(pair.doc),)) for pair in pairs}
    tokens = sum(_length(builder, pair.query, shown[pair.doc]) for pair in pairs)
    more = {"padding": "", "pairs a picture": len(pairs) / len(set(shown.values()))}
    return [row | more for row in table(best, len(pairs), "pairs", tokens).values()]


def _tokenised(chat: ChatFormat, row: Row) -> dict[str, list[int]]:
    messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    (transcript,) = chat.transcripts({"messages": messages, "tools": None, "first": 0})
    tokens = tokenise(chat.tokenizer, transcript)
    is_taught = tokens.messages >= 0
    return {"input_ids": tokens.ids.tolist(), "labels": np.where(is_taught, tokens.ids, -100).tolist()}


def fine_tuning(cfg: Config, scratch: Path) -> list[Row]:
    """Examples a second."""
    batch_size = 8
    rows = sets.json_lines(cfg.data / "gsm8k/train_first3000.jsonl")[: 3 * batch_size * cfg.scale]
    train = common.write_rows(scratch / "rows", rows)
    source, _ = describe(SMOLLM)
    chat = ChatFormat(source.tokenizer, Chat())
    examples = [_tokenised(chat, row) for row in rows]

    steps = peers.in_our_order(examples, batch_size)
    contenders = our_contenders(ours, "lora_sft", "--model", SMOLLM, "--train", train, "--batch-size", batch_size)
    contenders |= sorted_loops(sorted_loop.next_token, SMOLLM, (4, 8) if CUDA else (1, 2), steps)
    micro = batch_size if CUDA else 1  # on a CPU, padded and padding-free calls are both slower
    peer = partial(peers.sft, SMOLLM, examples, batch_size, micro, LR, packed=False)
    contenders[f"TRL, {micro} a call, {PRECISION}"] = peer
    best = race(contenders, cfg.rounds)

    lengths = [len(example["input_ids"]) for step in steps[1:] for example in step]
    return list(table(best, len(lengths), "examples", sum(lengths)).values())


def _stages(groups: int, steps: int, scratch: Path, data: Path) -> list[Row]:
    train = common.write_rows(scratch / "rows", sets.drawn(sets.trecqa(data, "train"), 2 * groups * steps, 8))
    argv = ("--model", SMOLLM, "--train", train, "--batch-size", 2 * groups)
    times = {}
    held = {}
    for stage in (2, 3):
        every_step, held[stage] = common.run(overheads.stage_costs, steps, *argv, "--zero", stage, ranks=2)
        times[stage] = every_step[1:]
    return [
        {
            "groups a call": groups,
            "stage": stage,
            "s a step": statistics.mean(times[stage]),
            "against ZeRO-2": sum(times[stage]) / sum(times[2]),
            "peak parameter MB": held[stage] >> 20,
            "of ZeRO-2's": held[stage] / held[2],
        }
        for stage in times
    ]


def stages(cfg: Config, scratch: Path) -> list[Row]:
    """What ZeRO-3 costs in time and saves in memory, on two ranks: with small calls, and with calls near the budget."""
    return _stages(1, 6 * cfg.scale, scratch, cfg.data) + _stages(4, 4 * cfg.scale, scratch, cfg.data)


def loop(cfg: Config, scratch: Path) -> list[Row]:
    """What the recipe's own work adds to a bare DeepSpeed loop."""
    train = common.write_rows(scratch / "rows", sets.drawn(sets.trecqa(cfg.data, "train"), 16 * 21 * cfg.scale, 4))
    recipe, bare = common.run(overheads.against_bare_loop, "--train", train)
    return [{"recipe s": recipe, "bare loop s": bare, "slower by": recipe / bare - 1}]


def main(cfg: Config) -> None:
    """A report for each kind of work."""
    distributed.quiet()
    others = {"pictures": with_pictures, "sft": fine_tuning, "zero3": stages, "loop": loop}
    for work in cfg.work:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            rows = reranking(cfg, RERANKING[work], scratch) if work in RERANKING else others[work](cfg, scratch)
        common.report(f"throughput-{work}", rows)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
