"""The options that every training recipe shares, and their defaults for a given model and device."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from engine import log, schedule
from engine.distributed import World
from engine.errors import UserError

import deepspeed
import psutil
import torch

Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda x: 0 < x < float("inf"), "above 0")
NOT_NEGATIVE: Rule = (lambda x: 0 <= x < float("inf"), "0 or more")
SHARE: Rule = (lambda x: 0 <= x <= 1, "between 0 and 1")
BELOW_ONE: Rule = (lambda x: 0 <= x < 1, "at least 0 and below 1")
SEED: Rule = (lambda x: 0 <= x < 1 << 63, "0 or more, and below 2^63")
JUDGES = "judges"  # free, but evaluations before and after a change can't be compared
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def flag(default: Any, help: str, rule: Rule | None = None, *, free: bool | str = False, path: bool = False) -> Any:
    """A setting with its help text. A `free` one may change when a run is resumed.

    So may a `path`: it is saved as an absolute one, and a fingerprint watches over what it holds.
    """
    return field(default=default, metadata={"help": help, "rule": rule, "free": free or path, "path": path})


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each value against its flag's rule. A direct subclass is one group in `--help`."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, rule = getattr(self, spec.name), spec.metadata.get("rule")
            if rule and value is not None and not rule[0](value):
                raise UserError(f"{dashed(spec.name)} must be {rule[1]}, not {value}")

    def resolved(self) -> dict[str, Any]:
        """What flags that were left out stand for, so that a run is saved with its values and not with None."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    model: str = flag("", "A Hugging Face name or a folder.", path=True)
    max_length: int | None = flag(None, "Longest sequence in tokens. None: what suits the model.", POSITIVE)
    trust_remote_code: bool = flag(False, "Run the code that comes with a model.", free=True)
    allow_pickle: bool = flag(False, "Load pickled weights.", free=True)


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    # What these produce is held fixed by the data's fingerprint.
    columns: tuple[str, ...] = flag((), "Other field names, as OURS=YOURS (a name, or a number from 1).", free=True)
    skip_bad_rows: bool = flag(False, "Count, list and leave out bad rows instead of stopping.", free=True)


@dataclass(frozen=True, kw_only=True)
class Data(Settings):
    train: tuple[str, ...] = flag((), "Training data. Without it, a small embedded set.", path=True)
    dev: tuple[str, ...] = flag((), "Dev sets, each as [NAME=]PATH.", path=True)
    dry_run: bool = flag(False, "Check the data and show one rendered input, without training.", free=True)


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    epochs: float | None = flag(None, "Passes over the data. None: 1.", POSITIVE)
    max_steps: int | None = flag(None, "Optimizer steps; wins over --epochs.", POSITIVE)
    batch_size: int = flag(16, "Examples per optimizer step, over all ranks.", POSITIVE)
    lr: float | None = flag(None, "Peak learning rate. None: by the model's size.", POSITIVE)
    schedule: Literal["constant", "linear", "cosine"] = flag("linear", "The rate's course after the warm-up.")
    warmup_ratio: float | None = flag(None, "Share of the steps that warm up. None: 0.1.", SHARE)
    warmup_steps: int | None = flag(None, "Steps that warm up; wins over --warmup-ratio.", NOT_NEGATIVE)
    weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", NOT_NEGATIVE)
    betas: tuple[float, float] = flag((0.9, 0.999), "AdamW's.", (lambda b: all(0 <= x < 1 for x in b), "in [0, 1)"))
    eps: float = flag(1e-8, "AdamW's.", POSITIVE)
    clip: float = flag(1.0, "Greatest gradient norm; 0 for no clipping.", NOT_NEGATIVE)
    dropout: float | None = flag(None, "Overrides every dropout of the model and the adapter.", BELOW_ONE)
    seed: int = flag(0, "Fixes the order, the sampling, new weights and dropout.", SEED)
    full: bool = flag(False, "Train all weights instead of an adapter.")
    hot_modules: tuple[str, ...] = flag((), "Freeze all but the modules that match these patterns.")

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | schedule.defaults(vars(self))


@dataclass(frozen=True, kw_only=True)
class Device(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto: bf16 on a GPU that has it.")
    micro_tokens: int | None = flag(None, "Token budget of a forward call. None: by memory.", POSITIVE, free=True)
    threads: int | None = flag(None, "CPU threads a rank. None: an equal share of the cores.", POSITIVE, free=True)
    fast: bool = flag(True, "Take the fast paths: no padding, shared prefixes, fused LoRA.", free=True)


@dataclass(frozen=True, kw_only=True)
class Sharding(Settings):
    zero: Literal[0, 1, 2, 3] | None = flag(None, "ZeRO stage. None: the lowest of 1 to 3 that fits.", free=True)
    offload: bool = flag(False, "Keep the optimizer, and at stage 3 the weights, in host memory.", free=True)
    grad_checkpoint: bool | None = flag(None, "Recompute activations. None: where memory is short.", free=True)
    deterministic: bool = flag(False, "Use deterministic CUDA kernels, for bit-identical runs.", free=True)
    ds_config: str | None = flag(None, "A DeepSpeed JSON file; flags win over it.", path=True)


@dataclass(frozen=True, kw_only=True)
class Output(Settings):
    out: str | None = flag(None, "The run folder; a run there is resumed. None: named under runs/.", free=True)
    prefix: str = flag("", "Starts the project's name.", free=True)
    suffix: str = flag("", "Ends the experiment's name.", free=True)
    eval_every: int | None = flag(None, "Steps between evaluations. None: each epoch.", POSITIVE, free=True)
    save_every: int | None = flag(
        None, "Steps between checkpoints. None: at each evaluation and every 10 minutes.", POSITIVE, free=True
    )
    keep: int = flag(2, "Newest checkpoints kept, besides the best; 0 keeps all.", NOT_NEGATIVE, free=True)
    best_metric: str | None = flag(None, "The key that picks best/. None: the first one logged.", free=JUDGES)
    best_direction: Literal["auto", "max", "min"] = flag("auto", "auto: min for a loss, else max.", free=JUDGES)
    log: tuple[Literal["tensorboard", "wandb"], ...] = flag((), "Trackers, besides metrics.jsonl.", free=True)
    max_minutes: float | None = flag(None, "Save and stop before this much time has passed.", POSITIVE, free=True)
    resume_from: str | None = flag(None, "Start a new run from a checkpoint's weights and optimizer.", path=True)
    init_from: str | None = flag(None, "Start a new run from any PEFT adapter's weights.", path=True)


@dataclass(frozen=True, kw_only=True)
class Options(Output, Sharding, Device, Training, Reading, Data, Model):
    """The flags of every training recipe."""

    def experiment(self) -> str:
        """This run's name within its project."""
        return "full" if self.full else "adapter"


OptionsT = TypeVar("OptionsT", bound=Options)


def run_path(cfg: Options) -> Path:
    """`--out`, or runs/PROJECT/EXPERIMENT named from the settings."""
    if cfg.out:
        return Path(cfg.out)
    data = Path(cfg.train[0] if cfg.train else "embedded").absolute()
    parts = [part.split(".")[0] for part in reversed(data.parts)]
    dataset = next(part for part in parts if part not in ("train", "qrels"))
    names = (cfg.prefix, Path(cfg.model).absolute().name, dataset), (cfg.experiment(), cfg.suffix)
    return Path("runs", *(re.sub(r"[^\w.+-]+|^\.", "_", "-".join(filter(None, name))) for name in names))


def choose_precision(asked: str, device: torch.device) -> str:
    if asked == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
        raise UserError("--precision fp16 is not supported on this device: use bf16 or fp32")
    if asked != "auto":
        return asked
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def memory_plan(cfg: Options, parameters: int, width: int, layers: int, ranks: int, memory: int) -> dict[str, Any]:
    """The stage, gradient checkpointing and token budget that fit in `memory` bytes a rank, where flags are silent."""
    size = DTYPES[cfg.precision].itemsize
    weights, trained = parameters * size, parameters * (1 if cfg.full else 0.01)
    gradients, optimizer = trained * size, 0 if cfg.offload else trained * 12
    held = [weights + gradients + optimizer, weights + gradients + optimizer / ranks]
    held += [weights + (gradients + optimizer) / ranks, (weights + gradients + optimizer) / ranks]
    # Stage 1 is the fastest: it reduces gradients once a step, where 2 and 3 do so after every micro-batch.
    stage = cfg.zero if cfg.zero is not None else next((s for s in (1, 2) if held[s] < 0.45 * memory), 3)
    room, per_layer = 0.8 * memory - held[stage], 24 * width * size  # activation bytes of one token
    recompute = room / (per_layer * layers) < 4096 if cfg.grad_checkpoint is None else cfg.grad_checkpoint
    fitting = room / (2 * per_layer + layers * width * size if recompute else per_layer * layers)
    return {"zero": stage, "grad_checkpoint": recompute, "micro_tokens": max(512, int(fitting) // 512 * 512)}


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
