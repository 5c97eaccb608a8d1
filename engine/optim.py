"""Parameter groups and their rates, for any torch optimizer."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from engine import log, zero
from engine.errors import UserError
from engine.patterns import matches, select

from deepspeed import DeepSpeedEngine
from torch import nn
from torch.optim import Optimizer

MAX_SKIPS = 5  # updates in a row that may be skipped
MAX_SKIPS_IN_FP16 = 30  # its loss scaler finds its level by skipping


def groups(
    model: nn.Module, lr: float | None, weight_decay: float = 0.0, rates: Mapping[str, float | None] | None = None
) -> list[dict[str, Any]]:
    """What trains, as groups for any optimizer. Only matrices decay.

    `rates` gives patterns their own peak rates: the first that matches counts, and None stands for `lr`.
    """
    if lr is None:
        raise UserError("there is no learning rate: give --lr, or call config.resolve first")
    with_a_rate = [pattern for pattern, rate in (rates or {}).items() if rate is not None]
    select((name for name, _ in model.named_parameters()), with_a_rate, "the rate for")  # refuses a mistyped one
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own_rate = next((rate for pattern, rate in (rates or {}).items() if matches(name, [pattern])), None)
            decay = weight_decay if len(zero.shape(parameter)) > 1 else 0.0
            members.setdefault((lr if own_rate is None else own_rate, decay), []).append(parameter)
    if not members:
        raise UserError("nothing is left to train")
    found = [{"params": params, "lr": rate, "weight_decay": decay} for (rate, decay), params in members.items()]
    return sorted(found, key=lambda group: group["lr"] != lr)  # the log shows the first group's rate


def set_lr(optimizer: Optimizer, factor: float) -> None:
    """Set each group to `factor` times its peak rate, which is the one that it was made with."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * factor


def report(engine: DeepSpeedEngine, may_be_zero: bool = False) -> dict[str, float]:
    """After each `engine.step()`: its `lr` and `grad_norm`, and `skipped` if the gradient was not finite.

    Too many skips in a row end the run. A gradient of zero draws a warning, unless it `may_be_zero`.
    """
    applied, norm = zero.outcome(engine)
    values = {"lr": engine.optimizer.param_groups[0]["lr"], "grad_norm": norm}
    in_a_row = 0 if applied else getattr(engine, "skips_in_a_row", 0) + 1
    engine.skips_in_a_row = in_a_row  # where a checkpoint finds it
    if applied:
        if norm == 0 and not may_be_zero:
            log.warn_once("a step had a gradient of zero: nothing that trains had any effect on its loss")
        return values
    log.warn(f"step {engine.global_steps}: the gradient is not finite, so the update is skipped")
    if in_a_row >= (MAX_SKIPS_IN_FP16 if engine.fp16_enabled() else MAX_SKIPS):
        raise UserError(f"{in_a_row} updates in a row were not finite: lower --lr, or use fp32")
    return values | {"skipped": 1}


def _kind(name: str) -> str:
    if "lora_" in name:
        return "LoRA"
    descriptive = [
        part for part in name.split(".") if not re.fullmatch(r"\d+|default|weight|bias|modules_to_save", part)
    ]
    return descriptive[-1] if descriptive else name


def summary(model: nn.Module) -> str:
    """A short note of what trains."""
    trained: Counter[str] = Counter()
    frozen = 0
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            trained[_kind(name)] += zero.shape(parameter).numel()
        else:
            frozen += zero.shape(parameter).numel()
    kinds = [kind for kind, _ in trained.most_common(6)]
    if len(trained) > len(kinds):
        kinds.append("…")
    return f"training {trained.total():,} parameters ({', '.join(kinds)}); {frozen:,} frozen"
