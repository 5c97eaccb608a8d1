"""How ZeRO-3 fetches and releases parameters."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from engine.errors import UserError

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import parameter_offload, partitioned_param_coordinator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, free_param
from deepspeed.utils import set_z3_leaf_module, z3_leaf_module
from torch import Tensor, nn

T = TypeVar("T")
_stock_iter_params = partitioned_param_coordinator.iter_params


def _track_input(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    # DeepSpeed reduces a leaf's gradients when the gradient of its input arrives, so there has to be one.
    if torch.is_grad_enabled() and not args[0].requires_grad:
        return (args[0].detach().requires_grad_(), *args[1:])
    return None


def fetch_as_one(module: nn.Module) -> None:
    """Have ZeRO-3 fetch all of a module in one collective, rather than hook and fetch each of its submodules."""
    set_z3_leaf_module(module, True)
    if any(parameter.requires_grad for parameter in module.parameters()):
        module.register_forward_pre_hook(_track_input)


def _release(parameter: nn.Parameter, stock: Callable[..., None], *args: object, **options: object) -> None:
    if args or options != {"free_data": True} or parameter.ds_status != ZeroParamStatus.AVAILABLE:  # type: ignore[attr-defined]
        stock(*args, **options)
    else:
        free_param(parameter)


def _iter_params(module: nn.Module, recurse: bool = False) -> Iterator[nn.Parameter]:
    listed = vars(module).get("_zero_parameters") if recurse else None
    if listed is None:
        return _stock_iter_params(module, recurse)
    return itertools.chain(listed, (parameter for _, parameter in module.ds_external_parameters()))  # type: ignore[operator]


def lighten_stage_3(model: nn.Module) -> None:
    """Remove two CPU overheads that ZeRO-3 has at every fetch and release of a layer.

    It walks the layer's modules to list its parameters, and formats debug messages for each that nobody prints.
    """
    for module in model.modules():
        if module is model or z3_leaf_module(module):
            vars(module)["_zero_parameters"] = tuple(module.parameters())
    partitioned_param_coordinator.iter_params = parameter_offload.iter_params = _iter_params
    for parameter in model.parameters():
        vars(parameter)["partition"] = functools.partial(_release, parameter, vars(parameter)["partition"])


def _refuse_copy(_: object) -> None:
    raise UserError("under ZeRO-3 a copy would hold no weights: gather them with state.gather_trained, or use --zero 2")


def refuse_copies(model: nn.Module) -> None:
    """`copy.deepcopy` of a partitioned parameter gives an empty one."""
    for parameter in model.parameters():
        vars(parameter)["__deepcopy__"] = _refuse_copy


@torch.no_grad()
def _all_gather_in_place(
    output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup | None = None, async_op: bool = False
) -> object:
    parts = output_tensor.view(dist.get_world_size(group), -1)
    parts[dist.get_rank(group)].copy_(input_tensor.view(-1))
    sent = [dist.broadcast(part, group=group, async_op=True, group_src=rank) for rank, part in enumerate(parts)]
    done = torch.futures.collect_all([work.get_future() for work in sent])
    return done if async_op else done.wait()


def gather_without_copies() -> None:
    """gloo's all-gather passes through a buffer of its own. A broadcast from each rank takes half the time."""
    if dist.get_backend() == "gloo":
        deepspeed.comm.comm.cdb.all_gather_function = _all_gather_in_place


def within_forward(engine: deepspeed.DeepSpeedEngine, work: Callable[[], T]) -> T:
    """Collective. Run `work`, which calls parts of the model with no graph, in place of the module's `forward`.

    ZeRO-3 fetches parameters only for what runs within a call of the engine.
    """
    results = []
    own_forward = vars(engine.module).get("forward")
    engine.module.forward = lambda: results.append(work())
    try:
        with torch.no_grad():
            engine()
    finally:
        del engine.module.forward
        if own_forward:
            engine.module.forward = own_forward
    return results[0]
