"""Whole tensors out of a sharded model, and back. Everything here is collective."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest.mock import patch

from engine import zero
from engine.errors import UserError
from engine.zero import Shard

import torch
import torch.distributed as dist
from peft import get_peft_model_state_dict
from torch import Tensor, nn

BUCKET_BYTES = 1 << 29  # the most that one collective moves, unless a single tensor is larger
_PLACES: weakref.WeakKeyDictionary[nn.Module, tuple[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _wire() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if "nccl" in dist.get_backend() else torch.device("cpu")


def buckets(shards: Mapping[str, Shard]) -> Iterator[dict[str, Shard]]:
    bucket: dict[str, Shard] = {}
    held = 0
    for name, shard in shards.items():
        size = shard.shape.numel() * shard.local.element_size()
        if bucket and held + size > BUCKET_BYTES:
            yield bucket
            bucket, held = {}, 0
        bucket[name], held = shard, held + size
    yield bucket


def _assemble(shards: list[Shard]) -> list[Tensor]:
    """One collective: each rank sends its parts to rank 0, which lays them side by side."""
    sizes = list(zip(*(shard.sizes or () for shard in shards), strict=True))  # by rank, then tensor
    own = [shard.local for shard in shards]
    if _rank():
        sent = torch.cat(own).to(_wire())
        dist.all_to_all_single(sent.new_empty(0), sent, [0] * len(sizes), [len(sent)] + [0] * (len(sizes) - 1))
        return []
    arriving = [0, *map(sum, sizes[1:])]
    received = own[0].new_empty(sum(arriving), device=_wire())
    dist.all_to_all_single(received, received.new_empty(0), arriving, [0] * len(sizes))
    parts = own + list(
        received.to(own[0].device).split([size for row in sizes[1:] for size in row]) if sizes[1:] else ()
    )
    flat = torch.cat([part for at in range(len(shards)) for part in parts[at :: len(shards)]]).cpu()
    return [t.view(s.shape) for t, s in zip(flat.split([s.shape.numel() for s in shards]), shards, strict=True)]


def gather(shards: Mapping[str, Shard]) -> dict[str, Tensor]:
    """Whole copies in host memory on rank 0, and {} elsewhere. One collective for each bucket and dtype."""
    tensors, main = {}, _rank() == 0
    for bucket in buckets(shards):
        by_dtype: dict[torch.dtype, list[str]] = {}
        for name, shard in bucket.items():
            if shard.sizes is not None:
                by_dtype.setdefault(shard.local.dtype, []).append(name)
            elif main:
                tensors[name] = shard.local.to("cpu", copy=True).view(shard.shape)
        for names in by_dtype.values():
            tensors.update(zip(names, _assemble([bucket[name] for name in names]), strict=False))
    return {name: tensors[name] for name in shards} if main else {}


def scatter(bucket: Mapping[str, Shard], read: Callable[[str], Tensor]) -> None:
    """Fill one bucket of fp32 shards in place with the tensors that `read` gives on rank 0."""
    sizes = [shard.shape.numel() for shard in bucket.values()]
    flat = torch.empty(sum(sizes), dtype=torch.float32, device=_wire())
    if _rank() == 0:
        torch.cat([read(name).reshape(-1).to(flat) for name in bucket], out=flat)
    dist.broadcast(flat, 0)
    for shard, tensor in zip(bucket.values(), flat.split(sizes), strict=True):
        start = sum(shard.sizes[: _rank()]) if shard.sizes else 0
        shard.local.copy_(tensor[start : start + len(shard.local)])


def check_fit(where: Any, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Both map names to shapes. Refuse any difference, by name."""
    problems = [f"missing key {name}" for name in wanted if name not in found]
    problems += [f"unexpected key {name}" for name in found if name not in wanted]
    for name in (name for name in wanted if name in found and tuple(found[name]) != tuple(wanted[name])):
        problems.append(f"{name} has shape {tuple(found[name])}, not {tuple(wanted[name])}")
    if problems:
        shown = problems if len(problems) <= 6 else [*problems[:3], f"{len(problems) - 6} more", *problems[-3:]]
        raise UserError(f"{where} does not fit the model: {'; '.join(shown)}")


def adapter_parameters(model: Any) -> dict[str, Any]:
    """The live tensors of the active adapter, under the keys of PEFT's own file. Not collective."""
    # Walking the model and choosing the keys take longer than the gather, so that is done once for a set of adapters.
    signature = (model.active_adapter, [(name, id(config)) for name, config in model.peft_config.items()])
    if _PLACES.get(model, (None,))[0] != signature:
        named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        stand_ins = {name: torch.zeros(1) for name, _ in named}
        paths = {id(stand_in): name.rpartition(".") for name, stand_in in stand_ins.items()}
        with patch.object(model, "get_prompt_embedding_to_save", lambda _: torch.zeros(1)):  # would run the model
            chosen = get_peft_model_state_dict(model, stand_ins, model.active_adapter, save_embedding_layers=False)
        chosen.pop("prompt_embeddings", None)
        _PLACES[model] = (
            signature,
            {k: (model.get_submodule(paths[id(t)][0]), paths[id(t)][2]) for k, t in chosen.items()},
        )
    return {key: getattr(owner, name) for key, (owner, name) in _PLACES[model][1].items()}


def gather_adapter(peft_model: Any) -> dict[str, Tensor]:
    """On rank 0, the keys and values of PEFT's own adapter file; elsewhere {}. Frozen base weights are not touched."""
    live = adapter_parameters(peft_model)
    encoder = None
    if peft_model.active_peft_config.is_prompt_learning:
        if peft_model.active_peft_config.peft_type != "PROMPT_TUNING":
            raise UserError(f"{peft_model.active_peft_config.peft_type.value} adapters can't be gathered")
        encoder = peft_model.prompt_encoder[peft_model.active_adapter]
        parts = dict(encoder.named_parameters())
        live |= parts
    shards = zero.weight_shards(live)
    if empty := [key for key, shard in shards.items() if not shard.shape.numel()]:
        raise UserError(f"{empty[0]} is empty: it was copied while partitioned, and an empty tensor is never saved")
    tensors = gather(shards)
    if encoder is not None and tensors:
        fold = getattr(encoder, "fold", lambda parts: parts["embedding.weight"])
        tensors["prompt_embeddings"] = fold({name: tensors.pop(name) for name in parts})
    return tensors


def model_shards(model: nn.Module) -> dict[str, Shard]:
    """All that `from_pretrained` needs of a model. A tied weight appears once, under the name that it is tied to."""
    followers, unique = getattr(model, "all_tied_weights_keys", {}), {}  # type: ignore[var-annotated]
    for name, tensor in sorted(model.state_dict(keep_vars=True).items(), key=lambda item: item[0] in followers):
        unique.setdefault(id(tensor), (name, tensor))
    return zero.weight_shards(dict(unique.values()))
