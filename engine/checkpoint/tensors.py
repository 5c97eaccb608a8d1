"""An engine's weights and optimizer state, into a checkpoint and out of one, by parameter name."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from engine import distributed, files, state, zero
from engine.checkpoint import store
from engine.errors import UserError

from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

Extras = Callable[[Path], Any]  # writes more files into a checkpoint
Files = Iterable[tuple[str, dict[str, Tensor]]]


def shipped(engine: Any) -> Any:
    """The PEFT or transformers model inside the engine."""
    for module in engine.module.modules():
        if isinstance(module, PeftModel | PreTrainedModel):
            return module
    raise UserError("a checkpoint needs a PEFT or transformers model inside the engine")


def _stream(stem: str, shards: Mapping[str, zero.Shard], index: dict[str, str]) -> Iterator[tuple[str, Any]]:
    parts = list(state.buckets(shards))
    for at, bucket in enumerate(parts, 1):
        name = f"{stem}-{at:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else f"{stem}.safetensors"
        index.update(dict.fromkeys(bucket, name))
        distributed.start().gather(None)  # wait for rank 0's disk here, where no timeout runs
        yield name, state.gather(bucket)


def snapshot(engine: Any, path: Path, manifest: Mapping[str, Any], extras: Extras | None = None) -> Callable[[], None]:
    """Collective. Take the state out of the engine, and return what is left for rank 0 to do, on any thread.

    An adapter is copied, and all its writing is left. A full model is written here, one bucket at a time.
    """
    model, counters = shipped(engine), zero.counters(engine)
    # Before the first update the moments are all zero, and are left out.
    optimizer = zero.optimizer_shards(engine, zero.KINDS if counters["adam_step"] else zero.KINDS[:1])
    manifest = copy.deepcopy({**manifest, **counters})
    index: dict[str, str] = {}

    def write(contents: Files, configs: Iterable[Any]) -> None:
        with store.staged(path) as stage:
            for name, tensors in contents:
                store.write_tensors(stage / name, tensors)
            if len(set(index.values())) > 1:
                listing = {"metadata": {}, "weight_map": index}
                (stage / "model.safetensors.index.json").write_text(files.to_json(listing))
            for config in configs:
                config.save_pretrained(stage)
            if extras:
                extras(stage)
            store.seal(stage, manifest)

    if isinstance(model, PeftModel):
        config = copy.copy(model.active_peft_config)
        config.inference_mode = True
        copies = [(store.ADAPTER, state.gather_adapter(model)), ("optimizer.safetensors", state.gather(optimizer))]
        return lambda: write(copies, [config])

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    streams = _stream("model", state.model_shards(model), index), _stream("optimizer", optimizer, {})
    contents = (entry for stream in streams for entry in stream)
    if engine.global_rank == 0:
        write(contents, [config, model.generation_config] if model.can_generate() else [config])
    for _ in contents:  # the other ranks' side of the collectives
        pass
    return lambda: None


def save(engine: Any, path: str | Path, **notes: Any) -> None:
    """Collective. Write a checkpoint, with `notes` (a step, say) in its manifest, and return once it is on disk."""
    distributed.start().on_main(snapshot(engine, Path(path), notes))


def load(engine: Any, path: str | Path, optimizer: bool = True) -> dict[str, Any]:
    """Collective. Restore the weights, and the optimizer unless told not to, on any layout. Returns the manifest.

    Only rank 0 reads the folder.
    """
    world, folder = distributed.start(), Path(path)
    manifest = world.on_main(lambda: store.verify(folder))
    with_moments = optimizer and manifest["adam_step"] > 0
    shards = zero.optimizer_shards(engine, zero.KINDS if with_moments else zero.KINDS[:1])
    handles: dict[str, Any] = {}

    def open_and_check() -> None:
        handles.update(store.open_tensors(folder, "optimizer*.safetensors"))
        found = {n: h.get_slice(n).get_shape() for n, h in handles.items() if with_moments or n.startswith("master/")}
        state.check_fit(folder, found, {name: shard.shape for name, shard in shards.items()})

    world.on_main(open_and_check)
    for bucket in state.buckets(shards):
        world.gather(None)
        state.scatter(bucket, lambda name: handles[name].get_tensor(name))
    zero.publish_masters(engine)
    if optimizer:
        zero.set_counters(engine, manifest)
        for moment in () if with_moments else zero.optimizer_shards(engine, zero.KINDS[1:]).values():
            moment.local.zero_()
    return manifest
