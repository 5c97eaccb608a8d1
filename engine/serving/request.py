"""The flags of `zeroloop predict` and for loading a checkpoint. They need no torch, so that --help answers at once."""

from dataclasses import MISSING, dataclass
from typing import Any, Literal

from engine.settings import POSITIVE, Reading, Settings, flag


@dataclass(frozen=True, kw_only=True)
class Loading(Settings):
    """How a checkpoint's base model is found and loaded."""

    base: str | None = flag(None, "Where the adapter's base model is now. None: where it was in training.")
    trust_remote_code: bool = flag(False, "Run the code that comes with the base model.")
    allow_pickle: bool = flag(False, "Load the base model's pickled weights.")
    allow_mismatch: bool = flag(
        False, "Use a model otherwise than it was trained: on another base, or without its head or pooling."
    )


@dataclass(frozen=True, kw_only=True)
class Request(Loading, Reading):
    """What to predict for, and with which model."""

    checkpoint: str = flag(MISSING, "A checkpoint, an export, or a Hugging Face name.", positional=True)
    data: tuple[str, ...] = flag(MISSING, "Rows as in training, which need no labels.", (bool, "given"))
    skip_bad_rows: bool = flag(False, "Write an error in a bad row's place instead of stopping.")
    task: Literal["rerank", "embed", "chat"] | None = flag(None, "For a model whose files do not say what it is for.")
    max_new_tokens: int | None = flag(None, "chat: the longest answer. None: 512.", POSITIVE)
    parse_special_tokens: bool | None = flag(
        None, "chat: read <|im_start|> and the like in the data as tokens. None: as a checkpoint was trained."
    )
    embed_as: Literal["query", "document"] | None = flag(None, "embed: which prompt a row's `text` gets.")
    image_root: str | None = flag(None, "rerank: where pictures' paths start. None: beside the file.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto: bf16 on a GPU that has it.")
    micro_tokens: int | None = flag(None, "Token budget of a forward call; lower it to save memory.", POSITIVE)

    @property
    def loading(self) -> dict[str, Any]:
        """The flags that every way to load a model takes."""
        names = ("base", "precision", "micro_tokens", "trust_remote_code", "allow_pickle", "allow_mismatch")
        return {name: getattr(self, name) for name in names}
