"""A reranker's data, template and encoder, set up for a run."""

from typing import TypeVar

from engine import models
from engine.checkpoint import start_of
from engine.config import resolve, run_path
from engine.distributed import World
from engine.models.task import SHOWN, Check, Task
from engine.packing import Packer
from engine.rerank import evaluation, groups, templates
from engine.rerank.inputs import InputBuilder
from engine.rerank.losses import LOSSES
from engine.rerank.options import Reranking
from engine.retrieval.groups import Group, Groups

from deepspeed import DeepSpeedEngine

ConfigT = TypeVar("ConfigT", bound=Reranking)


class RerankTask(Task[ConfigT]):
    """`train` and `dev` hold groups, each a query with its candidates. `encoder` turns one into pieces."""

    encoder: InputBuilder
    train: Groups
    dev: dict[str, Groups]

    def __init__(self, cfg: ConfigT, world: World) -> None:
        self.world = world
        objective = LOSSES[cfg.loss]
        self.train, self.dev = groups.load(cfg, world, objective.needs, cfg.loss)
        self.top_grade = max(self.train.rows.facts["top_grade"], 1)
        self.source = models.fetch(cfg, world)
        spec = world.on_main(lambda: self._choose_input(cfg))
        self.cfg = resolve(cfg, self.source, world, max_length=spec.max_length, examples=len(self.train))
        packer = Packer(self.source.config, cfg.fast, world.device, world)
        self.encoder = InputBuilder(self.source, spec, packer, self.cfg.micro_tokens, objective.pointwise)
        self.encoder.check(self.train, cfg.listwise)
        for dev in self.dev.values():
            self.encoder.check(dev, cfg.score_listwise)
        self.fixed = {"input format": spec}
        self.side_files = [spec.save]

    def _choose_input(self, cfg: Reranking) -> templates.Spec:
        """The template, the answers and the lengths. A run keeps those that it began with."""
        saved = templates.saved_spec(start_of(run_path(cfg), cfg.init_from or cfg.resume_from))
        pictures = not all(each.is_text_only.all() for each in (self.train, *self.dev.values()))
        instruction = self.train.instruction
        return templates.choose(cfg, self.source, saved, instruction, pictures=pictures, adapter=cfg.init_from)

    def read(self, index: int, epoch: int) -> Group:
        """A training query, with the `--group-size` candidates that this epoch draws for it."""
        return groups.draw(self.train[index], self.cfg.group_size, self.cfg.listwise, self.cfg.seed, epoch, index)

    def show(self) -> None:
        """Print the first pairs as the model gets them."""
        for at in range(min(SHOWN, len(self.train))):
            self.encoder.show(self.train[at])

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> dict[str, float]:
        """Collective. Ranking metrics. The encoder cuts groups to the budget, and so knows it already."""
        return evaluation.evaluate(engine, self.dev, self.cfg, self.world, check)
