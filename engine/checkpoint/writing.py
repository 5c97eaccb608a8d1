"""From the ranks' snapshots to one checkpoint. It needs no engine, so it can run on a thread while training goes on.

An adapter goes to rank 0 and into one file. Anything larger is cut into parcels of whole parameters, and every rank
that sees the folder assembles, writes and hashes its own parcels.
"""

import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from engine import files
from engine.checkpoint import store
from engine.checkpoint.own import ENGINE, Packed
from engine.distributed import World
from engine.state import Snapshot, adapter, shards
from engine.state.contents import Contents, Weight
from engine.zero import Shard

from torch import Tensor

LEAST_PARCEL_BYTES = 1 << 24  # below this a state is not worth sharing out
Parcel = dict[str, Shard]
SideFiles = Callable[[Path], object]  # writes small files into a folder


def collect(side_files: Iterable[SideFiles]) -> dict[str, bytes]:
    """Run the writers now, so that they see this step's state and not a later one's."""
    with tempfile.TemporaryDirectory() as scratch:
        for write_files in side_files:
            write_files(Path(scratch))
        written = (path for path in Path(scratch).rglob("*") if path.is_file())
        return {str(path.relative_to(scratch)): path.read_bytes() for path in written}


def _parcels(snapshot: Snapshot, writers: int) -> list[Parcel]:
    everything = snapshot.shards()
    if snapshot.contents.is_adapter:
        return [everything]
    by_parameter: dict[str, Parcel] = {"": {}}  # what trains beside a model stays together, under ""
    together = snapshot.contents.beside if snapshot.contents.shipped else {}
    for name, shard in everything.items():
        parameter = name.partition("/")[2]
        by_parameter.setdefault("" if parameter in together else parameter, {})[name] = shard
    sizes = [sum(map(shards.whole_bytes, own.values())) for own in by_parameter.values()]
    limit = min(shards.BUCKET_BYTES, max(LEAST_PARCEL_BYTES, sum(sizes) / writers))
    parcels: list[Parcel] = [{}]
    held = 0
    for own, size in zip(by_parameter.values(), sizes, strict=True):
        if held >= limit:
            parcels.append({})
            held = 0
        parcels[-1] |= own
        held += size
    return parcels


def _weights(wanted: Mapping[str, Weight], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    present = {key: weight for key, weight in wanted.items() if weight.source in tensors}
    return {key: tensors[weight.source].to(weight.dtype, copy=True) for key, weight in present.items()}


def _files(contents: Contents, tensors: dict[str, Tensor], ending: str) -> dict[str, dict[str, Tensor]]:
    """The files that one parcel's whole tensors make."""
    shipped = _weights(contents.shipped, tensors)
    beside = _weights(contents.beside, tensors)
    if contents.is_adapter:
        weights = {store.ADAPTER: adapter.adapter_file(contents.prompt_encoder, shipped), store.BESIDE: beside}
    elif contents.shipped:
        weights = {f"model{ending}": shipped, store.BESIDE: beside}
    else:
        weights = {f"weights{ending}": beside}
    optimizer = {name: tensor for name, tensor in tensors.items() if name not in contents.frozen}
    return {name: content for name, content in (weights | {f"optimizer{ending}": optimizer}).items() if content}


def _ending(number: int, count: int) -> str:
    return f"-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else ".safetensors"


def _writers(stage: Path, world: World) -> list[int]:
    """Collective. The ranks that see rank 0's folder."""

    def leave_a_mark() -> Path:
        mark = stage / uuid.uuid4().hex
        mark.touch()
        return mark

    mark = world.on_main(leave_a_mark)
    sees_it = world.gather(mark.exists())
    world.on_main(mark.unlink)
    return [rank for rank in range(world.size) if sees_it[rank]]


def _write_round(
    contents: Contents, parcels: Mapping[int, Parcel], ending: str, stage: Path, path: Path, world: World
) -> dict[str, Any]:
    """Collective. Each rank in `parcels` gets its own and writes it. Returns the manifest's entries for those files."""
    tensors = shards.gather(parcels[0], world) if contents.is_adapter else shards.deliver(parcels, world)

    def write_own() -> dict[str, Any]:
        entries = {}
        with files.disk_errors(path):
            for name, content in _files(contents, tensors, ending).items():
                # A model's own buffers may be infinite. What has trained is checked in the optimizer's file.
                store.write_tensors(stage / name, content, must_be_finite=not name.startswith("model"))
                files.sync(stage / name)
                entries[name] = store.entry(stage / name)
        return entries

    return world.each(write_own, world.rank in parcels) or {}


def _write_index(contents: Contents, parcels: list[Parcel], stage: Path) -> None:
    """Tells `from_pretrained` which file has each tensor."""
    numbers = {name: number for number, parcel in enumerate(parcels) for name in parcel}
    places = {key: "model" + _ending(numbers[weight.source], len(parcels)) for key, weight in contents.shipped.items()}
    (stage / "model.safetensors.index.json").write_text(files.to_json({"metadata": {}, "weight_map": places}))


def write(
    snapshot: Snapshot,
    path: Path,
    notes: Mapping[str, Any],
    own: Packed,
    world: World,
    side_files: Mapping[str, bytes] | None = None,
) -> None:
    """Collective. Write a checkpoint, whole or not at all. Rank 0's `notes`, `own` and `side_files` go into it."""
    contents = snapshot.contents
    packed = Packed(dict(own.tree), dict(own.tensors))
    packed.add(ENGINE, snapshot.small)
    with ExitStack() as staging:
        stage = world.on_main(lambda: staging.enter_context(store.replacing(path)))
        writers = [0] if contents.is_adapter else _writers(stage, world)
        parcels = _parcels(snapshot, len(writers))
        entries: dict[str, Any] = {}
        for first in range(0, len(parcels), len(writers)):
            dealt = dict(zip(writers, parcels[first:], strict=False))
            number = first + writers.index(world.rank) if world.rank in dealt else first
            entries |= _write_round(contents, dealt, _ending(number, len(parcels)), stage, path, world)
        all_entries = {name: entry for theirs in world.gather(entries) for name, entry in theirs.items()}

        def commit() -> None:
            with files.disk_errors(path):
                for name, content in (side_files or {}).items():
                    (stage / name).parent.mkdir(parents=True, exist_ok=True)
                    (stage / name).write_bytes(content)
                if len(parcels) > 1 and contents.shipped:
                    _write_index(contents, parcels, stage)
                for config in contents.configs:
                    config.save_pretrained(stage)
                if packed.tensors:
                    store.write_tensors(stage / store.STATE, packed.tensors, must_be_finite=False)
                store.seal(stage, {**notes, **snapshot.counters, "own": packed.tree}, all_entries)
            staging.close()

        world.on_main(commit)
