"""Adapters on disk, ours or anyone's: reading one, and finding the base model that it was trained on."""

from pathlib import Path
from typing import NamedTuple

from engine.checkpoint import store
from engine.config.model import base_settings as base_settings
from engine.config.model import read_peft_config
from engine.distributed import World
from engine.errors import UserError
from engine.models.source import Source

import peft
from safetensors.torch import load_file
from torch import Tensor

_CONFIG = "adapter_config.json"


class Adapter(NamedTuple):
    """What an adapter's folder holds."""

    config: peft.PeftConfig
    tensors: dict[str, Tensor]


def _verify_if_ours(folder: Path) -> None:
    if (folder / store.MANIFEST).exists():
        store.verify(folder)


def read_adapter(folder: Path) -> Adapter:
    """The PEFT adapter in `folder`. A damaged one is refused."""
    if not (folder / store.ADAPTER).is_file() or not (folder / _CONFIG).is_file():
        raise UserError(f"{folder} is no adapter: it needs {_CONFIG} and {store.ADAPTER}")
    _verify_if_ours(folder)
    store.open_tensors(folder, store.ADAPTER)  # a clear error for a file that is cut short
    return Adapter(read_peft_config(folder), load_file(folder / store.ADAPTER))


def starting_adapter_of(
    init_from: str | None, newest: Path | None, world: World, source: Source | None = None
) -> Adapter | None:
    """Collective. The adapter that a run builds its model from, or None where it makes a new one.

    A new run starts from `init_from`. One that resumes takes the adapter of its `newest` checkpoint, and so keeps
    its targets whatever has become of `init_from` or of the defaults. `source` is the run's base model, which
    `Checkpoints` has already checked against that of `init_from`.
    """

    def read() -> Adapter | None:
        if init_from:
            return read_adapter(newest or Path(init_from))
        if newest and (newest / _CONFIG).is_file() and not read_peft_config(newest).is_prompt_learning:
            return read_adapter(newest)
        return None

    return world.on_main(read)


def refuse_run_folder(folder: Path) -> None:
    """A run has several checkpoints, and which of them is meant is the user's to say."""
    for name in ("best", "last"):
        if (folder / name).is_dir():
            raise UserError(f"{folder} is a run folder: name one of its checkpoints, such as {folder / name}")
        if len(folder.parts) > 1 and not folder.exists() and (folder.parent / name).is_dir():
            raise UserError(f"{folder} is no checkpoint of that run: name one such as {folder.parent / name}")


def base_and_adapter(model: str | Path, base: str | None = None) -> tuple[str, Adapter | None]:
    """For an adapter's folder, its base model (now at `base`, if that is given) and itself. Else the model itself."""
    folder = Path(model)
    if (folder / _CONFIG).exists():
        adapter = read_adapter(folder)
        base = base or adapter.config.base_model_name_or_path
        if not base:
            raise UserError(f"{model} does not name its base model: say where that is with --base")
        if Path(base).is_absolute() and not Path(base).is_dir():
            raise UserError(f"the base model of {model} is not at {base}: say where it is with --base")
        return base, adapter
    if base:
        raise UserError(f"--base is for an adapter, and {model} is none")
    refuse_run_folder(folder)
    _verify_if_ours(folder)
    return str(model), None


def base_change(checkpoint: str | Path, source: Source) -> str | None:
    """A message if an adapter of ours was trained on another base model than this."""
    folder = Path(checkpoint)
    if not (folder / store.ADAPTER).exists():
        return None
    trained_on = store.trained_with(folder).get("fingerprints", {}).get("base model")
    if trained_on in (None, source.fingerprint):
        return None
    return f"{source.name} differs from the base model that {checkpoint} was trained on"
