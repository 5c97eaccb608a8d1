"""What a checkpoint of a model holds. It is worked out once for an engine, so that a save does not walk the model."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from engine.state import adapter

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel


class Weight(NamedTuple):
    """A tensor of a weights file, and the one in a snapshot that it is made from."""

    source: str  # `master/NAME` for a trained weight, which is its master rounded; else `frozen/NAME`
    dtype: torch.dtype


@dataclass(frozen=True)
class Contents:
    """The weights files of a checkpoint, by their keys."""

    is_adapter: bool
    shipped: dict[str, Weight]  # the adapter's file or the whole model's; {} for a plain module
    beside: dict[str, Weight]  # what trains outside those, under its name in the engine's module
    frozen: dict[str, Tensor]  # the live tensors behind `frozen/NAME`
    configs: list[PeftConfig | PreTrainedConfig | GenerationConfig]
    prompt_encoder: nn.Module | None
    tokenizer_files: dict[str, bytes]  # by name, where the tokenizer is not the base model's


def own_buffers(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The persistent buffers of `module`, except those of PEFT and transformers models, which load their own."""
    if adapter.is_peft(module) or adapter.is_pretrained(module):
        return {}
    non_persistent = module._non_persistent_buffers_set
    buffers = {
        prefix + name: buffer for name, buffer in module.named_buffers(recurse=False) if name not in non_persistent
    }
    for name, child in module.named_children():
        buffers |= own_buffers(child, f"{prefix}{name}.")
    return buffers


def _model_configs(model: PreTrainedModel) -> list[PreTrainedConfig | GenerationConfig]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    return [config, model.generation_config] if model.can_generate() else [config]


def contents_of(module: nn.Module, trained: dict[int, str]) -> Contents:
    """`trained` has the name of each parameter with a master, by the parameter's id."""
    model = adapter.shipped_model(module)
    is_adapter = model is not None and adapter.is_peft(model)
    live: dict[str, Tensor] = {}
    configs = []
    if model is not None and is_adapter:
        live = adapter.adapter_parts(model)
        configs = [copy.copy(model.active_peft_config)]
        configs[0].inference_mode = True
    elif model is not None:
        live = adapter.model_tensors(model)
        configs = _model_configs(model)
    shipped = {}
    frozen = {}
    for key, tensor in live.items():
        if id(tensor) in trained:
            shipped[key] = Weight(f"master/{trained[id(tensor)]}", tensor.dtype)
        else:
            shipped[key] = Weight(f"frozen/{key}", tensor.dtype)
            frozen[f"frozen/{key}"] = tensor
    are_shipped = {id(tensor) for tensor in live.values()}
    beside = {
        name: Weight(f"master/{name}", parameter.dtype)
        for name, parameter in module.named_parameters()
        if id(parameter) in trained and id(parameter) not in are_shipped
    }
    encoder = adapter.prompt_encoder(model) if is_adapter else None
    return Contents(is_adapter, shipped, beside, frozen, configs, encoder, getattr(model, "tokenizer_files", {}))
