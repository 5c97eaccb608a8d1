"""What `engine.freeze` had."""

from collections.abc import Mapping

from engine.config import Training
from engine.optim import groups, set_lr, summary
from engine.patterns import matches, select

import torch
from torch import nn

__all__ = ["adamw", "matches", "select", "set_lr", "summary"]


def adamw(model: nn.Module, cfg: Training, rates: Mapping[str, float | None] | None = None) -> torch.optim.AdamW:
    """AdamW over what trains, at a rate of 0 until `set_lr` is called."""
    idle = [group | {"lr": 0.0, "peak_lr": group["lr"]} for group in groups(model, cfg.lr, cfg.weight_decay, rates)]
    return torch.optim.AdamW(idle, lr=0.0, betas=cfg.betas, eps=cfg.eps, fused=True)
