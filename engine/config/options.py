"""The flags for data, hardware, training and the run folder, and `Options`, which every training recipe extends."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from engine import schedule
from engine.config.model import Model
from engine.settings import BELOW_ONE, JUDGES, NOT_NEGATIVE, POSITIVE, SEED, SHARE, Reading, Settings, flag

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Data(Settings):
    """The data of a training run."""

    train: tuple[str, ...] = flag((), "Training data. Without it, a small embedded set.", path=True)
    dev: tuple[str, ...] = flag((), "Dev sets, each as [NAME=]PATH.", path=True)
    dry_run: bool = flag(False, "Check the data and show a few rendered inputs, without training.", free=True)


@dataclass(frozen=True, kw_only=True)
class Device(Settings):
    """How one rank computes, in training and in scoring."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto: bf16 on a GPU that has it.")
    micro_tokens: int | None = flag(None, "Token budget of a forward call. None: by memory.", POSITIVE, free=True)
    threads: int | None = flag(None, "CPU threads a rank. None: an equal share of the cores.", POSITIVE, free=True)
    fast: bool = flag(True, "Take the fast paths: no padding, shared prefixes, fused LoRA.", free=True)


@dataclass(frozen=True, kw_only=True)
class Sharding(Settings):
    """How training is laid out over the ranks and their memory."""

    zero: Literal[0, 1, 2, 3] | None = flag(None, "ZeRO stage. None: the lowest of 1 to 3 that fits.", free=True)
    offload: bool = flag(False, "Keep the optimizer, and at stage 3 the weights, in host memory.", free=True)
    grad_checkpoint: bool | None = flag(None, "Recompute activations. None: where memory is short.", free=True)
    compile: bool | None = flag(None, "torch.compile each layer. None: on a GPU, if the run repays it.", free=True)
    deterministic: bool = flag(False, "Use deterministic CUDA kernels, for bit-identical runs.", free=True)
    ds_config: str | None = flag(None, "A DeepSpeed JSON file; flags win over it.", path=True)


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """How long and how fast to train, and what."""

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
        """One epoch, a tenth of it warm-up."""
        return super().resolved() | schedule.defaults(vars(self))


@dataclass(frozen=True, kw_only=True)
class Output(Settings):
    """The run folder: when it is written to, and where it starts from."""

    out: str | None = flag(None, "The run folder; a run there is resumed. None: named under runs/.", free=True)
    config: str | None = flag(None, "A run's config.json, or a YAML file of flags. Flags override it.", free=True)
    prefix: str = flag("", "Starts the project's name.", free=True)
    suffix: str = flag("", "Ends the experiment's name.", free=True)
    eval_every: int | None = flag(None, "Steps between evaluations. None: each epoch.", POSITIVE, free=True)
    save_every: int | None = flag(
        None, "Steps between checkpoints. None: at each evaluation and every 10 minutes.", POSITIVE, free=True
    )
    keep: int = flag(2, "Newest checkpoints kept, besides the best; 0 keeps all.", NOT_NEGATIVE, free=True)
    best_metric: str | None = flag(None, "The key that picks best/. None: the first one logged.", free=JUDGES)
    best_direction: Literal["auto", "max", "min"] = flag("auto", "auto: as the metric itself states.", free=JUDGES)
    log: tuple[Literal["tensorboard", "wandb"], ...] = flag((), "Trackers, besides metrics.jsonl.", free=True)
    max_minutes: float | None = flag(None, "Save and stop before this much time has passed.", POSITIVE, free=True)
    stall_minutes: float | None = flag(
        25.0, "On several ranks, end the job after this long with no collective. None: never.", POSITIVE, free=True
    )
    planned: tuple[str, ...] = flag(
        (), "What the memory plan chose, and chooses again on a resume.", free=True, hidden=True
    )
    derived: tuple[str, ...] = flag((), "Flags that were left to follow the model.", free=True, hidden=True)
    assumed: tuple[str, ...] = flag((), "Flags that are newer than the run.", free=True, hidden=True)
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
    stems = (part.split(".")[0] for part in reversed(data.parts))
    dataset = next(stem for stem in stems if stem not in ("train", "qrels"))
    project = _folder_name(cfg.prefix, Path(cfg.model).absolute().name, dataset)
    return Path("runs", project, _folder_name(cfg.experiment(), cfg.suffix))


def _folder_name(*words: str) -> str:
    return re.sub(r"[^\w.+-]+|^\.", "_", "-".join(filter(None, words)))
