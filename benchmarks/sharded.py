"""The rig of gather.py and save.py: one real Trainer under DeepSpeed, whose engine every contender is given."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import common, peers
from engine import distributed

import accelerate
import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Contenders = dict[str, Callable[[Path], Any]]


@dataclass(frozen=True)
class Config:
    cases: tuple[str, ...] = ("smollm:3:16", "small:3:16", "large:3:16", "small:3:64", "small:2:16", "small:0:16")
    """BASE:STAGE:LORA_RANK. small and large are random, take the same adapter, and are ten times apart."""
    ranks: int = 2
    repeats: int = 3
    """The fewest timed calls. Quick contenders go on for a second, up to 31."""


class Collectives(TorchDispatchMode):
    """Counts the collectives and the bytes of each one's largest buffer."""

    count = moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and "barrier" not in func.__name__:
            self.count += 1
            self.moved += max(sum(t.nbytes for t in tree_leaves(arg) if torch.is_tensor(t)) for arg in args)
        return func(*args, **(kwargs or {}))


def _trainer(base: str, stage: int, rank: int) -> Any:
    if not common.CUDA:  # accelerate takes several CPU ranks for one, unless DeepSpeed is switched off
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    if base == "smollm":
        model = transformers.AutoModelForCausalLM.from_pretrained(common.SMOLLM, dtype=common.DTYPE)
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 12, "num_attention_heads": 4}
        vocabulary = {"small": 12_800, "large": 487_400}[base]  # 13.5 and 135 million parameters
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes)
        )
    config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    sharding = {"stage": stage, "reduce_bucket_size": 1e7, "stage3_gather_16bit_weights_on_model_save": True}
    deepspeed = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}}
    more: dict[str, Any] = {
        "max_steps": 1,
        "warmup_steps": 0,
        "use_cpu": False,
        "deepspeed": deepspeed | {"zero_optimization": sharding},
    }
    data = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 16
    trainer = transformers.Trainer(
        peft.get_peft_model(model, config),
        transformers.TrainingArguments(**peers.arguments(1, 1, 1e-3, **more)),
        train_dataset=data,
    )
    trainer.train()
    assert trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage() == stage
    return trainer


def measure(
    case: str, repeats: int, contenders: Callable[[Any], Contenders], check: Callable[..., None]
) -> list[dict[str, Any]]:
    """One row for each contender. One that returns a function has stalled training only until then."""
    world = distributed.start(SimpleNamespace(threads=None))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or accelerate gives each rank every core
    base, stage, rank = case.split(":")
    trainer = _trainer(base, int(stage), int(rank))
    scratch, rows, results = Path(world.on_main(tempfile.mkdtemp)), list[dict[str, Any]](), {}
    for number, (name, call) in enumerate(contenders(trainer).items()):
        folder, stalls, totals = scratch / str(number), list[float](), list[float]()
        while world.gather(len(stalls) < repeats or (sum(totals) < 1 and len(stalls) < 31))[0]:
            began = time.perf_counter()
            rest = call(scratch / "timed" / str(len(stalls)))
            stalls.append(time.perf_counter() - began)
            if callable(rest) and world.rank == 0:
                rest()
            totals.append(time.perf_counter() - began)
        world.on_main(lambda: shutil.rmtree(scratch / "timed", ignore_errors=True))
        before = common.reset_peak()  # after the timing, as it gives freed memory back to the system
        with Collectives() as counted:
            result = call(folder)
        if callable(result):
            result = result() if world.rank == 0 else None
        extra = common.peak() - before
        results[name] = result or folder
        rows.append(
            {
                "case": case,
                "contender": name,
                "stall ms": 1e3 * statistics.median(stalls),
                "total ms": 1e3 * statistics.median(totals),
            }
            | {"collectives": counted.count, "MB moved": counted.moved / 1e6}
            | {
                "MB written": sum(p.stat().st_size for p in folder.rglob("*") if p.is_file()) / 1e6,
                "peak MB": extra / 1e6,
            }
        )
    check(trainer, results)
    world.on_main(lambda: shutil.rmtree(scratch))
    return [row | {"× ours": row["stall ms"] / rows[0]["stall ms"]} for row in rows]


def main(name: str, cfg: Config, contenders: Callable[[Any], Contenders], check: Callable[..., None]) -> None:
    rows = [common.run(measure, case, cfg.repeats, contenders, check, ranks=cfg.ranks) for case in cfg.cases]
    common.report(name, [row for case in rows for row in case])
