"""The DeepSpeed config, as a plain dict that a recipe may edit, and the reading of one written for Trainer."""

import copy
import json
from pathlib import Path
from typing import Any

from engine import log, zero
from engine.config.options import Options
from engine.config.settings import dashed
from engine.errors import UserError

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

# Entries that a flag stands for.
_FLAGS = {
    "zero_optimization.stage": "zero",
    "gradient_clipping": "clip",
    "train_batch_size": "batch_size",
    "optimizer.params.lr": "lr",
    "optimizer.params.betas": "betas",
    "optimizer.params.eps": "eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Entries that go to DeepSpeed as they are: they change speed and memory, never the layout of the state.
_PASSED = (
    *(f"zero_optimization.{key}" for key in ("allgather_", "reduce_", "contiguous_", "overlap_comm", "round_robin_")),
    *(f"zero_optimization.stage3_{key}" for key in ("prefetch_", "param_persistence_", "max_")),
    "zero_optimization.sub_group_size",
    "zero_optimization.offload_",
    *(f"fp16.{key}" for key in ("loss_scale", "initial_scale_", "min_loss_", "hysteresis", "consecutive_")),
    "communication_data_type",
    "wall_clock_breakdown",
)


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return {key: value for key, value in flat.items() if value not in ("auto", ["auto", "auto"])}


def read(path: str) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """A DeepSpeed file's entries as (settings, entries for DeepSpeed, entries that can't be honoured)."""
    try:
        entries = _flatten(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"--ds-config {path}: {error}") from None
    settings = {name: entries.pop(key) for key, name in _FLAGS.items() if key in entries}
    for name, value in settings.items():
        kinds = (int, float) if name in ("clip", "lr", "eps", "weight_decay", "betas") else (int,)
        parts = value if name == "betas" and isinstance(value, list) else [value]
        sound = all(type(part) in kinds for part in parts) and len(parts) == 1 + (name == "betas")
        if not sound or (name == "zero" and value not in range(4)):
            raise UserError(f"--ds-config {path}: {value!r} is no value for {dashed(name)}")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])
    switches = {name: entries.pop(f"{name}.enabled", None) for name in ("fp16", "bf16")}
    if on := [name for name, value in switches.items() if value]:
        settings["precision"] = on[0]
    elif False in switches.values() and None not in switches.values():
        settings["precision"] = "fp32"
    if entries.get("scheduler.type") in _SCHEDULES:
        settings["schedule"] = _SCHEDULES[entries.pop("scheduler.type")]
    if str(entries.get("optimizer.type")).lower() in ("adam", "adamw"):
        del entries["optimizer.type"]
    devices = {entries.pop(f"zero_optimization.offload_{part}.device", None) for part in ("optimizer", "param")}
    if "nvme" in devices:
        raise UserError(f"--ds-config {path}: offload to NVMe is not supported; set the device to cpu")
    if "cpu" in devices:
        settings["offload"] = True
    passed = {key: value for key, value in entries.items() if key.startswith(_PASSED) and not key.endswith(".ratio")}
    return settings, passed, [key for key in entries if key not in passed]


def deepspeed_config(cfg: Options, model: nn.Module | None = None) -> dict[str, Any]:
    """The config for resolved options. With the model, buckets are sized to the weights that train."""
    trained = sum(zero.shape(p).numel() for p in model.parameters() if p.requires_grad) if model else 0
    bucket = min(max(trained, 1 << 10), 50_000_000)
    sharding: dict[str, Any] = {"stage": cfg.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": 200_000_000}
    if cfg.zero == 3:
        # A whole layer is fetched in one collective (zero.fetch_by_layer). Persistent parameters would cost
        # one each after every step, and reuse would keep a small model gathered.
        sharding |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)] if model else []
        sizes = (sum(zero.shape(p).numel() for p in layer.parameters()) for layer in layers)
        layer = max(sizes, default=0)  # hold the layer that runs and the next one, no more
        sharding |= {"stage3_prefetch_bucket_size": layer, "stage3_max_live_parameters": 2 * layer}
    if cfg.offload:
        for part in ("optimizer", "param") if cfg.zero == 3 else ("optimizer",):
            sharding[f"offload_{part}"] = {"device": "cpu"}
    config: dict[str, Any] = {
        # The recipe decides what a step is: backward only accumulates, and every step() updates.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": cfg.clip,
        "bf16": {"enabled": cfg.precision == "bf16"},
        "fp16": {"enabled": cfg.precision == "fp16"},
        "zero_optimization": sharding,
        "zero_force_ds_cpu_optimizer": False,  # torch's AdamW needs no compiler
    }
    if cfg.ds_config:
        settings, passed, ignored = read(cfg.ds_config)
        ignored += [f"its value for {dashed(name)}" for name, value in settings.items() if getattr(cfg, name) != value]
        for key, value in passed.items():
            if ("overlap_comm" in key and cfg.zero in (0, 1)) or (
                "offload_" in key and key.split(".")[1] not in sharding
            ):
                ignored += [key] if value else []
                continue
            *parents, last = key.split(".")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = value
        try:
            DeepSpeedConfig(copy.deepcopy(config))
        except (ValueError, AssertionError, DeepSpeedConfigError) as error:
            raise UserError(
                f"--ds-config {cfg.ds_config}: {' '.join(str(error).split()).partition(' [type')[0]}"
            ) from None
        if ignored and model:
            log.warn(f"{cfg.ds_config}: not honoured: {', '.join(ignored)}")
    return config
