"""The flags that name the model and shape its adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine.config.settings import POSITIVE, Settings, flag
from engine.errors import UserError

import peft


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    model: str = flag("", "A Hugging Face name or a folder.", path=True)
    max_length: int | None = flag(None, "Longest sequence in tokens. None: what suits the model.", POSITIVE)
    trust_remote_code: bool = flag(False, "Run the code that comes with a model.", free=True)
    allow_pickle: bool = flag(False, "Load pickled weights.", free=True)


@dataclass(frozen=True, kw_only=True)
class Lora(Settings):
    lora_rank: int = flag(16, "The adapter's rank.", POSITIVE)
    lora_alpha: float | None = flag(None, "Its scale times its rank. None: twice the rank.", POSITIVE)
    lora_targets: tuple[str, ...] = flag((), "Adapt only the linear layers under these names or patterns.")
    lora_bias: Literal["none", "all", "lora_only"] = flag("none", "The biases that train too.")
    lora_dora: bool = flag(False, "Use DoRA.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if getattr(self, "full", False) and (self.lora_targets or self.lora_dora or self.lora_bias != "none"):
            raise UserError("--full trains no adapter: leave out the --lora flags; --hot-modules chooses what trains")

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"lora_alpha": self.lora_alpha or 2.0 * self.lora_rank}

    def experiment(self) -> str:
        return "full" if getattr(self, "full", False) else f"lora-r{self.lora_rank}"


def read_peft_config(folder: Path) -> Any:
    try:
        return peft.PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{folder / 'adapter_config.json'} is no config of PEFT's: {error}") from None


def adapter_flags(folder: Path) -> dict[str, Any]:
    """The flags that a LoRA adapter decides; {} where the folder holds none."""
    if not (folder / "adapter_config.json").is_file() or (config := read_peft_config(folder)).peft_type != "LORA":
        return {}
    own = {"rank": config.r, "alpha": config.lora_alpha, "bias": config.bias, "dora": config.use_dora, "targets": ()}
    return {f"lora_{name}": value for name, value in own.items()}
