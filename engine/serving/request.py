"""What `zeroloop predict` is asked."""

from dataclasses import dataclass
from typing import Any, Literal

from engine.config import POSITIVE, Reading, flag


@dataclass(frozen=True, kw_only=True)
class Request(Reading):
    """The command's flags, whose help is in `engine.cli.commands`."""

    checkpoint: str
    data: tuple[str, ...]
    base: str | None = None
    task: str | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_tokens: int | None = flag(None, "", POSITIVE)
    max_new_tokens: int | None = flag(None, "", POSITIVE)
    parse_special_tokens: bool | None = None
    embed_as: Literal["query", "document"] | None = None
    image_root: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    allow_mismatch: bool = False

    @property
    def loading(self) -> dict[str, Any]:
        """The flags that every way to load a model takes."""
        names = ("base", "precision", "micro_tokens", "trust_remote_code", "allow_pickle", "allow_mismatch")
        return {name: getattr(self, name) for name in names}
