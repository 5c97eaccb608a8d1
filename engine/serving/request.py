"""What `zeroloop predict` is asked, and what each task brings to answer it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from engine import distributed, models
from engine.checkpoint import store
from engine.config import POSITIVE, Options, Reading, choose_precision, flag
from engine.data.index import Builder, Rows
from engine.models import adapters
from engine.models.export import check_checkpoint

import torch

Record = dict[str, Any] | list[Any]  # a row as a file has it: a list where a table has no header
Prediction = dict[str, Any]

_MICRO_TOKENS = {"cuda": 32768, "cpu": 4096}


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
        names = ("precision", "micro_tokens", "trust_remote_code", "allow_pickle", "allow_mismatch")
        return {name: getattr(self, name) for name in names}


class Predictor(Protocol):
    """One task's reading and predicting. It is made from a `Request`, and loads no weights until the rows are read."""

    names: set[str]  # the columns by which a table's header is known

    def read(self, record: Record, place: str, builder: Builder) -> Any:
        """What to predict for, as JSON. It raises BadRow, and passes over any labels."""

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[Prediction]:
        """One prediction for each of `inputs`, in order. `rows` is the index that holds them and their pictures."""


class Opened:
    """A checkpoint, an export or a stock model, with all that is known before its weights are loaded."""

    def __init__(self, request: Request) -> None:
        self.folder = Path(request.checkpoint)
        self.world = distributed.alone("cuda" if torch.cuda.is_available() else "cpu")
        device = self.world.device
        base_model, self.adapter = adapters.base_and_adapter(request.checkpoint, request.base)
        self.flags = adapters.base_settings(request.checkpoint, request.base) | request.loading
        self.flags |= {"model": base_model, "full": self.adapter is None, "fast": False}
        self.flags["precision"] = choose_precision(request.precision, device)
        self.budget = request.micro_tokens or _MICRO_TOKENS[device.type]

        cfg = Options(**self.flags)
        self.source = models.fetch(cfg, self.world)
        check_checkpoint(self.folder, self.source, cfg, request.base)
        is_ours = (self.folder / store.MANIFEST).exists()
        self.trained_with: dict[str, Any] = store.read_manifest(self.folder).get("settings", {}) if is_ours else {}
