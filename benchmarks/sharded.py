"""The rig of gather.py and save.py: one real Trainer under DeepSpeed, whose engine every contender is given."""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common, peers
from engine import distributed
from engine.config import Device
from engine.distributed import World

import accelerate
import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Trainer

# A contender is given a folder to write to. One that returns a function has stalled training only until then, and
# that function waits for the rest.
Contender = Callable[[Path], Any]
Contenders = dict[str, Contender]
Check = Callable[[Trainer, dict[str, Any]], None]
_VOCABULARIES = {"small": 12_800, "large": 487_400}  # 13.5 and 135 million parameters
_MOST_CALLS = 31


@dataclass(frozen=True)
class Config:
    """The cases to race."""

    cases: tuple[str, ...] = ("smollm:3:16", "small:3:16", "large:3:16", "small:3:64", "small:2:16", "small:0:16")
    """BASE:STAGE:LORA_RANK, or BASE:STAGE:full. small and large are random, take the same adapter, and are ten times
    apart."""
    ranks: int = 2
    repeats: int = 3
    """The fewest timed calls. Quick contenders go on for a second, up to 31."""


class Collectives(TorchDispatchMode):
    """Counts this thread's collectives, and the bytes of each one's largest buffer."""

    count = 0
    moved = 0

    def __torch_dispatch__(self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> object:
        if func.namespace == "c10d" and "barrier" not in func.__name__:
            self.count += 1
            self.moved += max(sum(t.nbytes for t in tree_leaves(arg) if torch.is_tensor(t)) for arg in args)
        return func(*args, **(kwargs or {}))


def _model(base: str, adapter: str) -> torch.nn.Module:
    if base == "smollm":
        model = transformers.AutoModelForCausalLM.from_pretrained(common.SMOLLM, dtype=common.DTYPE)
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 12, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=_VOCABULARIES[base], tie_word_embeddings=True, **sizes)
        model = transformers.LlamaForCausalLM(config)
    if adapter == "full":
        return model
    return peft.get_peft_model(
        model, peft.LoraConfig(r=int(adapter), target_modules="all-linear", task_type="CAUSAL_LM")
    )


def _trainer_after_one_step(case: str) -> Trainer:
    base, stage, adapter = case.split(":")
    if not common.CUDA:  # accelerate takes several CPU ranks for one, unless DeepSpeed is switched off
        accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    sharding = {"stage": int(stage), "reduce_bucket_size": 1e7, "stage3_gather_16bit_weights_on_model_save": True}
    deepspeed = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": sharding,
    }
    arguments = peers.arguments(1, 1, 1e-3, max_steps=1, warmup_steps=0, use_cpu=False, deepspeed=deepspeed)
    data = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 16
    trainer = Trainer(_model(base, adapter), transformers.TrainingArguments(**arguments), train_dataset=data)
    trainer.train()
    assert trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage() == int(stage)
    return trainer


class _Seconds(NamedTuple):
    stall: float
    total: float
    cpu: float  # of this rank, over all its threads


def _timed(contender: Contender, folder: Path) -> _Seconds:
    began = time.perf_counter()
    cpu_before = time.process_time()
    rest = contender(folder)
    stall = time.perf_counter() - began
    if callable(rest):
        rest()
    return _Seconds(stall, time.perf_counter() - began, time.process_time() - cpu_before)


def _times(contender: Contender, scratch: Path, repeats: int, world: World) -> dict[str, float]:
    calls: list[_Seconds] = []

    def needs_more() -> bool:
        return len(calls) < repeats or (sum(call.total for call in calls) < 1 and len(calls) < _MOST_CALLS)

    while world.on_main(needs_more):
        calls.append(_timed(contender, scratch / "timed"))
        world.on_main(lambda: shutil.rmtree(scratch / "timed", ignore_errors=True))
    medians = _Seconds(*map(statistics.median, zip(*calls, strict=True)))
    slowest = _Seconds(*map(world.greatest, medians))
    return {"stall ms": 1e3 * slowest.stall, "total ms": 1e3 * slowest.total, "CPU ms a rank": 1e3 * slowest.cpu}


def _costs(contender: Contender, folder: Path) -> tuple[dict[str, float], object]:
    """What one more call moves, writes and holds, and its result."""
    before = common.reset_peak()
    with Collectives() as counted:
        result = contender(folder)
    if callable(result):
        result = result()
    costs = {
        "collectives": counted.count,
        "MB moved": counted.moved / 1e6,
        "MB written": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6,
        "peak MB": (common.peak() - before) / 1e6,
    }
    return costs, result


def measure(case: str, repeats: int, contenders: Callable[[Trainer], Contenders], check: Check) -> list[dict[str, Any]]:
    """Collective. One row for each contender, of which the first is ours."""
    world = distributed.start(Device())
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or accelerate gives each rank every core
    trainer = _trainer_after_one_step(case)
    scratch = Path(world.on_main(tempfile.mkdtemp))
    rows: list[dict[str, Any]] = []
    results = {}
    for number, (name, contender) in enumerate(contenders(trainer).items()):
        times = _times(contender, scratch, repeats, world)  # first, as `_costs` gives freed memory back to the system
        costs, result = _costs(contender, scratch / str(number))
        results[name] = result if isinstance(result, dict) else scratch / str(number)
        rows.append({"case": case, "contender": name, **times, **costs})
    check(trainer, results)
    world.on_main(lambda: shutil.rmtree(scratch))
    return [row | {"× ours": row["stall ms"] / rows[0]["stall ms"]} for row in rows]


def main(name: str, cfg: Config, contenders: Callable[[Trainer], Contenders], check: Check) -> None:
    """Race each case in fresh processes, and report."""
    rows = [common.run(measure, case, cfg.repeats, contenders, check, ranks=cfg.ranks) for case in cfg.cases]
    common.report(name, [row for case in rows for row in case])
