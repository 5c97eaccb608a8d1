"""Where each stage keeps a trained parameter's fp32 master."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.zero.weights import Shard, check_version, shape, unknown_layout, window

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn


@dataclass(frozen=True)
class Member:
    """A trained parameter within a master."""

    name: str
    parameter: nn.Parameter
    offset: int  # stages 1 and 2: in the buffer that the ranks share equally; stage 3: in this rank's master


@dataclass(frozen=True)
class Master:
    """One tensor that the optimizer updates, and the parameters that it holds."""

    tensor: Tensor
    group: int  # among the optimizer's groups
    members: list[Member] = field(default_factory=list)


_MASTERS: weakref.WeakKeyDictionary[DeepSpeedEngine, list[Master]] = weakref.WeakKeyDictionary()


def inner_optimizer(engine: DeepSpeedEngine) -> torch.optim.Optimizer:
    """The torch optimizer inside DeepSpeed's wrapper."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def _find_masters(engine: DeepSpeedEngine) -> Iterator[Master]:
    names = {id(parameter): name for name, parameter in engine.module.named_parameters()}
    outer = engine.optimizer
    kind = type(outer).__name__

    def member(parameter: nn.Parameter, offset: int = 0) -> Member:
        if id(parameter) not in names:
            raise unknown_layout("the optimizer has a parameter that the model given to deepspeed.initialize lacks")
        return Member(names[id(parameter)], parameter, offset)

    if outer is inner_optimizer(engine):  # stage 0 in fp32
        for group, settings in enumerate(outer.param_groups):
            yield from (Master(p, group, [member(p)]) for p in settings["params"] if p.requires_grad)
    elif kind == "FP16_UnfusedOptimizer":  # stage 0 in half precision
        for group, parameters in enumerate(outer.fp16_groups):
            for parameter, tensor in zip(parameters, outer.fp32_groups[group], strict=True):
                yield Master(tensor, group, [member(parameter)])
    elif kind == "DeepSpeedZeroOptimizer":  # stages 1 and 2, where a group's parameters are views of one buffer
        for group, tensor in enumerate(outer.single_partition_of_fp32_groups):
            flat = outer.bit16_groups_flat[group]
            members = [member(p, (p.data_ptr() - flat.data_ptr()) // flat.itemsize) for p in outer.bit16_groups[group]]
            are_inside = all(0 <= one.offset <= flat.numel() - one.parameter.numel() for one in members)
            if not are_inside or tensor.numel() * engine.world_size != flat.numel():
                raise unknown_layout("a parameter lies outside its group's buffer")
            yield Master(tensor, group, members)
    elif kind == "DeepSpeedZeroOptimizer_Stage3":
        for part, tensor in enumerate(outer.fp32_partitioned_groups_flat):
            members = [member(p, outer.grad_position[outer.get_param_id(p)][1]) for p in outer.fp16_groups[part]]
            yield Master(tensor, outer.sub_group_to_group_id[part], members)
    else:
        raise unknown_layout(f"its optimizer is a {kind}")


def masters(engine: DeepSpeedEngine) -> list[Master]:
    """All of an engine's masters, in one order on every rank."""
    check_version()
    if getattr(engine.optimizer, "swap_optimizer", False):
        raise unknown_layout("its state is on NVMe")
    if engine not in _MASTERS:
        _MASTERS[engine] = list(_find_masters(engine))
    return _MASTERS[engine]


def shard_of(engine: DeepSpeedEngine, member: Member, like_master: Tensor) -> Shard:
    """A parameter's part of any tensor that is laid out as its master is."""
    flat = like_master.detach().view(-1)
    whole_shape = shape(member.parameter)
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return Shard(whole_shape, flat)
    if stage < 3:
        return window(flat, whole_shape, member.offset, len(flat), engine.global_rank, engine.world_size)
    each = -(-whole_shape.numel() // engine.world_size)
    own = flat[member.offset : member.offset + each]
    return window(own, whole_shape, 0, each, engine.global_rank, engine.world_size)


def publish_masters(engine: DeepSpeedEngine) -> None:
    """Collective. Copy the masters into the model's weights."""
    outer = engine.optimizer
    stage = engine.zero_optimization_stage()
    if stage == 0:
        for master in masters(engine):
            master.members[0].parameter.data.copy_(master.tensor.data)
    elif stage < 3:
        outer.update_lp_params()
    else:
        outer._partition_all_parameters()
        for part in range(len(outer.fp16_groups)):
            outer._reassign_or_swap_out_partitioned_parameters(part)
