"""Preference pairs, their encoder and their reference, set up for a run."""

from collections.abc import Callable
from typing import Any

from engine import log
from engine.checkpoint import Checkpoints
from engine.config import resolve
from engine.distributed import StopRequests, World
from engine.dpo import evaluation, reading
from engine.dpo.encoder import Answers, Example, PairEncoder
from engine.dpo.format import AnswerFormat
from engine.dpo.reference import Reference, drawn
from engine.models.task import SHOWN, Check
from engine.sampler import Sampler
from engine.sft import prefixes
from engine.sft.format import inherited_templates
from engine.sft.task import ChatTask, ConfigT

from deepspeed import DeepSpeedEngine
from torch import Tensor

PairLosses = Callable[[Answers, Answers, float], Tensor]  # of the chosen answers, the rejected ones, and beta


class DpoTask(ChatTask[ConfigT]):
    """`train` holds pairs of answers. `max_length`, for the prompt with one answer, and `lr` are the flags' defaults.

    Evaluation reports `pair_losses` at `beta`.
    """

    encoder: PairEncoder
    _reference: Reference

    def __init__(
        self, cfg: ConfigT, world: World, pair_losses: PairLosses, beta: float, lr: float, max_length: int = 1024
    ) -> None:
        cfg = self._begin(cfg, world, max_length)
        self.pair_losses = pair_losses
        self.beta = beta
        self.chat = AnswerFormat(self.source.tokenizer, cfg, inherited_templates(cfg, world))
        self.encoder = PairEncoder(self.chat, self.packer, cfg.max_length)
        self.train, self.dev = reading.load(cfg, world, self.source, self.encoder)
        chosen = [pair["chosen"] for pair in prefixes.sample(self.train)]
        cpu_tokens = prefixes.cpu_tokens(self.chat, self.packer, chosen)
        self.cfg = resolve(cfg, self.source, world, lr, cpu_tokens=cpu_tokens, sequences=2, examples=len(self.train))
        self.fixed = {"input format": self.encoder}
        self.side_files = [self.chat.save]

    def compute_reference(self, checkpoints: Checkpoints, sampler: Sampler, stop: StopRequests) -> None:
        """Collective, before the first step. Score each pair once under the starting weights; the run saves that."""
        start = self.cfg.resume_from or self.cfg.init_from or self.cfg.model
        log.say("the reference is this run's step 0" if checkpoints.newest else f"the reference is {start}")
        self._reference = Reference(checkpoints, self.encoder, self.cfg.micro_tokens)
        pairs = drawn(sampler, checkpoints.engine.global_steps, checkpoints.last_step)
        self._reference.compute(self.train, pairs, self.dev, stop)

    def read(self, index: int, epoch: int) -> Example:
        """A training pair with its reference."""
        return self._reference.example(self.train, index)

    def show(self) -> None:
        """Print the first pairs as the model gets them."""
        for at in range(min(SHOWN, len(self.train))):
            self.encoder.show(self.train[at])

    def _taught_rows(self, example: Any) -> list[Any]:
        return [example["chosen"], example["rejected"]]

    def _prompt_ids(self, row: Any) -> list[int]:
        return super()._prompt_ids(row["chosen"])

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> dict[str, float]:
        """Collective. The loss and the rewards."""
        if budget != self.cfg.micro_tokens:  # memory has run out since the reference was computed
            self._reference.budget = budget
        self.show_answers(engine)
        return evaluation.evaluate(self.dev, self._reference, self.pair_losses, self.beta, check)
