"""What the engine itself costs: ZeRO-3 against ZeRO-2, and the recipe's loop against a bare one."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

from benchmarks import common
from engine.batches import Step, Steps
from engine.rerank import training
from recipes import lora_rerank

import torch
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator
from torch import nn


@dataclass
class _Built:
    """A call of the recipe's `build_model`."""

    cfg: lora_rerank.Config
    other_arguments: tuple[Any, ...]
    model: nn.Module


def _seconds_of_each_step(argv: Sequence[object], after_step: Callable[[Step[Any], _Built], None]) -> list[float]:
    """Run the recipe, and time each step from fetching it to the end of the loop's body."""
    times: list[float] = []
    built: list[_Built] = []
    each_step = Steps.__iter__
    build_model = lora_rerank.build_model

    def noting(cfg: lora_rerank.Config, *others: Any) -> nn.Module:
        built.append(_Built(cfg, others, build_model(cfg, *others)))
        return built[-1].model

    def timed(steps: Steps[Any]) -> Iterator[Step[Any]]:
        began = time.perf_counter()
        for step in each_step(steps):
            yield step
            times.append(time.perf_counter() - began)
            after_step(step, built[0])
            began = time.perf_counter()

    with patch.object(Steps, "__iter__", timed), patch.object(lora_rerank, "build_model", noting):
        common.history("lora_rerank", *argv)
    return times


def _parameter_bytes(model: nn.Module) -> int:
    """What this rank holds now: its shards, and what is gathered."""
    elements = 0
    for parameter in model.parameters():
        shard = getattr(parameter, "ds_tensor", None)
        elements += parameter.numel() + (0 if shard is None else shard.numel())
    return elements * common.DTYPE.itemsize


def stage_costs(steps: int, *argv: object) -> tuple[list[float], int]:
    """The steps' seconds, and the most bytes of parameters held. Those are watched in a last step that is not timed."""
    held: list[int] = []
    watched: list[nn.Module] = []
    fetch = PartitionedParameterCoordinator.fetch_sub_module

    def fetch_and_measure(*args: Any, **options: Any) -> None:
        fetch(*args, **options)
        held.extend(map(_parameter_bytes, watched))

    def after_step(step: Step[Any], built: _Built) -> None:
        if step.number == steps - 1:
            watched.append(built.model)
        held.extend(map(_parameter_bytes, watched))

    with patch.object(PartitionedParameterCoordinator, "fetch_sub_module", fetch_and_measure):
        times = _seconds_of_each_step(argv, after_step)
    return times[:-1], max(held)


class _BareLoop:
    """Plain PyTorch on a second model, with batches that are already collated."""

    def __init__(self, built: _Built) -> None:
        self.cfg = built.cfg
        model: Any = lora_rerank.build_model(replace(built.cfg, zero=0), *built.other_arguments)
        self.device = model.packer.device
        self.module = model.to(self.device).train()
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.adamw = torch.optim.AdamW(self.trained, 1e-3, fused=True)

    def seconds_of(self, step: Step[Any]) -> float:
        ready = list(training.micro_batches(self, step))
        began = time.perf_counter()
        for batch in ready:
            losses = lora_rerank.loss(self.cfg, self.module(**batch.inputs), batch, 1)
            (losses.sum() * step.scale).backward()
        float(torch.nn.utils.clip_grad_norm_(self.trained, self.cfg.clip))
        self.adamw.step()
        self.adamw.zero_grad()
        return time.perf_counter() - began


def against_bare_loop(*argv: object) -> tuple[float, float]:
    """The recipe's seconds, and those of a bare loop that takes each of its steps right after it."""
    loops: list[_BareLoop] = []
    bare: list[float] = []

    def after_step(step: Step[Any], built: _Built) -> None:
        if not loops:
            loops.append(_BareLoop(built))
        bare.append(loops[0].seconds_of(step))

    times = _seconds_of_each_step(argv, after_step)
    return sum(times[1:-1]), sum(bare[1:-1])  # the first step warms up, and the last may include a save
