"""lora_embed.py against sentence-transformers' CachedMultipleNegativesRankingLoss: speed, loss, quality and memory."""

import ctypes
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, peers, sets, throughput
from benchmarks.common import CUDA, PRECISION
from benchmarks.sets import Row
from engine import models
from engine.data import stdlib
from engine.embed.model import Vectorizer
from engine.log import tracking
from engine.models import lora

import peft
import torch
import tyro
from torch.optim.optimizer import register_optimizer_step_post_hook

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

Work = Literal["speed", "quality", "memory"]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LR = 1e-3
QUALITY_BATCH = 32
OURS = throughput.OURS
_M_TRIM_THRESHOLD = -1  # of glibc's mallopt
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Config:
    """The benchmark's flags."""

    work: tuple[Work, ...] = get_args(Work)
    """What to measure."""
    batch_size: int = 512 if CUDA else 128
    """Of the race."""
    steps: int = 3
    """Of the race; the first is not timed."""
    peer_tokens: tuple[int, ...] = (8192, 32768) if CUDA else (512, 2048)
    """The sizes of call at which the peer is tried. Smaller ones have less padding."""
    rounds: int = 1
    """Turns of each contender; its best counts."""
    pairs: int = 2048 if CUDA else 256
    """To train on, for each seed of the quality."""
    dev_pairs: int = 500 if CUDA else 200
    """To retrieve among."""
    seeds: int = 3
    """Of the quality."""
    large_batch: int = 4096
    """Whose memory is compared with that of 64."""


def reuse_freed_memory() -> None:
    """Set glibc up as `distributed.start` does, whose process group would make Trainer wrap the model."""
    for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL("libc.so.6").mallopt(setting, 1 << 30)


def code_pairs(split: str, count: int) -> list[Row]:
    """The default job's pairs. No text repeats, as the peer would count a repeat as a negative."""
    path = stdlib.paths("code_pairs")[split]
    by_query = {row["query"]: row for row in sets.json_lines(Path(path))}
    return list({" ".join(row["pos"][0].split()): row for row in by_query.values()}.values())[:count]


def ours(rows: list[Row], batch_size: int, seed: int = 0, dev: list[Row] | None = None) -> list[dict[str, Any]]:
    """The recipe's metrics, with the peer's schedule."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        argv = ["--model", MODEL, "--train", common.write_rows(folder / "train.jsonl", rows), "--out", folder / "run"]
        argv += ["--batch-size", batch_size, "--lr", LR, "--warmup-steps", 0, "--precision", PRECISION, "--seed", seed]
        if dev:
            argv += ["--dev", common.write_rows(folder / "dev.jsonl", dev)]
        return tracking.read_metrics(common.train("lora_embed", *argv))


def our_losses(rows: list[Row], batch_size: int) -> list[float]:
    """Each step's loss."""
    return [row["loss"] for row in ours(rows, batch_size)]


def theirs(
    rows: list[Row], batch_size: int, seed: int, in_order: bool, **loss_options: int
) -> tuple["SentenceTransformer", list[float]]:
    """The peer's Trainer with our adapter and no dropout. Returns the model, and each step's loss."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    class InOrder(st.SentenceTransformerTrainer):
        def get_batch_sampler(self, dataset: Dataset, *args: object, **kwargs: object) -> torch.utils.data.BatchSampler:
            return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    reuse_freed_memory()
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = st.SentenceTransformer(MODEL, model_kwargs=peers.loading(), config_kwargs=no_dropout)
    targets = lora.find_targets(model[0].model, outside=["pooler"])
    with models.seeded(seed):  # the adapter starts from our weights
        model.add_adapter(peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets))
    for parameter in model.parameters():
        if parameter.requires_grad:  # ours has fp32 masters too
            parameter.data = parameter.data.float()
    settings = peers.arguments(batch_size, batch_size, LR, seed, warmup_steps=0, logging_steps=1)
    trainer = (InOrder if in_order else st.SentenceTransformerTrainer)(
        model,
        st.SentenceTransformerTrainingArguments(**settings),
        Dataset.from_list([{"anchor": row["query"], "positive": row["pos"][0]} for row in rows]),
        loss=CachedMultipleNegativesRankingLoss(model, **loss_options),
    )
    trainer.train()
    return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def their_losses(rows: list[Row], batch_size: int, by_length: bool, **loss_options: int) -> list[float]:
    """On our steps. With `by_length` each step's rows are sorted for it, which spares it most of its padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ordered = []
    for step in peers.in_our_order(rows, batch_size):
        ordered += sorted(step, key=lambda row: len(tokenizer.tokenize(row["pos"][0]))) if by_length else step
    return theirs(ordered, batch_size, 0, in_order=True, **loss_options)[1]


def speed(cfg: Config) -> list[Row]:
    """The peer with calls of a set size; and on rows that are sorted for it, which none of its samplers does."""
    rows = code_pairs("train", cfg.batch_size * cfg.steps)
    contenders: throughput.Contenders = {OURS: partial(our_losses, rows, cfg.batch_size)}
    for tokens in cfg.peer_tokens:
        peer = partial(their_losses, rows, cfg.batch_size, mini_batch_num_tokens=tokens)
        contenders[f"peer, {tokens} tokens a call"] = partial(peer, by_length=False)
        contenders[f"peer, {tokens} tokens a call, sorted rows"] = partial(peer, by_length=True)
    best = throughput.race(contenders, cfg.rounds)
    return [
        {
            "contender": name,
            "pairs/s": (len(rows) - cfg.batch_size) / turn.seconds,
            "tokens embedded": turn.embedded,
            "peak MB": turn.peak_bytes >> 20,
            "loss differs by": max(abs(a - b) for a, b in zip(turn.losses, best[OURS].losses, strict=True)),
            "zeroloop ×": turn.seconds / best[OURS].seconds,
        }
        for name, turn in best.items()
    ]


def their_quality(rows: list[Row], dev: list[Row], seed: int) -> float:
    """nDCG@10 by the peer's own sampler and evaluator."""
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    model, _ = theirs(rows, QUALITY_BATCH, seed, in_order=False, mini_batch_size=16)
    queries = {str(at): row["query"] for at, row in enumerate(dev)}
    corpus = {str(at): row["pos"][0] for at, row in enumerate(dev)}
    evaluator = InformationRetrievalEvaluator(queries, corpus, {name: {name} for name in queries}, write_csv=False)
    return evaluator(model)["cosine_ndcg@10"]


def quality(cfg: Config) -> list[Row]:
    """nDCG@10 on code search, after one epoch."""
    rows = code_pairs("train", cfg.pairs)
    dev = code_pairs("dev", cfg.dev_pairs)
    results: list[Row] = []
    for seed in range(cfg.seeds):
        before, *_, after = common.run(ours, rows, QUALITY_BATCH, seed, dev)
        peer = common.run(their_quality, rows, dev, seed, join=False)
        results.append({"seed": seed, "untuned": before["dev/nDCG@10"], OURS: after["dev/nDCG@10"], "peer": peer})
        print(results[-1], flush=True)
    means = {name: statistics.mean(row[name] for row in results) for name in ("untuned", OURS, "peer")}
    return [*results, {"seed": "mean", **means}]


class Memory(NamedTuple):
    """A step's bytes."""

    held: int  # the most at the end of a forward call: activations, vectors and gradients
    peak: int  # at any moment; on a CPU this is resident memory, with the holes that the allocator keeps


class _Mallinfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("between", ctypes.c_size_t * 2)]
    _fields_ += [("on_heap", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def in_use() -> int:
    """The bytes that are allocated and not yet freed."""
    if CUDA:
        return torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = _Mallinfo
    counts = mallinfo()
    return counts.mapped + counts.on_heap


def step_bytes(batch_size: int) -> Memory:
    """What one step adds to what was there as it began. 64 of its pairs fill a call of 2,048 tokens."""
    words = sorted({word for row in code_pairs("train", 2048) for word in row["query"].split() if word.isalpha()})
    short = [word for word in words if len(word) < 5]
    rng = random.Random(0)
    texts = (" ".join(rng.choices(short, k=12)) for _ in range(2 * batch_size))
    rows: list[Row] = [{"query": query, "pos": [document]} for query, document in zip(texts, texts, strict=True)]
    before: list[Memory] = []
    after_calls: list[int] = []
    peaks: list[int] = []

    def before_call() -> None:
        if not before:
            before.append(Memory(in_use(), common.reset_peak()))

    common.watch_calls(Vectorizer, before_call, lambda *_: after_calls.append(in_use()))
    register_optimizer_step_post_hook(lambda *_: peaks.append(common.peak()))
    ours(rows, batch_size)
    return Memory(max(after_calls) - before[0].held, peaks[0] - before[0].peak)


def memory(cfg: Config) -> list[Row]:
    """What a step adds to the weights and the optimizer."""
    found = {size: common.run(step_bytes, size) for size in (64, cfg.large_batch)}
    return [{"batch": size, "held MB": own.held >> 20, "peak MB": own.peak >> 20} for size, own in found.items()]


def main(cfg: Config) -> None:
    """Measure, and print each table as it comes."""
    for work in cfg.work:
        common.report(f"embed-{work}", {"speed": speed, "quality": quality, "memory": memory}[work](cfg))


if __name__ == "__main__":
    main(tyro.cli(Config))
