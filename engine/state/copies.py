"""A snapshot: each rank's own copy of its shards. This is the only part of a save that blocks training."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

from engine import distributed, zero
from engine.state.contents import Contents, contents_of, own_buffers
from engine.state.shards import buckets, whole_bytes
from engine.zero import Shard
from engine.zero.masters import masters
from engine.zero.weights import window

import numpy as np
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

ALWAYS_COPIED_BYTES = 1 << 30  # for more than this, free host memory is checked first


@dataclass(frozen=True)
class CopyGroup:
    """Shards of one dtype and device, which are copied to the host in one call."""

    names: list[str]
    shards: list[Shard]
    parts: list[Tensor]
    segments: list[Tensor]  # the same elements, with adjacent parts merged


@dataclass(frozen=True)
class _Views:
    """Views of an engine's live state. They are valid as long as its optimizer keeps the same tensors."""

    buffers: list[Tensor]
    contents: Contents
    groups: list[CopyGroup]
    whole_bytes: int


@dataclass(frozen=True)
class Snapshot:
    """An engine's state between two steps, as this rank's part of each tensor."""

    contents: Contents
    counters: dict[str, Any]  # see zero.counters
    small: dict[str, Any]  # the scheduler's state and the module's own buffers, where there are any
    groups: list[CopyGroup]
    copies: list[Tensor] | None  # one for each group; None where the hosts lack the room, and training has to wait

    @property
    def steps_taken(self) -> int:
        """The number of `engine.step()` calls so far."""
        return self.counters["engine"]["global_steps"]

    def shards(self) -> dict[str, Shard]:
        """`master/NAME` and the optimizer's tensors, and `frozen/NAME` for the rest of what is shipped."""
        shards = {}
        for at, group in enumerate(self.groups):
            parts = group.parts if self.copies is None else self.copies[at].split([len(part) for part in group.parts])
            for name, shard, part in zip(group.names, group.shards, parts, strict=True):
                shards[name] = shard._replace(local=part)
        return shards


_VIEWS: weakref.WeakKeyDictionary[DeepSpeedEngine, _Views] = weakref.WeakKeyDictionary()


def _slice_if_replicated(shard: Shard, rank: int, ranks: int) -> Shard:
    """Each rank copies only a slice of a replicated tensor."""
    if shard.sizes is not None:
        return shard
    each = -(-len(shard.local) // ranks)
    return window(shard.local[rank * each : (rank + 1) * each], shard.shape, 0, each, rank, ranks)


def _is_adjacent(before: Tensor, part: Tensor) -> bool:
    is_one_storage = before.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()
    is_next = before.storage_offset() + len(before) == part.storage_offset()
    return is_one_storage and is_next and before.is_contiguous() and part.is_contiguous()


def copy_group(shards: dict[str, Shard]) -> CopyGroup:
    """Merge adjacent shards, so that copying them takes few kernel launches."""
    parts = [shard.local for shard in shards.values()]
    segments = parts[:1]
    for part in filter(len, parts[1:]):
        last = segments[-1]
        if _is_adjacent(last, part):
            segments[-1] = last.as_strided((len(last) + len(part),), (1,))
        else:
            segments.append(part)
    return CopyGroup(list(shards), list(shards.values()), parts, segments)


def _copy_to_host(group: CopyGroup) -> Tensor:
    """The memory is numpy's, which asks for huge pages. Faulting in small ones takes four times as long as the copy."""
    first = group.segments[0]
    size = sum(segment.nbytes for segment in group.segments)
    if not size:
        return first.to("cpu", copy=True)
    host = torch.from_numpy(np.empty(size, np.uint8)).view(first.dtype)
    return torch.cat(group.segments, out=host) if first.is_cpu else host.copy_(torch.cat(group.segments))


def _make_views(engine: DeepSpeedEngine, buffers: list[Tensor]) -> _Views:
    trained = {id(member.parameter): member.name for master in masters(engine) for member in master.members}
    contents = contents_of(engine.module, trained)
    live = zero.live_state(engine) | zero.weight_shards(contents.frozen)
    by_dtype_and_device: dict[tuple[torch.dtype, torch.device], dict[str, Shard]] = {}
    for name, shard in live.items():
        own = _slice_if_replicated(shard, engine.global_rank, engine.world_size)
        by_dtype_and_device.setdefault((shard.local.dtype, shard.local.device), {})[name] = own
    groups = [copy_group(bucket) for shards in by_dtype_and_device.values() for bucket in buckets(shards)]
    return _Views(buffers, contents, groups, sum(map(whole_bytes, live.values())))


def _views(engine: DeepSpeedEngine) -> _Views:
    buffers = zero.state_buffers(engine)
    known = _VIEWS.get(engine)
    if known is None or list(map(id, known.buffers)) != list(map(id, buffers)):
        _VIEWS[engine] = _make_views(engine, buffers)
    return _VIEWS[engine]


def contents(engine: DeepSpeedEngine) -> Contents:
    """What a checkpoint of this engine holds. Not collective."""
    return _views(engine).contents


def _has_room(size: int) -> bool:
    """Collective. Whether every host can spare its ranks' shares of `size` bytes."""
    if size <= ALWAYS_COPIED_BYTES:
        return True
    world = distributed.current()
    ranks_a_host = 1 + world.greatest(world.local_rank)
    is_short = size * ranks_a_host / world.size > distributed.free_memory() / 2
    return not world.greatest(is_short)


def _small_state(engine: DeepSpeedEngine) -> dict[str, Any]:
    small: dict[str, Any] = {}
    buffers = own_buffers(engine.module)
    if buffers:
        small["buffers"] = {name: buffer.to("cpu", copy=True) for name, buffer in buffers.items()}
    if engine.lr_scheduler is not None:  # it has already set the groups for the next update
        groups = engine.optimizer.param_groups
        settings = [{key: group[key] for key in ("lr", "betas", "momentum") if key in group} for group in groups]
        small["scheduler"] = copy.deepcopy({"state": engine.lr_scheduler.state_dict(), "groups": settings})
    return small


def snapshot(engine: DeepSpeedEngine) -> Snapshot:
    """Collective. Copy this rank's part of what trains and of the optimizer's state, to be gathered and written later.

    The checkpoint that is made from it holds what `gather_adapter` would give now.
    """
    views = _views(engine)
    copies = [_copy_to_host(group) for group in views.groups] if _has_room(views.whole_bytes) else None
    return Snapshot(views.contents, zero.counters(engine), _small_state(engine), views.groups, copies)
