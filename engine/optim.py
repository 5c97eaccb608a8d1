"""Parameter groups and their rates."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from engine import zero
from engine.errors import UserError
from engine.patterns import matches

import torch
from torch import nn


def summary(model: nn.Module) -> str:
    """A short note of what trains."""
    sizes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        parts = [p for p in name.split(".") if not re.fullmatch(r"\d+|default|weight|bias|modules_to_save", p)]
        kind = "LoRA" if "lora_" in name else (parts or [name])[-1]
        sizes[kind if parameter.requires_grad else ""] += zero.shape(parameter).numel()
    frozen = sizes.pop("", 0)
    kinds = ", ".join(kind for kind, _ in sizes.most_common(6)) + (", …" if len(sizes) > 6 else "")
    return f"training {sizes.total():,} parameters ({kinds}); {frozen:,} frozen"


def adamw(model: nn.Module, cfg: Any, rates: Mapping[str, float | None] | None = None) -> torch.optim.AdamW:
    """AdamW over what trains. `rates` maps patterns to their own peak rates; the first that matches counts."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = next((rate for pattern, rate in (rates or {}).items() if matches(name, [pattern])), None) or cfg.lr
            decay = cfg.weight_decay if len(zero.shape(parameter)) > 1 else 0.0
            groups.setdefault((rate, decay), []).append(parameter)
    if not groups:
        raise UserError("nothing is left to train")
    ordered = sorted(groups.items(), key=lambda group: group[0][0] != cfg.lr)  # the log shows the first group's rate
    settings = [{"params": params, "peak_lr": rate, "weight_decay": decay} for (rate, decay), params in ordered]
    # The rate starts at 0 because DeepSpeed takes a dummy step at stage 0 in bf16, which must not decay anything.
    return torch.optim.AdamW(settings, lr=0.0, betas=cfg.betas, eps=cfg.eps, fused=True)


def set_lr(optimizer: Any, factor: float) -> None:
    """Set each group to `factor` times its own peak rate."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
