"""What a step costs the host: python -m benchmarks.host [steps] [tokenising]

The models have their real depth and a width of 16, and a step has two short rows. With the arithmetic gone, what is
left is a time that no GPU can beat. All contenders of a model run in one process, on one thread, and take turns.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import common
from engine import distributed, models, optim, schedule, zero
from engine.batches import Steps
from engine.config import Lora, Options
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.packing import Packer, Tokens, pad
from engine.rerank import groups, templates
from engine.rerank.inputs import InputBuilder
from engine.rerank.options import Reranking
from engine.sampler import MegaBatchSampler

import deepspeed
import numpy as np
import peft
import torch
import transformers
from torch import Tensor, nn

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 128, "pad_token_id": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
SPECIAL_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3, 28 layers": ("qwen3", {"num_hidden_layers": 28, "head_dim": 8, "num_key_value_heads": 1}),
    "MiniLM, 6 layers": ("bert", {"num_hidden_layers": 6} | NO_DROPOUT),
    "ModernBERT, 22 layers": ("modernbert", {"num_hidden_layers": 22} | SPECIAL_IDS),
}
OURS: dict[str, dict[str, Any]] = {
    "eager": {"zero": 1},
    "--compile": {"zero": 1, "compile": True},
    "ZeRO-3": {"zero": 3},
    "ZeRO-3, --compile": {"zero": 3, "compile": True},
}
ROWS = [np.arange(10, 22), np.arange(30, 39)]
ROUNDS = 40
PAIRS_A_STEP = 256

Step = Callable[[], float]  # takes a step, and returns the seconds that its update took


@dataclass(frozen=True, kw_only=True)
class _Config(Lora, Options):
    pass


def _model(kind: str, settings: dict[str, Any]) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    more = {"add_pooling_layer": False} if kind == "bert" else {}
    return transformers.AutoModel.from_config(config, **more)


def _stock(kind: str, settings: dict[str, Any]) -> Step:
    model = peft.get_peft_model(_model(kind, settings), peft.LoraConfig(r=16, target_modules="all-linear")).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    more = {"use_cache": False} if kind == "qwen3" else {}

    def step() -> float:
        ids = torch.from_numpy(pad(ROWS, 0))
        states = model(input_ids=ids, attention_mask=ids > 0, **more).last_hidden_state
        states[:, 0, 0].sum().backward()
        began = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    return step


class _Packed(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: dict[str, Any], read: tuple[Tensor, Tensor]) -> Tensor:
        return self.model(**tokens).last_hidden_state[read]


def _ours(kind: str, settings: dict[str, Any], flags: dict[str, Any]) -> Step:
    world = distributed.start()
    cfg = _Config(precision="fp32", lr=1e-4, **flags)
    base = _model(kind, settings)
    adapted = lora.attach(base, cfg)
    packer = Packer(base.config, True, world.device, world)
    packer.install(base)
    model = models.ready(_Packed(adapted), cfg)
    optimizer = torch.optim.AdamW(optim.groups(model, cfg.lr), fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(cfg, model))
    zero.adopt(engine)
    engine.train()

    def step() -> float:
        states = engine(*packer.collate([Tokens(ids, np.array([0])) for ids in ROWS]))
        engine.backward(states[:, 0].sum(), scale_wrt_gas=False)
        began = time.perf_counter()
        engine.step()
        update = time.perf_counter() - began
        optim.report(engine)
        return update

    return step


def step_times(name: str) -> list[dict[str, Any]]:
    """Each contender's median step and update."""
    torch.set_num_threads(1)
    # ZeRO-3 replaces torch's `linear` with a slower one for the whole process, so each contender keeps the one it had.
    contenders = {"stock loop": (_stock(*SHAPES[name]), nn.functional.linear)}
    for way, flags in OURS.items():
        contenders[way] = _ours(*SHAPES[name], flags), nn.functional.linear
    laps: dict[str, list[tuple[float, float]]] = {way: [] for way in contenders}
    for _ in range(ROUNDS):
        for way, (step, linear) in contenders.items():
            nn.functional.linear = linear
            step()  # the others have emptied the caches
            began = time.perf_counter()
            update = step()
            laps[way].append((time.perf_counter() - began, update))
    medians = {way: [1000 * statistics.median(each) for each in zip(*own, strict=True)] for way, own in laps.items()}
    return [
        {"model": name, "way": way, "step ms": whole, "update ms": update, "of stock": whole / medians["stock loop"][0]}
        for way, (whole, update) in medians.items()
    ]


def token_rates(data: Path, cores: int) -> dict[str, Any]:
    """Reading, tokenising and packing MiniLM's pairs, beside the tokenizer's own rate for each step's batch."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    os.environ.pop("OMP_NUM_THREADS", None)
    cfg = Reranking(model=common.MINILM, train=(str(data),), batch_size=PAIRS_A_STEP // 8, group_size=8, max_steps=100)
    world = distributed.start(cfg)
    train, _ = groups.load(cfg, world, 0, "bce")
    source = models.fetch(cfg, world)
    spec = templates.choose(cfg, source, None, None)
    packer = Packer(source.config, True, world.device, world)
    packer.path = packer.path._replace(varlen=True)  # as on a GPU
    builder = InputBuilder(source, spec, packer, 16384, pointwise=False)
    sampler = MegaBatchSampler(len(train), cfg.batch_size, cfg.seed)
    plan = schedule.plan(len(train), vars(cfg))
    drawn: list[groups.Group] = []

    def read(index: int, epoch: int) -> groups.Group:
        drawn.append(groups.draw(train[index], cfg.group_size, 0, cfg.seed, epoch, index))
        return drawn[-1]

    def ours() -> int:
        drawn.clear()
        tokens = 0
        for step in Steps(sampler, plan, read, builder, world, budget=16384, seed=cfg.seed):
            tokens += step.counts["tokens"]
            for batch in step.micro_batches:
                inputs, _ = packer.collate([sequence for piece in batch.pieces for sequence in piece.data.sequences])
                inputs["layout"].traceable(torch.bfloat16)
        return tokens

    backend = source.tokenizer.stock.backend_tokenizer
    backend.enable_truncation(spec.max_length)
    backend.no_padding()
    ours()
    pairs = [(group.query.text, doc.text) for group in drawn for doc in group.docs]

    def theirs() -> int:
        batches = (pairs[start : start + PAIRS_A_STEP] for start in range(0, len(pairs), PAIRS_A_STEP))
        return sum(len(encoding.ids) for batch in batches for encoding in backend.encode_batch_fast(batch))

    rates: dict[Callable[[], int], list[float]] = {ours: [], theirs: []}
    for _ in range(9):
        for work, own in rates.items():
            began = time.perf_counter()
            own.append(work() / (time.perf_counter() - began))
    rate, stock = (statistics.median(own) for own in rates.values())
    return {"cores": cores, "tokens/s": rate, "the tokenizer's": stock, "share": rate / stock}


def _passages(folder: Path) -> Path:
    """Queries of 8 words and passages of about 60, as in MS MARCO, from the words of Python's own help."""
    from pydoc_data.topics import topics

    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    rng = np.random.default_rng(0)

    def text(median: int) -> str:
        start = rng.integers(len(words) - 1000)
        return " ".join(words[start : start + 1 + int(median * rng.lognormal(0, 0.5))])

    rows = ({"query": text(8), "pos": [text(60)], "neg": [text(60) for _ in range(7)]} for _ in range(1280))
    return common.write_rows(folder / "passages.jsonl", rows)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["steps", "tokenising"]
    if "steps" in parts:
        common.report("host-steps", [row for name in SHAPES for row in common.run(step_times, name)])
    if "tokenising" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            passages = _passages(Path(scratch))
            counts = sorted({1, 2, distributed.usable_cores()})
            common.report("host-tokenising", [common.run(token_rates, passages, cores, join=False) for cores in counts])
