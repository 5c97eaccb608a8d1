"""Moving shards between ranks. Parts travel on a host-side group, since whole tensors are wanted in host memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from engine import distributed
from engine.distributed import World
from engine.errors import UserError
from engine.zero import Shard

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = 1 << 29  # the most that one collective brings to a rank, unless a single tensor is larger


def whole_bytes(shard: Shard) -> int:
    """The size of the tensor that this is a part of."""
    return shard.shape.numel() * shard.local.element_size()


def buckets(shards: Mapping[str, Shard]) -> Iterator[dict[str, Shard]]:
    """The shards in order, in buckets whose full tensors total at most `BUCKET_BYTES`."""
    bucket: dict[str, Shard] = {}
    held = 0
    for name, shard in shards.items():
        size = whole_bytes(shard)
        if bucket and held + size > BUCKET_BYTES:
            yield bucket
            bucket = {}
            held = 0
        bucket[name] = shard
        held += size
    yield bucket


def _exchange(wanted: Mapping[int, Mapping[str, Shard]], dtype: torch.dtype, world: World) -> dict[str, Tensor]:
    """One collective, for sharded tensors of one dtype and device. A rank's own parts are not sent."""
    nothing = torch.empty(0, dtype=dtype)
    mine = wanted.get(world.rank, {})
    sizes_by_rank = list(zip(*(shard.sizes or () for shard in mine.values()), strict=True)) or [()] * world.size
    outgoing = [list(wanted.get(rank, {}).values()) if rank != world.rank else [] for rank in range(world.size)]
    sending = [sum(len(shard.local) for shard in shards) for shards in outgoing]
    arriving = [sum(sizes) if rank != world.rank else 0 for rank, sizes in enumerate(sizes_by_rank)]
    received = torch.empty(sum(arriving), dtype=dtype)
    if world.size > 1:
        parts = [shard.local for shards in outgoing for shard in shards]
        sent = torch.cat(parts).cpu() if parts else nothing
        dist.all_to_all_single(received, sent, arriving, sending, group=world.control)
    if not mine:
        return {}
    own: Sequence[Tensor] = [shard.local for shard in mine.values()]
    if not all(part.is_cpu for part in own):
        own = torch.cat(list(own)).cpu().split(sizes_by_rank[world.rank])
    parts_by_rank = [
        own if rank == world.rank else block.split(sizes_by_rank[rank])
        for rank, block in enumerate(received.split(arriving))
    ]
    flat = torch.cat([part for parts in zip(*parts_by_rank, strict=True) for part in parts])
    wholes = flat.split([shard.shape.numel() for shard in mine.values()])
    return {name: whole.view(shard.shape) for (name, shard), whole in zip(mine.items(), wholes, strict=True)}


def deliver(wanted: Mapping[int, Mapping[str, Shard]], world: World) -> dict[str, Tensor]:
    """Collective. `wanted` says which tensors each rank is to get; returns whole copies of this rank's."""
    tensors = {}
    by_dtype: dict[tuple[torch.dtype, bool], dict[int, dict[str, Shard]]] = defaultdict(lambda: defaultdict(dict))
    for rank, shards in wanted.items():
        for name, shard in shards.items():
            if shard.sizes is not None:
                by_dtype[shard.local.dtype, shard.local.is_cpu][rank][name] = shard
            elif rank == world.rank:
                tensors[name] = shard.local.to("cpu", copy=True).view(shard.shape)
    for (dtype, _), sharded in by_dtype.items():
        tensors |= _exchange(sharded, dtype, world)
    return {name: tensors[name] for name in wanted.get(world.rank, {})}


def gather(shards: Mapping[str, Shard], world: World | None = None) -> dict[str, Tensor]:
    """Collective. Whole copies in host memory on rank 0, and {} elsewhere. One collective for each bucket and dtype."""
    world = world or distributed.current()
    tensors: dict[str, Tensor] = {}
    for bucket in buckets(shards):
        tensors |= deliver({0: bucket}, world)
    return tensors


def scatter(bucket: Mapping[str, Shard], read: Callable[[str], Tensor]) -> None:
    """Collective. Fill one bucket of shards in place with the tensors that `read` gives on rank 0, by way of fp32."""
    world = distributed.current()
    sizes = [shard.shape.numel() for shard in bucket.values()]
    flat = torch.empty(sum(sizes), dtype=torch.float32, device=world.device)

    def read_all() -> None:
        for name, part in zip(bucket, flat.split(sizes), strict=True):
            part.copy_(read(name).reshape(-1))

    world.each(read_all, world.rank == 0)  # the others wait for the disk here, where no timeout runs
    dist.broadcast(flat, 0)
    for shard, tensor in zip(bucket.values(), flat.split(sizes), strict=True):
        start = sum(shard.sizes[: world.rank]) if shard.sizes else 0
        shard.local.copy_(tensor[start : start + len(shard.local)])


def check_fit(where: object, found: Mapping[str, Sequence[int]], wanted: Mapping[str, Sequence[int]]) -> None:
    """Both map names to shapes. Refuse any difference, by name."""
    problems = [f"missing key {name}" for name in wanted if name not in found]
    problems += [f"unexpected key {name}" for name in found if name not in wanted]
    for name, shape in wanted.items():
        if name in found and tuple(found[name]) != tuple(shape):
            problems.append(f"{name} has shape {tuple(found[name])}, not {tuple(shape)}")
    if len(problems) > 6:
        problems = [*problems[:3], f"{len(problems) - 6} more", *problems[-3:]]
    if problems:
        raise UserError(f"{where} does not fit the model: {'; '.join(problems)}")
