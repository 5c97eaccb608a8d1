"""What `engine.lora` had."""

from typing import Any

from engine.config.model import Lora
from engine.config.model import adapter_flags as settings
from engine.models.lora import Adapter, starting_adapter_of

__all__ = ["Lora", "settings", "starting_adapter"]


def starting_adapter(run: Any) -> Adapter | None:
    """Collective. The adapter that a `checkpoint.Run` builds its model from."""
    return starting_adapter_of(run.cfg.init_from, run.checkpoint, run.world)
