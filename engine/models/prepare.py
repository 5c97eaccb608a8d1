"""The last step before `deepspeed.initialize`."""

import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from engine import log, zero
from engine.config import DTYPES, Options
from engine.distributed import seed_everything
from engine.errors import UserError
from engine.models import parts, quantize
from engine.models.fused import FusedLinear
from engine.packing import layers
from engine.packing.dropout import Dropout
from engine.patterns import matches, select

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def ready(module: ModuleT, cfg: Options) -> ModuleT:
    """Make a module fit for training: what trains, its dtype, dropout, recomputation, compiling, ZeRO-3's units.

    It also seeds the global generators, from which dropout draws.
    """
    _keep_hot(module, cfg.hot_modules)
    for parameter in module.parameters():
        if parameter.requires_grad:  # one policy at every stage: the model's dtype, over fp32 masters
            parameter.data = parameter.data.to(DTYPES[cfg.precision])
    _set_dropout(module, cfg.dropout, cfg.fast)
    model = next((child for child in module.modules() if isinstance(child, PreTrainedModel)), None)
    if model is not None:
        _check_trainable(model, cfg)
        if cfg.grad_checkpoint:
            _recompute_activations(model)
    if cfg.compile:
        _compile(module, model, cfg.micro_tokens or 0)
    if cfg.zero in (1, 2):
        _refuse_separate_experts(module)
    if cfg.zero == 3:
        for unit in _units(module):
            zero.fetch_as_one(unit)
        zero.gather_without_copies()
        if model is not None and model.can_generate():  # a rank that has finished must go on fetching for the others
            model.generate = functools.partial(model.generate, synced_gpus=True)
    seed_everything(cfg.seed)
    return module


def _keep_hot(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze all but the *hot* parameters, those that match a pattern. With no patterns, nothing changes."""
    if not patterns:
        return
    named = model.named_parameters(remove_duplicate=False)
    trainable = {name: parameter for name, parameter in named if parameter.requires_grad}
    hot = select(trainable, patterns, "--hot-modules")
    for parameter in trainable.values():
        parameter.requires_grad_(False)
    for name in hot:  # a tied parameter trains if any of its names matches
        trainable[name].requires_grad_(True)


def _compile(module: nn.Module, model: PreTrainedModel | None, tokens: int) -> None:
    """A packed model is compiled now, for calls of about so many tokens, and checked. Any other at its first call."""
    packer = getattr(model, "packer", None)
    compiled = layers.compile_layers(module, only_packed=packer is not None)
    if compiled is None:
        raise UserError("--compile finds no layers of transformers' in this model: leave it out")
    problem = packer and (packer.warm_up(model, tokens) or packer.check(model))
    if problem:
        compiled.give_up(problem)


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """What ZeRO-3 fetches in one collective.

    A layer, for speed. A fused LoRA layer, as it reads the weights of its parts without calling them. A block of
    experts, as ranks call different ones.
    """
    has_experts = any(name == "experts" for name, _ in module.named_children())
    if has_experts or isinstance(module, GradientCheckpointingLayer | FusedLinear):
        yield module
    else:
        for child in module.children():
            yield from _units(child)


def _set_dropout(module: nn.Module, chance: float | None, fast: bool) -> None:
    for child in module.modules():
        if type(child) is not nn.Dropout:
            continue
        if chance is not None:
            child.p = chance
        if fast:
            child.__class__ = Dropout


def _check_trainable(model: PreTrainedModel, cfg: Options) -> None:
    if cfg.full and quantize.is_quantized(model):
        raise UserError("quantised weights can't train: leave out --full, and an adapter trains beside them")
    # transformers keeps these in fp32, but DeepSpeed casts a whole model.
    delicate = [name for name, _ in model.named_parameters() if matches(name, model._keep_in_fp32_modules or ())]
    if cfg.precision == "fp16" and delicate:
        raise UserError(f"{type(model).__name__} overflows in fp16, at {delicate[0]}: use --precision bf16 or fp32")
    for name in getattr(model, "new_modules", ()):
        if not parts.trains(model.get_submodule(name)):
            log.warn_once(f"{name} is not from the base model, and it is frozen")


def _refuse_separate_experts(module: nn.Module) -> None:
    """Stages 1 and 2 reduce only the gradients that exist, so ranks that call different experts would mix them up."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    if any(parts.is_one_expert(name) and weight.requires_grad for name, weight in module.named_parameters()):
        raise UserError(
            "this model's experts are separate modules, which train on several ranks only with --zero 3 or 0"
        )


def _recompute_activations(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} has no gradient checkpointing: use --no-grad-checkpoint")
    # The reentrant kind gives no gradient to a layer whose input needs none.
    model.gradient_checkpointing_enable({"use_reentrant": False})
