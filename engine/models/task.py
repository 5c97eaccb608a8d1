"""What every task does before a model is built: read and check the data, settle the settings, open the run folder."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from engine import schedule
from engine.batches import Steps
from engine.checkpoint import Checkpoints, SideFiles
from engine.config import OptionsT, identify, run_path
from engine.config.identity import Fingerprinted
from engine.distributed import World
from engine.models.adapters import Adapter, starting_adapter_of
from engine.models.source import Source
from engine.sampler import Sampler

from deepspeed import DeepSpeedEngine

SHOWN = 3  # examples, by --dry-run
Check = Callable[[], None]  # called now and then within an evaluation, which it may stop


class Task(Generic[OptionsT]):
    """A task's data and its encoder. A subclass sets these attributes when it is made, which is collective."""

    cfg: OptionsT  # with the defaults that follow the model, the data and the device filled in
    world: World
    source: Source
    train: Any
    dev: Mapping[str, Any]
    encoder: Any  # turns an example into pieces, as `batches.Steps` needs
    fixed: Mapping[str, Fingerprinted]  # what a resume may not change, besides the data and the base model
    side_files: list[SideFiles]  # each writes into every checkpoint

    @property
    def plan(self) -> schedule.Plan:
        """The run's length and the course of its rate."""
        return schedule.plan(len(self.train), vars(self.cfg))

    def read(self, index: int, epoch: int) -> Any:
        """A training example. It is a pure function of its arguments."""
        return self.train[index]

    def steps(
        self, sampler: Sampler, start: int, end: int, join: Callable[[list[Any]], Sequence[object]] | None = None
    ) -> Steps[Any]:
        """`batches.Steps` over the training set, for the steps after `start` and up to `end`."""
        budget, seed = self.cfg.micro_tokens, self.cfg.seed
        return Steps(
            sampler,
            self.plan,
            self.read,
            self.encoder,
            self.world,
            budget=budget,
            seed=seed,
            start=start,
            end=end,
            join=join,
        )

    def show(self) -> None:
        """Print the first examples as the model gets them."""
        raise NotImplementedError

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> Mapping[str, float]:
        """Collective. The dev sets' scores, in calls of at most `budget` tokens."""
        raise NotImplementedError

    def checkpoints(self, recipe: str | Path) -> Checkpoints:
        """The run folder, to be entered. It keeps a copy of the file `recipe`."""
        fixed = {"data": self.train, "base model": self.source, **self.fixed}
        identity = identify(self.cfg, self.plan, fixed, self.dev, recipe)
        tokenizer: list[SideFiles] = [self.source.copy_tokenizer] if self.cfg.full else []
        return Checkpoints(run_path(self.cfg), identity, self.world, self.cfg.keep, tokenizer + self.side_files)

    def starting_adapter(self, checkpoints: Checkpoints) -> Adapter | None:
        """Collective. The adapter of `--init-from`, as the run has it by now; None for a run with a new one."""
        return starting_adapter_of(self.cfg.init_from, checkpoints.newest, self.world)
