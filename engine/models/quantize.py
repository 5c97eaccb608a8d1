"""QLoRA's base model: frozen linear layers in 4 or 8 bits, through bitsandbytes."""

import logging
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from engine import log
from engine.errors import require
from engine.models import parts
from engine.patterns import matches

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def is_quantized(model: nn.Module) -> bool:
    """Whether the base model was quantised, by `--quantize` or by its makers."""
    return getattr(parts.base(model), "is_quantized", False)


def config_for(kind: str, skeleton: PreTrainedModel, dtype: torch.dtype, hot: Sequence[str]) -> BitsAndBytesConfig:
    """How to load a model like `skeleton` as `nf4` or `int8`. What may train fully keeps its precision."""
    require("bitsandbytes", "quantize")
    spared = [*parts.heads(skeleton), *parts.towers(skeleton), *parts.bypassed_layers(skeleton)]
    spared += [name for name, _ in skeleton.named_modules() if matches(f"{name}.weight", ["pooler", *hot])]
    patterns = [re.escape(name) for name in spared]
    if parts.stacked_experts(skeleton):
        log.warn_once(f"--quantize {kind} does not reach this model's experts, which hold most of its weights")
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=patterns)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=patterns,  # it holds for 4 bits too
    )


def _is_not_cast_warning(record: logging.LogRecord) -> bool:
    return "inputs will be cast" not in record.getMessage()


def configure_loaded(model: PreTrainedModel) -> None:
    """Turn off bitsandbytes' repeated cast warning, and its inference-only CPU kernel."""
    if getattr(model, "is_loaded_in_8bit", False):  # every call of every layer would log that it rounds through fp16
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_cast_warning)
    for module in model.modules():
        # On some CPUs, a first evaluation would repack the 4-bit weights into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def move(model: ModuleT, device: torch.device) -> ModuleT:
    """`model.to(device)`, which transformers refuses for some quantised models. They load onto any GPU."""
    layer: Any
    for layer in model.modules():
        if hasattr(layer, "init_8bit_state"):  # its scales are no parameters, and move only from its state
            if layer.weight.CB is not None:
                layer.init_8bit_state()
            layer.to(device)
    nn.Module.to(model, device)
    return model


def quantized_layers(model: nn.Module) -> list[str]:
    """The modules whose weight is held as integers, and so can't train."""
    return [name.rpartition(".")[0] for name, weight in model.named_parameters() if not weight.is_floating_point()]
