"""Training speed against sentence-transformers, TRL and a plain padded loop, on the same steps.

Contenders take turns, each in a fresh process. The first step of each is a warm-up, and is not timed.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, overheads, peers, sets
from benchmarks.common import CUDA, DTYPE, MINILM, PRECISION, SMOLLM, SMOLVLM
from engine import distributed, models
from engine.config import flags
from engine.data import pictures
from engine.packing import Packer
from engine.rerank import export, templates
from engine.rerank.groups import Group, Item
from engine.rerank.inputs import InputBuilder
from recipes import lora_rerank

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

Work = Literal["code", "trecqa", "scifact", "yes-no", "pictures", "sft", "zero3", "loop"]
# Model, rows, queries a step, candidates a query, steps on a CPU.
RERANKING = {
    "code": (MINILM, sets.code, 16, 4, 4),
    "trecqa": (MINILM, sets.trecqa, 16, 4, 7),
    "scifact": (MINILM, sets.scifact, 8, 4, 3),
    "yes-no": (SMOLLM, sets.trecqa, 2, 8, 4),
}
LR = 1e-4


@dataclass(frozen=True)
class Config:
    data: Path
    """The folder that holds trecqa/, scifact/, emoji/ and gsm8k/."""
    work: tuple[Work, ...] = get_args(Work)
    rounds: int = 2
    """Turns of each contender; its best counts."""
    scale: int = 10 if CUDA else 1
    """Multiplies the number of steps."""


def clock() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_rate() -> float:
    """FLOP/s of the best of several large products."""
    x = torch.randn((8192 if CUDA else 2048,) * 2, dtype=DTYPE, device="cuda" if CUDA else "cpu")
    ticks = [(x @ x, clock())[1] for _ in range(12)]
    return 2 * len(x) ** 3 / min(b - a for a, b in zip(ticks, ticks[1:], strict=False))


def measured(contender: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Watch any trainer from outside: when it updates, and how many tokens it embeds."""
    ticks, embedded, began = list[float](), [0], list[float]()

    def count(module: Any, inputs: Any) -> None:
        began[:] = began or [clock()]
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 10_000 and ticks:
            embedded[0] += inputs[0].numel()

    def attach(module: Any, name: str, child: Any) -> None:
        if isinstance(child, torch.nn.Embedding | torch.nn.Conv2d):
            child.register_forward_pre_hook(count)

    torch.nn.modules.module.register_module_module_registration_hook(attach)
    register_optimizer_step_post_hook(lambda *_: ticks.append(clock()))
    result = contender(*args)
    times = {"seconds": ticks[-1] - ticks[0], "from_cold": ticks[-1] - began[0]}
    return times | {"embedded": embedded[0], "peak": common.peak(), "result": result}


def ours(recipe: str, *argv: Any) -> list[float]:
    as_the_peers = ("--lr", LR, "--precision", PRECISION, "--dropout", None)
    return [row["loss"] for row in common.history(recipe, *argv, *as_the_peers)]


def ours_from_cold(*argv: Any) -> list[float]:
    with tempfile.TemporaryDirectory() as os.environ["ZEROLOOP_CACHE"]:
        return ours("lora_rerank", *argv)


def sentence_transformers(name: str, chat: str | None, rows: list[Any], groups: int, micro: int) -> None:
    peers.fit(peers.cross_encoder(name, chat), rows, groups, micro, LR)


def sentence_transformers_with_pictures(answers: tuple[int, ...], rows: list[Any]) -> None:
    peers.fit(peers.picture_encoder(SMOLVLM, answers), rows, 2, 16, LR)


def race(cfg: Config, contenders: dict[str, tuple[Any, ...]], by: str = "seconds") -> dict[str, dict[str, Any]]:
    turns = [
        {name: common.run(measured, *call, join=name == "zeroloop") for name, call in contenders.items()}
        for _ in range(cfg.rounds)
    ]
    return {name: min((turn[name] for turn in turns), key=lambda found: found[by]) for name in contenders}


def flops(config: Any, lengths: list[int], causal: bool) -> float:
    """Of the layers' products, forward and backward, for real tokens: frozen weights, rank-16 LoRA and attention."""
    width, inner = config.hidden_size, config.intermediate_size
    keys = width * getattr(config, "num_key_value_heads", config.num_attention_heads) // config.num_attention_heads
    shapes = [(width, width)] * 2 + [(width, keys)] * 2 + [(width, inner)] * (3 if causal else 2)
    per_token = sum(4 * a * b + 6 * 16 * (a + b) for a, b in shapes)
    return config.num_hidden_layers * sum(n * per_token + (6 if causal else 12) * n * n * width for n in lengths)


def describe(name: str) -> tuple[Any, Any]:
    cfg = flags.parse(lora_rerank.Config, ["--model", name])
    source = models.fetch(cfg, distributed.alone("cpu"))
    return source, InputBuilder(
        source, templates.choose(cfg, source), Packer(source.config, True, torch.device("cpu")), 1
    )


def pairs_by_step(rows: list[Any], groups: int) -> list[list[tuple[Any, Any, float]]]:
    sides = (("pos", 1.0), ("neg", 0.0))
    return [
        [(r["query"], doc, y) for r in step for side, y in sides for doc in r[side]]
        for step in peers.in_our_order(rows, groups)
    ]


def table(found: dict[str, Any], count: int, unit: str, tokens: int, by: str = "seconds") -> list[dict[str, Any]]:
    return [
        {
            "contender": name,
            f"{unit}/s": count / result[by],
            "real tokens/s": round(tokens / result[by]),
            "padding": max(0.0, 1 - tokens / result["embedded"]),
            "peak MB": result["peak"] >> 20,
            "zeroloop ×": result[by] / found["zeroloop"][by],
        }
        for name, result in found.items()
    ]


def reranking(cfg: Config, work: str, scratch: Path) -> list[dict[str, Any]]:
    name, read, groups, size, count = RERANKING[work]
    rows = sets.drawn(read(cfg.data, "train"), groups * count * cfg.scale, size)
    (source, builder), steps = describe(name), pairs_by_step(rows, groups)
    chat, whole = builder.spec.template and export.chat_template(builder.spec), groups * size
    data = common.write_rows(scratch / "rows", rows)
    argv = ("--model", name, "--train", data, "--batch-size", groups, "--loss", "bce")
    contenders: dict[str, Any] = {"zeroloop": (ours, "lora_rerank", *argv)}
    for micro in dict.fromkeys((whole, 16, 8, 4)):  # accumulation is the peer's one documented way to pad less
        contenders[f"sentence-transformers, {micro} a call"] = (sentence_transformers, name, chat, rows, groups, micro)
    found = race(cfg, contenders | {"padded loop": (peers.padded_loop, name, builder.spec, steps, LR)})
    lengths = [len(builder.tokens(Group(Item(q), [], []), [Item(d)])[0].ids) for step in steps[1:] for q, d, _ in step]
    useful, rate = flops(source.config, lengths, bool(chat)), common.run(matmul_rate, join=False)
    shares = [
        {"of matmul rate": useful / result["seconds"] / rate, "GFLOP/s rate": round(rate / 1e9)}
        for result in found.values()
    ]
    return [a | b for a, b in zip(table(found, len(lengths), "pairs", sum(lengths)), shares, strict=True)]


def with_pictures(cfg: Config, scratch: Path) -> list[dict[str, Any]]:
    """Timed from the first picture, so that filling the cache counts."""
    rows = sets.emoji(cfg.data, "train", subgroups=min(cfg.scale, 20))
    builder, steps = describe(SMOLVLM)[1], pairs_by_step(rows, 2)
    data = common.write_rows(scratch / "rows", rows)
    argv = ("--model", SMOLVLM, "--train", data, "--batch-size", 2, "--loss", "bce")
    contenders = {
        "zeroloop": (ours_from_cold, *argv),
        "sentence-transformers": (sentence_transformers_with_pictures, builder.spec.answers, rows),
        "padded loop": (peers.padded_loop, SMOLVLM, builder.spec, steps, LR),
    }
    pairs = [(Item(q), Item("", (pictures.describe(d["image"]),))) for step in steps for q, d, _ in step]
    tokens = sum(len(builder.tokens(Group(query, [], []), [doc])[0].ids) for query, doc in pairs)
    found = table(race(cfg, contenders, "from_cold"), len(pairs), "pairs", tokens, "from_cold")
    return [row | {"padding": "", "pairs a picture": len(pairs) / len({doc for _, doc in pairs})} for row in found]


def fine_tuning(cfg: Config, scratch: Path) -> list[dict[str, Any]]:
    from engine.sft import chat

    rows = [
        json.loads(line)
        for line in (cfg.data / "gsm8k/train_first3000.jsonl").read_text().split("\n")[: 24 * cfg.scale]
    ]
    renderer = chat.Renderer(describe(SMOLLM)[0].tokenizer, None)
    turns = ([{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in rows)
    examples = [
        {"input_ids": ids, "labels": [i if t else -100 for i, t in zip(ids, taught, strict=True)]}
        for ids, taught in (renderer.conversation(messages, None) for messages in turns)
    ]
    argv = ("--model", SMOLLM, "--train", common.write_rows(scratch / "rows", rows), "--batch-size", 8)
    contenders: dict[str, Any] = {"zeroloop": (ours, "lora_sft", *argv, "--schedule", "constant", "--warmup-steps", 0)}
    for label, micro, packed in (("padded", 8, False), ("one a call", 1, False), ("padding-free, 4 a call", 4, True)):
        contenders[f"TRL, {label}"] = (peers.sft, SMOLLM, examples, 8, micro, LR, packed)
    found, timed = race(cfg, contenders), [example for step in peers.in_our_order(examples, 8)[1:] for example in step]
    gaps = (
        max(abs(a - b) for a, b in zip(r["result"], found["zeroloop"]["result"], strict=True)) for r in found.values()
    )
    lines = table(found, len(timed), "examples", sum(len(example["input_ids"]) for example in timed))
    return [line | {"greatest loss gap": gap} for line, gap in zip(lines, gaps, strict=True)]


def stages(cfg: Config, scratch: Path) -> list[dict[str, Any]]:
    rows = common.write_rows(scratch / "rows", sets.drawn(sets.trecqa(cfg.data, "train"), 12 * cfg.scale, 8))
    argv = ("--model", SMOLLM, "--train", rows, "--batch-size", 2)
    found = {
        stage: common.run(overheads.stage_costs, 6 * cfg.scale, *argv, "--zero", stage, ranks=2) for stage in (1, 2, 3)
    }
    return [
        {
            "stage": stage,
            "s a step": statistics.mean(times[1:]),
            "against ZeRO-2": sum(times[1:]) / sum(found[2][0][1:]),
        }
        | {"second step": times[1], "peak parameter MB": held >> 20, "of ZeRO-2's": held / found[2][1]}
        for stage, (times, held) in found.items()
    ]


def loop(cfg: Config, scratch: Path) -> list[dict[str, Any]]:
    rows = common.write_rows(scratch / "rows", sets.drawn(sets.trecqa(cfg.data, "train"), 16 * 21 * cfg.scale, 4))
    recipe, bare = common.run(overheads.against_bare_loop, "--train", rows)
    return [{"recipe s": recipe, "bare loop s": bare, "slower by": recipe / bare - 1}]


def main(cfg: Config) -> None:
    distributed.quiet()
    special = {"pictures": with_pictures, "sft": fine_tuning, "zero3": stages, "loop": loop}
    for work in cfg.work:
        with tempfile.TemporaryDirectory() as scratch:
            rows = special[work](cfg, Path(scratch)) if work in special else reranking(cfg, work, Path(scratch))
        common.report(f"throughput-{work}", rows)


if __name__ == "__main__":
    import tyro

    main(tyro.cli(Config, description=__doc__))
