"""How each part of a vision-language model trains: the flags, and the modules that they stand for."""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from engine import models
from engine.config import POSITIVE, Settings, flag
from engine.errors import UserError
from engine.rerank.vision.base import VisionFamily

from torch import nn
from transformers import PreTrainedModel

Mode = Literal["frozen", "lora", "full"]


@dataclass(frozen=True, kw_only=True)
class Vision(Settings):
    """How the parts of a vision-language model train."""

    tower: Mode | None = flag(None, "How the vision tower trains. None: frozen, or fully with --full.")
    projector: Mode | None = flag(None, "How the projector trains. None: lora, or fully with --full.")
    language: Mode | None = flag(None, "How the language model trains. None: lora, or fully with --full.")
    tower_lr: float | None = flag(None, "Its own peak rate. None: --lr.", POSITIVE)
    projector_lr: float | None = flag(None, "Its own peak rate. None: --lr.", POSITIVE)
    language_lr: float | None = flag(None, "Its own peak rate. None: --lr.", POSITIVE)


class Parts(NamedTuple):
    """Names of modules, for `lora.attach`. What is in neither list gets LoRA."""

    whole: list[str]  # train fully
    frozen: list[str]


@dataclass(frozen=True)
class _Part:
    name: str  # as in its flag
    modules: list[str]
    asked: Mode | None
    rate: float | None
    beside_an_adapter: Mode  # its default without --full

    def mode(self, model: nn.Module, full: bool) -> Mode:
        if full and self.asked == "lora":
            raise UserError("--full trains no adapter: leave it out, and set the parts that train fully to full")
        mode = self.asked or ("full" if full else self.beside_an_adapter)
        if mode == "lora" and not self._has_linear_layer(model):  # Gemma 3's projector is a bare matrix
            if self.asked:
                raise UserError(f"--{self.name} lora: this model's {self.name} has no linear layer; set it to full")
            mode = "frozen"
        if mode == "frozen" and self.rate:
            raise UserError(f"--{self.name}-lr has no use while that part is frozen: set --{self.name} to lora or full")
        return mode

    def _has_linear_layer(self, model: nn.Module) -> bool:
        inside = (module for name in self.modules for module in model.get_submodule(name).modules())
        return any(isinstance(module, nn.Linear) for module in inside)


def _tower_modules(model: nn.Module, family: VisionFamily) -> list[str]:
    """The tower, without the projectors that lie inside it."""
    if not family.projector.startswith(f"{family.tower}."):
        return [family.tower]
    children = [f"{family.tower}.{name}" for name, _ in model.get_submodule(family.tower).named_children()]
    return [child for child in children if not any(f"{name}.".startswith(f"{child}.") for name in family.projectors)]


def choose_parts(model: PreTrainedModel, family: VisionFamily | None, settings: Vision, full: bool) -> Parts:
    """What trains fully and what is frozen. `family` is None for a model that is to read text alone."""
    if family is None:
        if any(getattr(settings, field.name) for field in fields(Vision)):
            raise UserError("--tower, --projector, --language and their rates are for vision-language models")
        return Parts(whole=[], frozen=models.towers(model))

    language = [family.language, "lm_head"] if full else [family.language]
    parts = [
        _Part("tower", _tower_modules(model, family), settings.tower, settings.tower_lr, "frozen"),
        _Part("projector", family.projectors, settings.projector, settings.projector_lr, "lora"),
        _Part("language", language, settings.language, settings.language_lr, "lora"),
    ]
    modules: dict[Mode, list[str]] = {"full": [], "lora": [], "frozen": []}
    for part in parts:
        modules[part.mode(model, full)] += part.modules
    for_sound = [name for name in models.towers(model) if name not in (family.tower, family.projector)]
    return Parts(whole=modules["full"], frozen=modules["frozen"] + for_sound)


def part_rates(family: VisionFamily | None, settings: Vision) -> dict[str, float | None]:
    """Each part's own learning rate, by pattern. Projectors come first, as they may lie inside the tower."""
    if family is None:
        return {}
    rates = dict.fromkeys(family.projectors, settings.projector_lr)
    return rates | {family.tower: settings.tower_lr, family.language: settings.language_lr}
