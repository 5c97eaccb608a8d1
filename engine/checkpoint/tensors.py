"""`save` and `load`: an engine's weights and optimizer state, by parameter name, in anyone's loop."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine import distributed, files, state, zero
from engine.checkpoint import store, user_state, writing
from engine.checkpoint.user_state import Serialized
from engine.errors import UserError
from engine.state.contents import own_buffers

from deepspeed import DeepSpeedEngine
from safetensors import safe_open
from safetensors.torch import load_file

_RESERVED = ("optimizer", "engine", "own", "sha256", "shadowed_notes", "beside_in_masters")  # keys of the manifest


def _refuse_a_foreign_folder(path: Path) -> None:
    if path.exists() and not (path / store.MANIFEST).exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} is not a checkpoint, and saving would replace it: name a new folder")


def save(engine: DeepSpeedEngine, path: str | Path, **notes: object) -> None:
    """Collective. Write a checkpoint in place of any that is at `path`, and return once it is on disk.

    `load` gives `notes` back as rank 0 had them: a step, say, or tensors of your own.
    """
    world = distributed.current()
    world.on_main(lambda: _refuse_a_foreign_folder(Path(path)))
    serialized = Serialized()
    plain = {}
    for name, value in notes.items():
        if user_state.holds_tensors(value) or name in _RESERVED:
            serialized.add(name, value)
            continue
        plain[name] = value  # for people and programs that read the manifest
        with suppress(UserError):  # what can't be serialised, such as a path, comes back as text
            serialized.add(name, value)  # JSON alone would change tuples, numpy's numbers and keys that are not text
    writing.write(state.snapshot(engine), Path(path), plain, serialized, world)


def read_user_state(path: Path, manifest: Mapping[str, Any]) -> Serialized:
    """The user's state in a checkpoint that has been verified. Not collective."""
    tensors = load_file(path / store.STATE) if store.STATE in manifest["files"] else {}
    return Serialized(manifest.get("own", {}), tensors)


def _check_optimizer(engine: DeepSpeedEngine, path: Path, manifest: Mapping[str, Any]) -> None:
    saved = manifest["optimizer"]["kind"]
    live = zero.optimizer_kind(engine)
    if saved != live:
        raise UserError(f"{path} holds the state of {saved}, not of {live}: start a new run from it with --init-from")


def _restore_small_state(engine: DeepSpeedEngine, small: Mapping[str, Any], optimizer: bool) -> None:
    for name, buffer in own_buffers(engine.module).items():
        if name in small.get("buffers", {}):
            buffer.copy_(small["buffers"][name])
    if optimizer and engine.lr_scheduler is not None and "scheduler" in small:
        engine.lr_scheduler.load_state_dict(small["scheduler"]["state"])
        for group, settings in zip(engine.optimizer.param_groups, small["scheduler"]["groups"], strict=True):
            group.update(settings)


def load_beside(engine: DeepSpeedEngine, path: Path) -> list[str]:
    """Collective. Fill in what trained beside a checkpoint's adapter. Returns the names that this model lacks."""
    world = distributed.current()
    handles: dict[str, safe_open] = {}

    def open_files() -> dict[str, list[int]]:
        names = [f"master/{name}" for name in store.trained_beside(path)]
        handles.update(store.open_tensors(path, store.OPTIMIZER_FILES) if names else {})
        return {name: handles[name].get_slice(name).get_shape() for name in names if name in handles}

    shapes = world.on_main(open_files)
    shards = {name: shard for name, shard in zero.master_shards(engine).items() if name in shapes}
    if shards:
        state.check_fit(path, {name: shapes[name] for name in shards}, {n: s.shape for n, s in shards.items()})
        state.scatter(shards, lambda name: handles[name].get_tensor(name))
        zero.publish_masters(engine)
    return [name.removeprefix("master/") for name in shapes if name not in shards]


def load(engine: DeepSpeedEngine, path: str | Path, optimizer: bool = True, missing_ok: bool = False) -> dict[str, Any]:
    """Collective. Restore the weights on any layout, and return the manifest with the notes that were saved.

    Unless `optimizer` is false, its state, the engine's scheduler and `global_steps` come back too. With `missing_ok`,
    there being no checkpoint yet gives {}. Only rank 0 reads the folder.
    """
    world = distributed.current()
    folder = Path(path)
    world.on_main(lambda: files.put_back(folder))
    if missing_ok and not world.on_main(folder.exists):
        return {}
    manifest = world.on_main(lambda: store.verify(folder))
    notes = manifest.pop("shadowed_notes", {})
    handles: dict[str, safe_open] = {}

    def open_files() -> dict[str, list[int]]:
        handles.update(store.open_tensors(folder, store.OPTIMIZER_FILES))
        return {name: handle.get_slice(name).get_shape() for name, handle in handles.items()}

    shapes = world.on_main(open_files)
    shards = zero.master_shards(engine)
    saved_masters = {name: shape for name, shape in shapes.items() if name.startswith("master/")}
    state.check_fit(folder, saved_masters, {name: shard.shape for name, shard in shards.items()})
    has_state = len(shapes) > len(saved_masters)
    if optimizer and has_state:
        _check_optimizer(engine, folder, manifest)
    if optimizer and (has_state or engine.global_steps):  # else neither optimizer has any state yet
        shards |= zero.blank_state(engine, shapes)
    for bucket in state.buckets(shards):
        state.scatter(bucket, lambda name: handles[name].get_tensor(name))
    zero.publish_masters(engine)
    if optimizer:
        zero.set_counters(engine, manifest)
    serialized = world.on_main(lambda: read_user_state(folder, manifest))
    notes |= {name: serialized.get(name, engine.device) for name in serialized.tree}
    _restore_small_state(engine, notes.pop(user_state.ENGINE, {}), optimizer)
    return manifest | notes
