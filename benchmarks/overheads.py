"""What the engine itself costs: ZeRO-3 against ZeRO-2, and the recipe's loop against a bare one."""

import time
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from benchmarks import common
from engine import batches, optim
from engine.rerank import training
from recipes import lora_rerank

import torch
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator


def _train(argv: Any, after_step: Any) -> list[float]:
    """Run the recipe. Returns each step's seconds, from fetching it to logging it."""
    times: list[float] = []
    steps = batches.steps

    def timed(*args: Any) -> Iterator[batches.Step]:
        began = time.perf_counter()
        for step in steps(*args):
            yield step
            times.append(time.perf_counter() - began)
            after_step(step, build.call_args.args)
            began = time.perf_counter()

    with (
        patch.object(batches, "steps", timed),
        patch.object(lora_rerank, "build_model", wraps=lora_rerank.build_model) as build,
    ):
        common.history("lora_rerank", *argv)
    return times


def stage_costs(steps: int, *argv: Any) -> tuple[list[float], int]:
    """The steps' seconds, and the most bytes of parameters that this rank held: its shards, and what was gathered."""
    held, parameters, done = [0], list[Any](), list[int]()
    adamw, fetch = optim.adamw, PartitionedParameterCoordinator.fetch_sub_module

    def remember(model: Any, *args: Any) -> Any:
        parameters.extend(model.parameters())
        return adamw(model, *args)

    def measure(*_: Any) -> None:
        if len(done) < steps - 1:  # only in the last step, whose time is left out
            return
        sharded = [p for p in parameters if hasattr(p, "ds_tensor")]
        elements = sum(p.ds_tensor.numel() + p.ds_numel * (p.ds_status.name != "NOT_AVAILABLE") for p in sharded)
        held[0] = max(held[0], (elements or sum(p.numel() for p in parameters)) * common.DTYPE.itemsize)

    with (
        patch.object(optim, "adamw", remember),
        patch.object(PartitionedParameterCoordinator, "fetch_sub_module", lambda *a, **k: measure(fetch(*a, **k))),
    ):
        times = _train(argv, lambda step, _: measure(done.append(step.number)))  # type: ignore[func-returns-value]
    return times[:-1], held[0]


def against_bare_loop(*argv: Any) -> tuple[float, float]:
    """After each of the recipe's steps, plain PyTorch takes the same one on a second model, already collated."""
    bare, twin = list[float](), SimpleNamespace()

    def after_step(step: batches.Step, built_from: Any) -> None:
        cfg = built_from[0]
        if not bare:
            model = lora_rerank.build_model(replace(cfg, zero=0), *built_from[1:])
            twin.module = model.to(model.builder.packer.device).train()
            twin.adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], cfg.lr, fused=True)
        ready = list(training.micro_batches(twin, step))
        began = time.perf_counter()
        for batch in ready:
            (lora_rerank.loss(cfg, twin.module(**batch.inputs), batch, 1).sum() * step.scale).backward()
        float(torch.nn.utils.clip_grad_norm_(twin.adamw.param_groups[0]["params"], cfg.clip))
        twin.adamw.step()
        twin.adamw.zero_grad()
        bare.append(time.perf_counter() - began)

    times = _train(argv, after_step)
    return sum(times[1:-1]), sum(bare[1:-1])  # the first warms up, and the last includes a save
