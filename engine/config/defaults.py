"""The defaults that follow the model and the device."""

from dataclasses import replace
from typing import Any

from engine import log, schedule
from engine.config.memory import memory_plan
from engine.config.options import OptionsT
from engine.distributed import World
from engine.errors import UserError

import deepspeed
import psutil
import torch


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("--precision fp16 is not supported on this device: use bf16 or fp32")
    if asked != "auto":
        return asked
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def resolve(
    cfg: OptionsT, source: Any, world: World, lr: float | None = None, max_length: int = 512, cpu_tokens: int = 2048
) -> OptionsT:
    """Fill in what follows the model's size and the device, and print it.

    `lr`, `max_length` and `cpu_tokens` are a recipe's own defaults; the last is the token budget on a CPU.
    """
    for notice in schedule.apply_precedence(vars(cfg))[1]:
        log.say(notice)
    known = {"precision": choose_precision(cfg.precision, world.device), **cfg.resolved()}
    cfg = replace(cfg, max_length=source.max_length(cfg.max_length, max_length), **known)
    if cfg.zero == 0 and (cfg.precision == "fp16" or cfg.offload):
        raise UserError("--zero 0 can't train with --offload, or in fp16 (DeepSpeed skips the scaling): use --zero 1")
    if world.device.type == "cuda":
        memory, most = torch.cuda.get_device_properties(world.device).total_memory, 16384
    else:  # on a CPU, larger micro-batches only spill out of the caches
        memory, most = psutil.virtual_memory().total // (1 + max(world.gather(world.local_rank))), cpu_tokens
    fit = memory_plan(cfg, source.parameters, source.width, source.layers, world.size, min(world.gather(memory)))
    fit["micro_tokens"] = cfg.micro_tokens or min(fit["micro_tokens"], most)
    tier = sum(source.parameters > limit for limit in (1e8, 1e9))
    cfg = replace(cfg, lr=cfg.lr or lr or ((5e-5, 2e-5, 1e-5) if cfg.full else (1e-3, 3e-4, 1e-4))[tier], **fit)
    log.say(f"{cfg.model}: {source.parameters:,} parameters on {world.size} × {world.device.type}")
    log.say(
        f"lr {cfg.lr:g}, ZeRO-{cfg.zero}, {cfg.precision}, {cfg.micro_tokens} tokens a micro-batch, gradient "
        f"checkpointing {'on' if cfg.grad_checkpoint else 'off'}, {torch.get_num_threads()} threads a rank"
    )
    return cfg
