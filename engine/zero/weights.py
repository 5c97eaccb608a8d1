"""Where a parameter's elements are, and how ZeRO-3 fetches them."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from engine.errors import UserError

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_module
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

VERSIONS = ((0, 20, 3), (0, 21))  # the layouts here hold from the first up to, but not including, the second


def unknown_layout(detail: str) -> UserError:
    return UserError(
        f"can't read the state of DeepSpeed {deepspeed.__version__}: {detail}. "
        "zeroloop knows ZeRO 0 to 3 of deepspeed>=0.20.3,<0.21, without NVMe or quantisation"
    )


def check_version() -> None:
    version = (deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__)
    if not VERSIONS[0] <= version < VERSIONS[1]:
        raise unknown_layout("this version is untested")


@torch.no_grad()
def _all_gather_in_place(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    parts = output_tensor.view(dist.get_world_size(group), -1)
    parts[dist.get_rank(group)].copy_(input_tensor.view(-1))
    sent = [dist.broadcast(part, group=group, async_op=True, group_src=rank) for rank, part in enumerate(parts)]
    done = torch.futures.collect_all([work.get_future() for work in sent])
    return done if async_op else done.wait()


def gather_without_copies() -> None:
    """gloo's all-gather passes through a buffer of its own. A broadcast from each rank takes half the time."""
    if dist.get_backend() == "gloo":
        deepspeed.comm.comm.cdb.all_gather_function = _all_gather_in_place


def skip_compiled_ops() -> None:
    """On a CPU, DeepSpeed would compile a shared-memory op that training never uses."""
    if deepspeed.get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


class Shard(NamedTuple):
    """This rank's part of a tensor. Flattened, the whole is the ranks' parts one after another."""

    shape: torch.Size
    local: Tensor  # flat, and a view: writing to it changes the live state
    sizes: tuple[int, ...] | None = None  # elements on each rank; None where every rank holds the whole


@functools.cache
def _sizes(start: int, end: int, each: int, ranks: int) -> tuple[int, ...]:
    return tuple(max(0, min(end, (rank + 1) * each) - max(start, rank * each)) for rank in range(ranks))


def window(flat: Tensor, whole_shape: torch.Size, start: int, each: int, rank: int, ranks: int) -> Shard:
    """The shard of a tensor that begins at `start` in a buffer of which each rank holds `each` elements as `flat`."""
    sizes, first = _sizes(start, start + whole_shape.numel(), each, ranks), max(0, start - rank * each)
    return Shard(whole_shape, flat if sizes[rank] == each else flat[first : first + sizes[rank]], sizes)


def shape(parameter: Tensor) -> torch.Size:
    """The whole shape, which a partitioned parameter does not report."""
    return getattr(parameter, "ds_shape", parameter.shape)


def weight_shards(parameters: Mapping[str, Any]) -> dict[str, Shard]:
    check_version()
    shards, (rank, ranks) = {}, (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for name, parameter in parameters.items():
        if (part := getattr(parameter, "ds_tensor", None)) is None:
            shards[name] = Shard(parameter.shape, parameter.detach().reshape(-1))
        elif hasattr(part, "ds_quant_scale") or part.numel() != -(-parameter.ds_numel // ranks):
            raise unknown_layout(f"{name} is not held as one plain slice a rank")
        else:
            shards[name] = window(part, parameter.ds_shape, 0, part.numel(), rank, ranks)
    return shards


def whole(parameters: Iterable[Tensor], write: bool = False) -> AbstractContextManager[Any]:
    """Collective. Within the block the parameters are whole; with `write`, rank 0's changes are kept."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0 if write else None)


def _track_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    # DeepSpeed reduces a leaf's gradients when the gradient of its input arrives, so there has to be one.
    if torch.is_grad_enabled() and not args[0].requires_grad:
        return (args[0].detach().requires_grad_(), *args[1:])
    return None


def fetch_by_layer(module: nn.Module) -> None:
    """Have ZeRO-3 fetch each layer in one collective, rather than hook and fetch every submodule."""
    if isinstance(module, GradientCheckpointingLayer) or (
        isinstance(module, BaseTunerLayer) and hasattr(module, "fused")
    ):
        set_z3_leaf_module(module, True)
        if any(parameter.requires_grad for parameter in module.parameters()):
            module.register_forward_pre_hook(_track_input)
    else:
        for child in module.children():
            fetch_by_layer(child)
