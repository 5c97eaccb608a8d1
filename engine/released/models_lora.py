"""What `engine.lora` had."""

from engine.config.model import Lora
from engine.config.model import adapter_flags as settings

__all__ = ["Lora", "settings"]
