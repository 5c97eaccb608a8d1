"""Every field of PEFT's `LoraConfig` either gives stock PEFT's result here, or is refused with the cause."""

from dataclasses import MISSING, Field, fields
from typing import Any

from engine.errors import UserError

import peft

SUPPORTED = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "bias", "lora_bias"),
    *("init_lora_weights", "fan_in_fan_out", "inference_mode"),
}
# PEFT reads these only under a setting that is refused, or to make first weights that a saved adapter replaces.
INERT = {
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config"),
    *("corda_config", "astra_config", "lora_ga_config"),
}
REFUSED = {
    "alora_invocation_tokens": "Activated LoRA is on for only part of a sequence, so it can't be packed or merged",
    "layer_replication": "the repeated layers share their base weights, so they can't be partitioned or merged",
    "megatron_config": "its layers are split by Megatron's tensor parallelism",
    "use_qalora": "it is for GPTQ's layers alone",
    "use_bdlora": "its matrices are split for tensor parallelism",
    "velora_config": "its gradients would depend on how a batch is split",
    "monteclora_config": "it samples weights at each call, so gradients would depend on how a batch is split",
    "arrow_config": "it routes among other adapters, which a checkpoint does not hold",
    "kasa_config": "it truncates the base weights, and needs a loss of its own",
    "runtime_config": "it moves weights between devices, which is DeepSpeed's to do",
}

_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "nora")
_STARTS_FROM_THE_BASE = ("pissa", "olora", "mica")  # each load decomposes the base weights again, to the same result
_CONVERT = "save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"


def _default(field: Field) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def changed(config: peft.LoraConfig) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    return {field.name: values[field.name] for field in fields(config) if values[field.name] != _default(field)}


def start(config: peft.PeftConfig) -> bool | str:
    """`init_lora_weights`, in the lower case in which PEFT compares it."""
    name = getattr(config, "init_lora_weights", True)
    return name.lower() if isinstance(name, str) else bool(name)


def starts_from_the_base(config: peft.PeftConfig) -> bool:
    """Whether the adapter's first weights are a part of the base weights."""
    return config.peft_type == "LORA" and start(config) in _STARTS_FROM_THE_BASE


def check(config: peft.LoraConfig, is_quantized: bool, is_new: bool) -> None:
    """Refuse a config whose results would not be stock PEFT's, in training or in what is shipped."""
    for name in changed(config):
        if name not in SUPPORTED | INERT:
            cause = REFUSED.get(name, "this release does not know what that changes")
            raise UserError(f"the adapter sets {name}, which is not supported: {cause}")
    problem = _problem_of_start(start(config), is_quantized, is_new)
    if problem:
        raise UserError(f"the adapter has init_lora_weights={config.init_lora_weights!r}, {problem}")


def _problem_of_start(name: bool | str, is_quantized: bool, is_new: bool) -> str | None:
    if name in _PLAIN_STARTS:
        return None
    if name in _STARTS_FROM_THE_BASE:
        return "which decomposes the base weights, and quantised ones can't be: drop either" if is_quantized else None
    if name == "eva":
        return "which needs a pass over the data: do that in PEFT, and start with --init-from" if is_new else None
    if str(name).startswith("pissa_niter"):
        remedy = 'use "pissa"' if is_new else _CONVERT
        return f"whose randomised SVD leaves other base weights at each load: {remedy}"
    if name in ("corda", "astra", "lora_ga"):
        remedy = 'use "pissa"' if is_new else _CONVERT
        return f"which changes the base weights by data that the adapter does not hold: {remedy}"
    if name == "loftq":
        return "which replaces the base weights: save those as a model, and the adapter with init_lora_weights=True"
    return "which this release does not know"
