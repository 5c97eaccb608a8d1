"""Prompt tuning's data, encoder and rates, set up for a run."""

from dataclasses import replace
from typing import TypeVar

from engine import models
from engine.config import resolve
from engine.data.index import Rows
from engine.distributed import World
from engine.models.task import SHOWN, Check, Task
from engine.prompts import data, evaluation, kinds
from engine.prompts.options import PromptTuning

from deepspeed import DeepSpeedEngine


def _rates(cfg: PromptTuning, source: models.Source) -> tuple[float | None, dict[str, float | None]]:
    """The default rate, and the rates that differ from --lr. T5's embeddings are hundreds of times BERT's in size."""
    if cfg.full:
        return None, {}
    default = 3.0 if "t5" in source.config.model_type and not cfg.pretrained_prompts else 0.01
    # These three have the embeddings' size, and take --lr itself. The other weights take a rate that moves with it.
    own: dict[str, float | None] = {"vectors": None, "gain": None, "shift": None}
    own["*"] = (cfg.lr or default) * 0.01 / default
    return default, own


ConfigT = TypeVar("ConfigT", bound=PromptTuning)


class PromptTask(Task[ConfigT]):
    """`train` holds texts with a class or a target. `rates` are for `optim.groups`."""

    encoder: data.Encoder
    train: Rows
    dev: dict[str, Rows]

    def __init__(self, cfg: ConfigT, world: World) -> None:
        self.world = world
        for name in cfg.metrics:
            evaluation.find(name)  # a mistyped one is refused before the slow work
        self.train, self.dev = data.load(cfg, world)
        self.source = models.fetch(cfg, world)
        default_lr, self.rates = _rates(cfg, self.source)
        self.cfg = resolve(cfg, self.source, world, default_lr)
        self.encoder = data.Encoder(self.source, self.train.facts["classes"], self.cfg)
        self.encoder.require_writable(self.train)
        self.earlier = world.on_main(lambda: kinds.Earlier(self.cfg, self.source.width))  # prompts to start from
        self.fixed = {"input format": self.encoder, "set of earlier prompts": self.earlier}
        self.side_files = [self.encoder.save] if cfg.full else [self.encoder.save, self.earlier.save]

    def show(self) -> None:
        """Print the first rows as the model gets them."""
        for at in range(min(SHOWN, len(self.train))):
            self.encoder.show(self.train[at])

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> dict[str, float]:
        """Collective. The loss and `--metrics`."""
        return evaluation.evaluate(engine, self.dev, replace(self.cfg, micro_tokens=budget), self.world, check)
