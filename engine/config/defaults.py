"""The defaults that depend on the model and the device."""

from dataclasses import replace
from typing import Any, Literal, Protocol

from engine import log, schedule
from engine.config import memory
from engine.config.memory import Footprint, MemoryPlan
from engine.config.options import Options, OptionsT
from engine.distributed import World, host_memory
from engine.errors import UserError

import deepspeed
import torch

Precision = Literal["fp32", "bf16", "fp16"]

GPU_TOKENS = 16384  # the largest default budget, however much would fit

# For the choice to compile. The first two are from benchmarks/host.py, and the others are round figures.
_COMPILE_SECONDS = 60
_HOST_SECONDS_SAVED = 1e-3  # a layer and a step
_DEVICE_SHARE_SAVED = 0.2
_GPU_FLOPS = 3e14
_TOKENS_AN_EXAMPLE = 400


class BaseModel(Protocol):
    """What the defaults need to know of `engine.models.Source`."""

    @property
    def parameters(self) -> int:
        """How many it has."""

    @property
    def commit(self) -> str | None:
        """Its commit on the hub."""

    def max_length(self, asked: int | None, default: int) -> int:
        """`--max-length`, or the default, within what its positions allow."""

    def footprint(self, cfg: Options, device: torch.device) -> Footprint:
        """What training it holds in memory."""

    def compilable_layers(self, cfg: Options) -> int:
        """Its layers, if each compiles to one graph; else 0."""


def choose_precision(asked: Precision | Literal["auto"], device: torch.device) -> Precision:
    """`--precision`, with auto resolved for the device."""
    if asked == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("--precision fp16 is not supported on this device: use bf16 or fp32")
    if asked != "auto":
        return asked
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _default_lr(parameters: int, full: bool) -> float:
    if parameters > 1e9:
        return 1e-5 if full else 1e-4
    if parameters > 1e8:
        return 2e-5 if full else 3e-4
    return 5e-5 if full else 1e-3


def repays_compiling(cfg: Options, parameters: int, layers: int, steps: int, ranks: int) -> bool:
    """Whether a GPU run of so many steps gains more time from compiled layers than compiling them takes."""
    tokens = cfg.batch_size * _TOKENS_AN_EXAMPLE / ranks
    device_seconds = 4 * parameters * tokens / _GPU_FLOPS
    saved = max(layers * _HOST_SECONDS_SAVED, _DEVICE_SHARE_SAVED * device_seconds)
    return steps * saved > _COMPILE_SECONDS


def _choose_compile(cfg: Options, source: BaseModel, world: World, examples: int | None) -> bool:
    if cfg.compile is not None or world.device.type != "cuda":
        return bool(cfg.compile)
    steps = schedule.plan(examples, vars(cfg)).total_steps if examples else cfg.max_steps
    layers = source.compilable_layers(cfg)
    is_worth_it = bool(steps and layers) and repays_compiling(cfg, source.parameters, layers, steps or 0, world.size)
    if is_worth_it:
        log.say("the layers are compiled first, which takes a minute or two: --no-compile starts at once")
    return is_worth_it


def plan_memory(cfg: Options, source: BaseModel, world: World, cpu_tokens: int = 2048) -> MemoryPlan:
    """Collective. The plan for the smallest of the ranks' devices, which is the same on every rank."""
    if world.device.type == "cuda":
        own = torch.cuda.get_device_properties(world.device).total_memory
        most_tokens = GPU_TOKENS
    else:
        ranks_a_host = 1 + max(world.gather(world.local_rank))
        own = host_memory() // ranks_a_host
        most_tokens = cpu_tokens  # larger micro-batches only spill out of the caches
    smallest = min(world.gather(own))
    return world.on_main(
        lambda: memory.plan(cfg, source.footprint(cfg, world.device), world.size, smallest, most_tokens)
    )


def _show(plan: MemoryPlan) -> None:
    sizes = plan.by_kind | {"in all": plan.total, "the device has": plan.memory}
    rows = [[kind, f"{size / 1e9:.2f}"] for kind, size in sizes.items()]
    log.say(log.table([["planned memory", "GB a rank"], *rows]))


def resolve(
    cfg: OptionsT,
    source: BaseModel,
    world: World,
    lr: float | None = None,
    max_length: int = 512,
    cpu_tokens: int = 2048,
    sequences: int = 1,
    examples: int | None = None,
) -> OptionsT:
    """Collective. Fill in the settings that depend on the model's size and the device, and print them.

    `lr`, `max_length` and `cpu_tokens` are a recipe's own defaults; the last is the token budget on a CPU. A call
    has to take `sequences` of the greatest length at once. The number of training `examples` tells whether the run is
    long enough to compile for.
    """
    _, notices = schedule.apply_precedence(vars(cfg))
    for notice in notices:
        log.say(notice)
    known: dict[str, Any] = {
        "precision": choose_precision(cfg.precision, world.device),
        "max_length": source.max_length(cfg.max_length, max_length),
        "lr": cfg.lr or lr or _default_lr(source.parameters, cfg.full),
        "commit": source.commit,
    }
    cfg = replace(cfg, **known | cfg.resolved())
    if cfg.zero == 0 and (cfg.precision == "fp16" or cfg.offload):
        raise UserError("--zero 0 can't train with --offload, or in fp16 (DeepSpeed skips the scaling): use --zero 1")
    cfg = replace(cfg, compile=_choose_compile(cfg, source, world, examples))

    longest_call = replace(cfg, max_length=sequences * known["max_length"])
    plan = plan_memory(longest_call, source, world, cpu_tokens)
    cfg = replace(cfg, zero=plan.zero, grad_checkpoint=plan.grad_checkpoint, micro_tokens=plan.micro_tokens)
    log.say(f"{cfg.model}: {source.parameters:,} parameters on {world.size} × {world.device.type}")
    threads = log.counted(torch.get_num_threads(), "thread")
    log.say(
        f"lr {cfg.lr:g}, ZeRO-{cfg.zero}, {cfg.precision}, {cfg.micro_tokens} tokens a micro-batch, gradient "
        f"checkpointing {'on' if cfg.grad_checkpoint else 'off'}, {threads} a rank"
    )
    if cfg.dry_run:
        _show(plan)
    if plan.total > memory.USABLE * plan.memory:
        log.warn(
            f"this run is planned at {plan.total / 1e9:.1f} GB a rank, and the device has {plan.memory / 1e9:.1f}: "
            "--dry-run shows what takes it"
        )
    return cfg
