"""Exporting a model that is larger than the host's memory.

Its weights are held in files that are mapped into memory, so the system reads each when it is used and drops it again.
transformers maps a weight's file by itself where the dtype stays. What would change a weight is done here, one at a
time, into a new file. The files lie in the cache folder, and are unlinked as soon as they are mapped.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from engine import files, log
from engine.checkpoint import store
from engine.distributed import host_memory
from engine.errors import UserError
from engine.models import parts
from engine.models.source import Source

import peft
import torch
from torch import Tensor, nn

SHARD_BYTES = 1 << 30
_WEIGHTS = "model*.safetensors"
_BYTES_A_PARAMETER = 8  # the base model and the merged one, in fp32


def is_needed(source: Source) -> bool:
    """Whether the model is too large to be exported in memory."""
    return source.parameters * _BYTES_A_PARAMETER > host_memory()


@contextmanager
def in_fp32(source: Source, quantize: str | None = None) -> Iterator[Source]:
    """What to load an fp32 model from, within the block: `source`, or for a large model a copy that can be mapped."""
    if not is_needed(source):
        yield source
        return
    stored = store.open_tensors(source.folder, _WEIGHTS)
    if not stored or quantize or getattr(source.config, "quantization_config", None):
        log.warn("pickled or quantised weights are exported in memory, of which this host may have too little")
        yield source
        return
    if any(map(parts.is_expert, stored)):
        log.warn("transformers may join this model's experts in memory, of which this host may have too little")

    cache = files.cache_dir("export")
    room = source.parameters * _BYTES_A_PARAMETER
    if shutil.disk_usage(cache).free < room:
        raise UserError(
            f"this export needs {room / 1e9:.0f} GB free in {cache} while it runs: ZEROLOOP_CACHE names another place"
        )
    log.say(f"the model is too large for this host's memory, so its weights pass through {cache}")
    with files.scratch(cache, "fp32") as scratch:
        with files.disk_errors(cache):
            _copy_in_fp32(source.folder, scratch)
        yield replace(source, folder=scratch)


def _copy_in_fp32(folder: Path, target: Path) -> None:
    """Write the weights anew, a shard at a time, and link to all other files."""
    stored = store.open_tensors(folder, _WEIGHTS)
    shards: list[list[str]] = [[]]
    size = 0
    for name, file in stored.items():
        if size > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += 4 * torch.Size(file.get_slice(name).get_shape()).numel()

    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        path = target / f"model-{number:05}.safetensors"
        store.write_tensors(path, {name: _widened(stored[name].get_tensor(name)) for name in names}, False)
        places |= dict.fromkeys(names, path.name)
    (target / "model.safetensors.index.json").write_text(files.to_json({"metadata": {}, "weight_map": places}))
    for path in folder.iterdir():
        if not path.match(f"{_WEIGHTS}*") and not (target / path.name).exists():
            (target / path.name).symlink_to(path.absolute())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _mapped(tensor: Tensor) -> Tensor:
    """The same values, held by a file."""
    cache = files.cache_dir("export")
    with files.disk_errors(cache), files.scratch(cache, "weight") as scratch:
        path = scratch / "weight"
        path.write_bytes(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        return torch.from_file(str(path), shared=False, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def merge_layers(model: nn.Module) -> None:
    """Merge LoRA into the linear layers, one at a time. The head, which may be tied, is left to `export.merge`."""
    head = parts.base(model).get_output_embeddings()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear) and layer is not head:
            weight = layer.get_base_layer().weight
            weight.data = weight.data.clone()  # a mapped page that is written to stays in memory
            layer.merge()
            weight = layer.get_base_layer().weight
            weight.data = _mapped(weight.data)


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Give the matrices this dtype, one at a time."""
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point() and weight.dtype != dtype:
            weight.data = _mapped(weight.data.to(dtype))
