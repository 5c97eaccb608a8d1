"""Finding one's way around a transformers model, with or without PEFT's wrappers.

Its *backbone* turns tokens into hidden states, its *heads* turn those into outputs, and its *towers* read pictures
or sound.
"""

import re
from collections.abc import Iterable

from engine import zero

from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel


def base(model: nn.Module) -> PreTrainedModel:
    """The transformers model, with any adapter's layers in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def active(module: nn.Module) -> nn.Module:
    """The copy that trains, where PEFT has wrapped a module to save it."""
    if isinstance(module, ModulesToSaveWrapper):
        return module.modules_to_save[module.active_adapters[0]]
    return module


def trains(module: nn.Module) -> bool:
    """Whether any of its parameters does."""
    return any(parameter.requires_grad for parameter in module.parameters())


def is_within(name: str, outer_names: Iterable[str]) -> bool:
    """Whether the module or parameter `name` is one of these modules, or lies inside one."""
    return any(f"{name}.".startswith(f"{outer}.") for outer in outer_names)


def _children_beside(parent: nn.Module, inner: nn.Module) -> list[str]:
    """The children of `parent` that have weights, but for the one that is or holds `inner`."""
    others = ((name, child) for name, child in parent.named_children() if inner not in child.modules())
    return [name for name, child in others if list(child.parameters())]


def heads(model: PreTrainedModel) -> list[str]:
    """The modules that turn the backbone's hidden states into outputs."""
    if model.base_model is model:  # T5, or a bare backbone on which a head may have been hung
        return [name for name in ("lm_head", "score") if hasattr(model, name)]
    return _children_beside(model, model.base_model)


def last_layer(model: PreTrainedModel) -> tuple[str, nn.Linear]:
    """The name of the linear layer that gives a classifier's logits, and that layer."""
    head = next(name for name in ("score", "classifier", "classification_head") if hasattr(model, name))
    inside = active(getattr(model, head)).named_modules(prefix=head)
    return [(name, module) for name, module in inside if isinstance(module, nn.Linear)][-1]


def towers(model: PreTrainedModel) -> list[str]:
    """The modules that text never passes through: those that read pictures or sound, and their projectors."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return []
    backbone = model.base_model
    language_model = model.get_decoder()
    if backbone is model or backbone is language_model:
        return []
    return [f"{model.base_model_prefix}.{name}" for name in _children_beside(backbone, language_model)]


def is_expert(name: str) -> bool:
    """Whether this module or parameter belongs to the experts among which a router chooses."""
    return re.search(r"(^|\.)experts(\.|$)", name) is not None


def is_one_expert(name: str) -> bool:
    """Whether it belongs to an expert that is a module of its own, which a batch may never call."""
    return re.search(r"(^|\.)experts\.(expert_)?\d+\.", name) is not None


def stacked_experts(model: nn.Module) -> list[str]:
    """The parameters that hold one matrix for each expert, in place of linear layers."""
    return [name for name, weight in model.named_parameters() if is_expert(name) and len(zero.shape(weight)) == 3]


def bypassed_layers(model: nn.Module) -> list[str]:
    """The linear layers whose owner may hand their weight to a kernel, and never call them.

    An adapter on one would have no effect, and a quantised one would be misread.
    """
    names = []
    for path, owner in model.named_modules():
        is_state_space = hasattr(owner, "A_log") and hasattr(owner, "D")  # Mamba's mixer, in any family
        if is_state_space or isinstance(owner, nn.MultiheadAttention):
            names += [f"{path}.{name}" for name in ("x_proj", "dt_proj", "out_proj") if hasattr(owner, name)]
    return names
