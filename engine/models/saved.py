"""Opening a checkpoint, an export or a stock model for inference. Scoring, prediction and export all begin here."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from engine import distributed, log
from engine.checkpoint import store
from engine.checkpoint.identity import mismatch
from engine.config import choose_precision
from engine.models import adapters, card, lora, on_disk, quantize
from engine.models.loading import Inference
from engine.models.source import Source, fetch

import torch
from torch import nn
from transformers import PreTrainedModel

ConfigT = TypeVar("ConfigT", bound=Inference, covariant=True)

_GPU_TOKENS = 32768


@dataclass(frozen=True)
class SavedModel(Generic[ConfigT]):
    """All that is known of a model before its weights are loaded."""

    folder: Path  # or the name on the hub
    cfg: ConfigT
    source: Source  # an adapter's base model, or else the model itself
    adapter: adapters.Adapter | None
    world: distributed.World
    trained_with: dict[str, Any]  # the settings of the run that wrote it; {} for anyone else's

    @property
    def generates(self) -> bool:
        """Whether it is a causal LM, or a bare decoder that its adapter was trained on as one."""
        as_trained = self.adapter is not None and self.adapter.config.task_type == "CAUSAL_LM"
        return self.source.is_causal_lm or (as_trained and not self.source.has_classifier)

    def token_budget(self, on_cpu: int = 2048) -> int:
        """The tokens of a forward call: `--micro-tokens`, or what suits the device."""
        return self.cfg.micro_tokens or (_GPU_TOKENS if self.world.device.type == "cuda" else on_cpu)

    def load(self, load_base: Callable[[Source], PreTrainedModel], for_export: bool = False) -> nn.Module:
        """What `load_base` gives, with the adapter in place, frozen and on the device.

        With `for_export`, weights that would not fit in the host's memory are mapped from disk.
        """
        with on_disk.in_fp32(self.source, self.cfg.quantize) if for_export else nullcontext(self.source) as source:
            model: nn.Module = load_base(source)
        if self.adapter:
            model = lora.attach_saved(model, self.cfg, self.adapter)
        return quantize.move(model, self.world.device).requires_grad_(False).eval()


def open_checkpoint(
    path: str | Path,
    config_class: type[ConfigT],
    world: distributed.World | None = None,
    base: str | None = None,
    **settings: Any,
) -> SavedModel[ConfigT]:
    """Collective. Fetch the model's files, and refuse a model that would not give the results that were evaluated.

    `settings` are fields of `config_class`, where None is the default. `base` is where an adapter's base model is now.
    """
    world = world or distributed.alone("cuda" if torch.cuda.is_available() else "cpu")
    folder = Path(path)
    base_model, adapter = adapters.base_and_adapter(path, base)
    given = {name: value for name, value in settings.items() if value is not None}
    cfg = config_class(model=base_model, **(adapters.base_settings(path, base) | given))
    cfg = replace(cfg, precision=choose_precision(cfg.precision, world.device))
    source = fetch(cfg, world, folder if adapter else None)

    manifest = store.trained_with(folder)
    if change := adapters.base_change(folder, source):
        mismatch(change, "name the right one with --base", cfg.allow_mismatch)
    if beside := store.trained_beside(folder):
        problem = f"{card.listing(beside)} trained beside the model of {folder}, and only your own code can apply that"
        mismatch(problem, "load it as its recipe does", cfg.allow_mismatch)
    if manifest.get("step") == 0:
        log.warn(
            f"{folder} is from before its run's first update. It stays `best` while no evaluation beats the start; "
            "`last` has the newest weights"
        )
    return SavedModel(folder, cfg, source, adapter, world, manifest.get("settings", {}))
