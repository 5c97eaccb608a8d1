"""An embedder's data, prompts and encoder, set up for a run."""

from dataclasses import replace
from typing import TypeVar

from engine import log, models
from engine.checkpoint import start_of
from engine.checkpoint.identity import mismatch
from engine.config import resolve, run_path
from engine.distributed import World
from engine.embed import evaluation, layout
from engine.embed.data import Example, load
from engine.embed.inputs import Text, TextEncoder
from engine.embed.options import Embedding
from engine.embed.spec import Spec
from engine.models.task import SHOWN, Check, Task
from engine.packing import Packer

from deepspeed import DeepSpeedEngine

ConfigT = TypeVar("ConfigT", bound=Embedding)


class EmbedTask(Task[ConfigT]):
    """`train` holds pairs of a query and a positive. `spec` has the prompts, the pooling and the similarity."""

    encoder: TextEncoder

    def __init__(self, cfg: ConfigT, world: World) -> None:
        self.world = world
        data = load(cfg, world)
        self.train = data.train
        self.dev = data.dev
        self.source = models.fetch(cfg, world)
        self.spec = spec = world.on_main(lambda: self._choose_input(cfg))
        cfg = resolve(cfg, self.source, world, max_length=spec.max_length, examples=len(self.train))
        self.cfg = replace(cfg, scale=cfg.scale or spec.default_scale)  # so that the run is saved with its value
        self.encoder = TextEncoder(self.source, spec, Packer(self.source.config, cfg.fast, world.device, world))
        self.fixed = {"input format": spec}
        self.side_files = [spec.save]
        log.say(f"vectors of {', '.join(map(str, spec.widths(cfg.matryoshka)))} dimensions; {spec.summary()}")

    def _choose_input(self, cfg: Embedding) -> Spec:
        """A run keeps the settings that it began with."""
        saved = layout.saved_with(start_of(run_path(cfg), cfg.init_from or cfg.resume_from), self.source)
        if cfg.init_from and not saved and not layout.describes_embedder(self.source.folder):
            problem = f"nothing says how {cfg.init_from} was pooled in its training, so its pooling is a guess"
            mismatch(problem, "save it with sentence-transformers", cfg.allow_mismatch)
        return layout.choose(self.source, saved, cfg.max_length, cfg, self.train.groups.instruction)

    def read(self, index: int, epoch: int) -> Example:
        """A training query with its positive, and the negatives that this epoch draws for it."""
        return self.train.draw(index, self.cfg.group_size, self.cfg.seed, epoch)

    def show(self) -> None:
        """Print the first queries and documents as the model gets them."""
        for at in range(min(SHOWN, len(self.train))):
            example = self.train.draw(at, 1)
            self.encoder.show(example.query)
            self.encoder.show(Text(example.documents[0], "document"))

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> dict[str, float]:
        """Collective. Retrieval metrics."""
        return evaluation.evaluate(engine, self.dev, self.cfg, budget, self.world, check)
