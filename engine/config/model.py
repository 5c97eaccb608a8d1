"""The flags that name the model and shape its adapter."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from engine.checkpoint import store
from engine.errors import UserError
from engine.settings import POSITIVE, Settings, dashed, flag

import peft

_TOKENS = (lambda tokens: all(map(str.strip, tokens)), "more than white space")


@dataclass(frozen=True, kw_only=True)
class Model(Settings):
    """Which base model, and how it is loaded."""

    model: str = flag("", "A Hugging Face name or a folder.", path=True)
    revision: str | None = flag(None, "A branch, tag or commit of a hub model. None: its main branch.")
    commit: str | None = flag(None, "What --revision stood for when the run began.", free=True, hidden=True)
    quantize: Literal["nf4", "int8"] | None = flag(None, "Hold the frozen linear layers in 4 or 8 bits (QLoRA).")
    max_length: int | None = flag(None, "Longest sequence in tokens. None: what suits the model.", POSITIVE)
    trust_remote_code: bool = flag(False, "Run the code that comes with a model.", free=True)
    allow_pickle: bool = flag(False, "Load pickled weights.", free=True)
    allow_mismatch: bool = flag(
        False, "Use a model otherwise than it was trained: on another base, or without its head or pooling.", free=True
    )


@dataclass(frozen=True, kw_only=True)
class Lora(Settings):
    """The shape of a new adapter."""

    lora_rank: int = flag(16, "The adapter's rank.", POSITIVE)
    lora_alpha: float | None = flag(None, "Its scale times its rank. None: twice the rank.", POSITIVE)
    lora_targets: tuple[str, ...] = flag((), "Adapt only the linear layers under these names or patterns.")
    lora_bias: Literal["none", "all", "lora_only"] = flag("none", "The biases that train too.")
    lora_dora: bool = flag(False, "Use DoRA.")
    add_tokens: tuple[str, ...] = flag((), "Add these tokens to the tokenizer, and train their rows.", _TOKENS)

    def __post_init__(self) -> None:
        super().__post_init__()
        # A stored --full run holds a rank and an alpha, so those are refused only where they are typed.
        if self._is_full and (self.lora_targets or self.lora_dora or self.lora_bias != "none"):
            raise _no_adapter("the --lora flags")

    @property
    def _is_full(self) -> bool:
        return getattr(self, "full", False)  # a flag of `Training`, which a recipe's config joins with this group

    def resolved(self) -> dict[str, Any]:
        """Adds the alpha that None stands for."""
        return super().resolved() | {"lora_alpha": self.lora_alpha or 2.0 * self.lora_rank}

    def experiment(self) -> str:
        """This run's name within its project."""
        return "full" if self._is_full else f"lora-r{self.lora_rank}"


def _no_adapter(flags: str) -> UserError:
    return UserError(f"--full trains no adapter: leave out {flags}; --hot-modules chooses what trains")


def refuse_beside_full(typed: Iterable[str]) -> None:
    """For a new `--full` run: refuse the typed flags that apply only to an adapter."""
    useless = [dashed(name) for name in typed if name.startswith("lora_") or name == "quantize"]
    if useless:
        raise _no_adapter(" and ".join(sorted(useless)))


def read_peft_config(folder: Path) -> peft.PeftConfig:
    """The config of the adapter in `folder`."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        stored = json.loads((folder / "adapter_config.json").read_bytes())
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{folder / 'adapter_config.json'} is no config of PEFT's: {error}") from None
    # PEFT drops the fields of its later releases. Their defaults are unknown here, but what is off changes nothing.
    unknown = [name for name in stored.keys() - {field.name for field in fields(config)} if stored[name]]
    if unknown and config.peft_type == "LORA":
        raise UserError(f"the adapter in {folder} sets {min(unknown)}, which PEFT {peft.__version__} does not know")
    return config


def trained_tokens(config: peft.PeftConfig) -> list[int]:
    """The tokens whose rows an adapter trains on their own, in any layer."""
    rows = getattr(config, "trainable_token_indices", None) or []
    lists = rows.values() if isinstance(rows, dict) else [rows]
    return list(dict.fromkeys(token for tokens in lists for token in tokens))


def base_settings(checkpoint: str | Path, base: str | None = None) -> dict[str, Any]:
    """The flags that load an adapter's base model as it was in training; {} for what is no adapter.

    With `base`, the user has named other files, of which the stored revision says nothing.
    """
    folder = Path(checkpoint)
    if not (folder / "adapter_config.json").is_file():
        return {}
    config = read_peft_config(folder)
    settings = {"quantize": store.trained_with(folder).get("settings", {}).get("quantize")}
    if base in (None, config.base_model_name_or_path) and not Path(config.base_model_name_or_path or "").is_dir():
        settings["revision"] = config.revision
    return {name: value for name, value in settings.items() if value}


def refuse_other_default(adapter: str, default: str) -> None:
    """An adapter with no fingerprint of its base has only the name, so a recipe's default model must bear that."""
    folder = Path(adapter)
    if not (folder / "adapter_config.json").is_file() or store.trained_with(folder):
        return
    named = read_peft_config(folder).base_model_name_or_path
    if named and named != default:
        raise UserError(f"{adapter} was trained on {named}, and this recipe's model is {default}: give --model")


def adapter_flags(folder: Path) -> dict[str, Any]:
    """The flags that a LoRA adapter decides; {} where the folder holds none."""
    if not (folder / "adapter_config.json").is_file():
        return {}
    config = read_peft_config(folder)
    if not isinstance(config, peft.LoraConfig) or config.peft_type != "LORA":
        return {}
    return {
        "lora_rank": config.r,
        "lora_alpha": config.lora_alpha,
        "lora_bias": config.bias,
        "lora_dora": config.use_dora,
        "lora_targets": (),
    }
