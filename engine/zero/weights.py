"""How parameters are sharded over the ranks."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from engine.errors import UserError

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor

VERSIONS = ((0, 20, 3), (0, 21))  # the layouts here hold from the first up to, but not including, the second


def unknown_layout(detail: str) -> UserError:
    """The error for an engine whose state layout is not supported."""
    return UserError(
        f"can't read the state of DeepSpeed {deepspeed.__version__}: {detail}. "
        "zeroloop knows ZeRO 0 to 3 of deepspeed>=0.20.3,<0.21, without NVMe or DeepSpeed's own quantisation"
    )


def check_version() -> None:
    """Refuse a DeepSpeed whose private attributes may mean something else."""
    version = (deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__)
    oldest, too_new = VERSIONS
    if not oldest <= version < too_new:
        raise unknown_layout("this version is untested")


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
    sizes = _sizes(start, start + whole_shape.numel(), each, ranks)
    if sizes[rank] == each:
        return Shard(whole_shape, flat, sizes)
    first = max(0, start - rank * each)
    return Shard(whole_shape, flat[first : first + sizes[rank]], sizes)


def shape(parameter: Tensor) -> torch.Size:
    """The whole shape, which a partitioned parameter does not report."""
    return getattr(parameter, "ds_shape", parameter.shape)


def weight_shards(parameters: Mapping[str, Tensor]) -> dict[str, Shard]:
    """This rank's live part of each of a model's tensors."""
    check_version()
    rank = dist.get_rank() if dist.is_initialized() else 0
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    shards = {}
    for name, parameter in parameters.items():
        part = getattr(parameter, "ds_tensor", None)
        if part is None:
            shards[name] = Shard(parameter.shape, parameter.detach().reshape(-1))
            continue
        whole_shape = shape(parameter)
        each = -(-whole_shape.numel() // ranks)
        if hasattr(part, "ds_quant_scale") or part.numel() != each:
            raise unknown_layout(f"{name} is not held as one plain slice a rank")
        shards[name] = window(part, whole_shape, 0, each, rank, ranks)
    return shards


def whole(parameters: Iterable[Tensor], write: bool = False) -> AbstractContextManager[None]:
    """Collective. Within the block the parameters are whole; with `write`, rank 0's changes are kept."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0 if write else None)


def skip_compiled_ops() -> None:
    """On a CPU, DeepSpeed would compile a shared-memory op that training never uses."""
    if deepspeed.get_accelerator().device_name() == "cpu":
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
