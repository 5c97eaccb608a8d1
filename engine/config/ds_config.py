"""The DeepSpeed config, as a plain dict that a recipe may edit, and the reading of one written for Trainer."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from engine import log, zero
from engine.config.options import Options
from engine.errors import UserError
from engine.settings import dashed

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

# Entries that map to a flag.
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


_WHOLE_NUMBERS = ("zero", "batch_size", "warmup_steps", "max_steps")


class File(NamedTuple):
    """What a DeepSpeed file asks for."""

    settings: dict[str, Any]  # by the names of our flags
    passed: dict[str, Any]  # dotted entries that go to DeepSpeed
    ignored: list[str]  # entries that can't be honoured


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _is_valid(name: str, value: Any) -> bool:
    if name == "betas":
        return isinstance(value, list) and len(value) == 2 and all(type(beta) in (int, float) for beta in value)
    if name == "zero":
        return type(value) is int and 0 <= value <= 3
    return type(value) is int or (type(value) is float and name not in _WHOLE_NUMBERS)


def _precision(fp16: object, bf16: object) -> str | None:
    """Each is true, false, "auto", or None where the file omits it, which DeepSpeed takes for false."""
    if fp16 and fp16 != "auto":
        return "fp16"
    if bf16 == "auto" or (fp16 in (None, "auto") and bf16 is None):
        return None
    return "bf16" if bf16 else "fp32"


def _take_settings(entries: dict[str, Any], path: str) -> dict[str, Any]:
    """Remove the entries that flags stand for, and return those flags' values."""
    settings = {name: entries.pop(key) for key, name in _FLAGS.items() if key in entries}
    for name, value in settings.items():
        if not _is_valid(name, value):
            raise UserError(f"--ds-config {path}: {value!r} is no value for {dashed(name)}")
    if "betas" in settings:
        settings["betas"] = tuple(settings["betas"])
    if entries.get("scheduler.type") in _SCHEDULES:
        settings["schedule"] = _SCHEDULES[entries.pop("scheduler.type")]
    if str(entries.get("optimizer.type")).lower() in ("adam", "adamw"):
        del entries["optimizer.type"]
    devices = {entries.pop(f"zero_optimization.offload_{part}.device", None) for part in ("optimizer", "param")}
    if "nvme" in devices:
        raise UserError(f"--ds-config {path}: offload to NVMe is not supported; set the device to cpu")
    if "cpu" in devices:
        settings["offload"] = True
    if entries.pop("zero_optimization.zero_hpz_partition_size", 1) != 1:
        raise UserError(f"--ds-config {path}: zero_hpz_partition_size is not supported; ZeRO-3 shards over all ranks")
    return settings


def read(path: str) -> File:
    """A DeepSpeed file, in which "auto" leaves an entry to us."""
    try:
        written = _flatten(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"--ds-config {path}: {error}") from None
    precision = _precision(written.pop("fp16.enabled", None), written.pop("bf16.enabled", None))
    entries = {key: value for key, value in written.items() if value not in ("auto", ["auto", "auto"])}
    settings = _take_settings(entries, path)
    if precision:
        settings["precision"] = precision
    passed = {key: value for key, value in entries.items() if key.startswith(_PASSED) and not key.endswith(".ratio")}
    return File(settings, passed, [key for key in entries if key not in passed])


def refuse_other_training(path: str) -> None:
    """For a new run: refuse a file that names an optimizer or a schedule which the run would not have."""
    ignored = read(path).ignored
    if "optimizer.type" in ignored:
        raise UserError(f"--ds-config {path}: the recipe makes the optimizer: choose it there, and remove optimizer")
    if "scheduler.type" in ignored:
        raise UserError(f"--ds-config {path}: no --schedule is like its scheduler: remove it, and give --schedule")


def _elements(parameters: Iterable[nn.Parameter]) -> int:
    return sum(zero.shape(parameter).numel() for parameter in parameters)


def _sharding(stage: int | None, offload: bool, model: nn.Module | None) -> dict[str, Any]:
    trained = _elements(p for p in model.parameters() if p.requires_grad) if model else 0
    sharding: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": min(max(trained, 1 << 10), 50_000_000),
        "allgather_bucket_size": 200_000_000,
    }
    if stage == 3:
        # A whole layer is fetched in one collective. Persistent parameters would cost one each after every step, and
        # reuse would keep a small model gathered. So a rank holds the layer that runs and the next one, no more.
        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)] if model else []
        largest = max((_elements(layer.parameters()) for layer in layers), default=0)
        sharding["stage3_param_persistence_threshold"] = 0
        sharding["stage3_max_reuse_distance"] = 0
        sharding["stage3_prefetch_bucket_size"] = largest
        sharding["stage3_max_live_parameters"] = 2 * largest
    if offload:
        sharding["offload_optimizer"] = {"device": "cpu"}
    if offload and stage == 3:
        sharding["offload_param"] = {"device": "cpu"}
    return sharding


def _applies(key: str, sharding: dict[str, Any]) -> bool:
    if "overlap_comm" in key:
        return sharding["stage"] not in (0, 1)
    return "offload_" not in key or key.split(".")[1] in sharding


def _add_entries(config: dict[str, Any], entries: dict[str, Any], path: str) -> None:
    for key, value in entries.items():
        *parents, last = key.split(".")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except (ValueError, AssertionError, DeepSpeedConfigError) as error:
        cause = " ".join(str(error).split()).partition(" [type")[0]
        raise UserError(f"--ds-config {path}: {cause}") from None


def deepspeed_config(cfg: Options, model: nn.Module | None = None) -> dict[str, Any]:
    """The config for resolved options. With the model, buckets are sized to the weights that train."""
    sharding = _sharding(cfg.zero, cfg.offload, model)
    if cfg.compile and cfg.zero in (1, 2):  # compiled kernels take the weights to stay aligned in DeepSpeed's buffer
        sharding["parameter_alignment"] = True
    config: dict[str, Any] = {
        # The recipe decides what a step is: backward only accumulates, and every step() updates.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": cfg.clip,
        "bf16": {"enabled": cfg.precision == "bf16"},
        "fp16": {"enabled": cfg.precision == "fp16"},
        "zero_optimization": sharding,
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU before every forward call
        "zero_allow_untested_optimizer": True,  # zero.adopt refuses those that can't be sharded
        "zero_force_ds_cpu_optimizer": False,  # torch's optimizers need no compiler
    }
    if cfg.precision != "fp32" and cfg.zero in (2, 3):  # at stages 0 and 1, zero.adopt sums the gradients in fp32
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if cfg.ds_config:
        file = read(cfg.ds_config)
        passed = {key: value for key, value in file.passed.items() if _applies(key, sharding)}
        _add_entries(config, passed, cfg.ds_config)
        overruled = [f"its value for {dashed(n)}" for n, value in file.settings.items() if getattr(cfg, n) != value]
        inapplicable = [key for key, value in file.passed.items() if value and key not in passed]
        ignored = [*file.ignored, *overruled, *inapplicable]
        if ignored and model:
            log.warn(f"{cfg.ds_config}: not honoured: {', '.join(ignored)}")
    return config
