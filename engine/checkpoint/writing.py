"""From the ranks' snapshots to one checkpoint. It needs no engine, so it can run on a thread while training goes on.

An adapter goes to rank 0 and into one file. Anything larger is split into file shards of whole parameters, and
every rank that can see the folder gathers, writes and hashes its own.
"""

import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from engine import files
from engine.checkpoint import store
from engine.checkpoint.user_state import ENGINE, Serialized
from engine.distributed import World
from engine.state import Snapshot, adapter, shards
from engine.state.contents import Contents, Weight
from engine.zero import Shard

from torch import Tensor

MIN_FILE_SHARD_BYTES = 1 << 24  # a smaller state is not worth splitting over the ranks
FileShard = dict[str, Shard]
SideFiles = Callable[[Path], object]  # writes small files into a folder


def collect(side_files: Iterable[SideFiles]) -> dict[str, bytes]:
    """Run the writers now, so that they see this step's state and not a later one's."""
    with tempfile.TemporaryDirectory() as scratch:
        for write_files in side_files:
            write_files(Path(scratch))
        written = (path for path in Path(scratch).rglob("*") if path.is_file())
        return {str(path.relative_to(scratch)): path.read_bytes() for path in written}


def _split_into_files(snapshot: Snapshot, writers: int) -> list[FileShard]:
    everything = snapshot.shards()
    if snapshot.contents.is_adapter:
        return [everything]
    by_parameter: dict[str, FileShard] = {"": {}}  # what trains beside a model stays together, under ""
    together = snapshot.contents.beside if snapshot.contents.shipped else {}
    for name, shard in everything.items():
        parameter = name.partition("/")[2]
        by_parameter.setdefault("" if parameter in together else parameter, {})[name] = shard
    sizes = [sum(map(shards.whole_bytes, own.values())) for own in by_parameter.values()]
    limit = min(shards.BUCKET_BYTES, max(MIN_FILE_SHARD_BYTES, sum(sizes) / writers))
    file_shards: list[FileShard] = [{}]
    filled_bytes = 0
    for own, size in zip(by_parameter.values(), sizes, strict=True):
        if filled_bytes >= limit:
            file_shards.append({})
            filled_bytes = 0
        file_shards[-1] |= own
        filled_bytes += size
    return file_shards


def _weights(wanted: Mapping[str, Weight], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    present = {key: weight for key, weight in wanted.items() if weight.source in tensors}
    return {key: tensors[weight.source].to(weight.dtype, copy=True) for key, weight in present.items()}


def _files(contents: Contents, tensors: dict[str, Tensor], suffix: str) -> dict[str, dict[str, Tensor]]:
    """The files that one file shard's gathered tensors make."""
    shipped = _weights(contents.shipped, tensors)
    beside = _weights(contents.beside, tensors)
    if contents.is_adapter:
        weights = {store.ADAPTER: adapter.adapter_file(contents.prompt_encoder, shipped), store.BESIDE: beside}
    elif contents.shipped:
        weights = {f"model{suffix}": shipped, store.BESIDE: beside}
    else:
        weights = {f"weights{suffix}": beside}
    optimizer = {name: tensor for name, tensor in tensors.items() if name not in contents.frozen}
    return {name: content for name, content in (weights | {f"optimizer{suffix}": optimizer}).items() if content}


def _file_suffix(number: int, count: int) -> str:
    return f"-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else ".safetensors"


def _writers(stage: Path, world: World) -> list[int]:
    """Collective. The ranks that see rank 0's folder."""

    def create_marker() -> Path:
        marker = stage / uuid.uuid4().hex
        marker.touch()
        return marker

    marker = world.on_main(create_marker)
    sees_it = world.gather(marker.exists())
    world.on_main(marker.unlink)
    return [rank for rank in range(world.size) if sees_it[rank]]


def _write_round(
    contents: Contents, file_shards: Mapping[int, FileShard], suffix: str, stage: Path, path: Path, world: World
) -> dict[str, Any]:
    """Collective. Each rank in `file_shards` gathers and writes its own. Returns the files' manifest entries."""
    tensors = shards.gather(file_shards[0], world) if contents.is_adapter else shards.deliver(file_shards, world)

    def write_own() -> dict[str, Any]:
        entries = {}
        with files.disk_errors(path):
            for name, content in _files(contents, tensors, suffix).items():
                # A model's own buffers may be infinite. What has trained is checked in the optimizer's file.
                store.write_tensors(stage / name, content, must_be_finite=not name.startswith("model"))
                files.sync(stage / name)
                entries[name] = store.entry(stage / name)
        return entries

    return world.each(write_own, world.rank in file_shards) or {}


def _write_index(contents: Contents, file_shards: list[FileShard], stage: Path) -> None:
    """Tells `from_pretrained` which file has each tensor."""
    numbers = {name: number for number, file_shard in enumerate(file_shards) for name in file_shard}
    places = {
        key: "model" + _file_suffix(numbers[weight.source], len(file_shards))
        for key, weight in contents.shipped.items()
    }
    (stage / "model.safetensors.index.json").write_text(files.to_json({"metadata": {}, "weight_map": places}))


def write(
    snapshot: Snapshot,
    path: Path,
    notes: Mapping[str, Any],
    user: Serialized,
    world: World,
    side_files: Mapping[str, bytes] | None = None,
) -> None:
    """Collective. Write a checkpoint atomically, with rank 0's `notes`, `user` state and `side_files`."""
    contents = snapshot.contents
    serialized = Serialized(dict(user.tree), dict(user.tensors))
    serialized.add(ENGINE, snapshot.small)
    with ExitStack() as staging:
        stage = world.on_main(lambda: staging.enter_context(store.replacing(path)))
        writers = [0] if contents.is_adapter else _writers(stage, world)
        file_shards = _split_into_files(snapshot, len(writers))
        entries: dict[str, Any] = {}
        for first in range(0, len(file_shards), len(writers)):
            assigned = dict(zip(writers, file_shards[first:], strict=False))
            number = first + writers.index(world.rank) if world.rank in assigned else first
            entries |= _write_round(contents, assigned, _file_suffix(number, len(file_shards)), stage, path, world)
        all_entries = {name: entry for theirs in world.gather(entries) for name, entry in theirs.items()}

        def commit() -> None:
            with files.disk_errors(path):
                for name, content in {**contents.tokenizer_files, **(side_files or {})}.items():
                    (stage / name).parent.mkdir(parents=True, exist_ok=True)
                    (stage / name).write_bytes(content)
                if len(file_shards) > 1 and contents.shipped:
                    _write_index(contents, file_shards, stage)
                for config in contents.configs:
                    config.save_pretrained(stage)
                if serialized.tensors:
                    store.write_tensors(stage / store.STATE, serialized.tensors, must_be_finite=False)
                store.seal(stage, {**notes, **snapshot.counters, "own": serialized.tree}, all_entries)
            staging.close()

        world.on_main(commit)
