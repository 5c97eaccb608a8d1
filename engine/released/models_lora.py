"""What `engine.lora` had."""

from typing import Any

from engine.config import Options
from engine.config.model import Lora
from engine.config.model import adapter_flags as settings
from engine.distributed import seed_everything
from engine.models.lora import Adapter, inject, starting_adapter_of

import peft
from transformers import PreTrainedModel

__all__ = ["Lora", "settings", "starting_adapter", "wrap"]


def starting_adapter(run: Any) -> Adapter | None:
    """Collective. The adapter that a `checkpoint.Run` builds its model from."""
    return starting_adapter_of(run.cfg.init_from, run.checkpoint, run.world)


def wrap(model: PreTrainedModel, config: peft.PeftConfig, cfg: Options) -> peft.PeftModel:
    """`get_peft_model`, after seeding the global generators."""
    seed_everything(cfg.seed)
    return inject(model, config, cfg)
