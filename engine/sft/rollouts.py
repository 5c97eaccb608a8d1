"""Learning from a reward: prompts, the answers that the model samples for them, and micro-batches of those."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.batches import MicroBatch, Piece
from engine.batches.pieces import Owned, align
from engine.distributed import World
from engine.errors import BadStep
from engine.models.generation import Answer
from engine.packing import Tokens
from engine.sft.encoder import Encoder, LabelledSequence

import numpy as np
from torch import Tensor

Reward = Callable[[dict[str, Any], str], float]  # of a row of the data, and the text of an answer to it


class Prompt(NamedTuple):
    """A row of the data, where it is, and the ids that the model goes on from."""

    row: dict[str, Any]
    place: str
    ids: list[int]


@dataclass(frozen=True)
class PromptEncoder:
    """Makes one piece of a prompt. Its cost is that of sampling `count` answers, in tokens of a training call."""

    count: int
    max_new_tokens: int
    tokens_for_one: int  # so many cached tokens take the memory of one that trains

    def cost(self, prompt: Prompt) -> float:
        """Of one answer."""
        return math.ceil((len(prompt.ids) + self.max_new_tokens) / self.tokens_for_one)

    def encode(self, prompt: Prompt) -> list[Piece[Prompt]]:
        """Its one piece."""
        return [Piece(prompt, (self.count, int(self.cost(prompt))))]


def checked_reward(reward: Reward, prompt: Prompt, text: str) -> float:
    """Raises BadStep, which names the row and the answer, if `reward` fails or gives no finite number."""
    where = f"{prompt.place}, with the answer {text[:200]!r}"
    try:
        value = float(reward(prompt.row, text))
    except Exception as error:
        raise BadStep(f"the reward failed at {where}: {type(error).__name__}: {error}") from error
    if not math.isfinite(value):
        raise BadStep(f"the reward is {value} at {where}")
    return value


class Group(NamedTuple):
    """The answers to one prompt."""

    prompt: Prompt
    answers: list[Answer]
    rewards: np.ndarray


class Batch(NamedTuple):
    """One call of the model. It gives a value for each token of the answers, as these two have."""

    inputs: dict[str, Any]
    advantages: Tensor
    weights: Tensor  # 1, or 0 for filler


def _sequence(prompt: Sequence[int], answer: Sequence[int], advantage: float) -> LabelledSequence:
    ids = np.array([*prompt, *answer])
    read = np.arange(len(prompt) - 1, len(ids) - 1)
    return LabelledSequence(Tokens(ids[:-1], read), ids[read + 1], np.full(len(read), advantage, np.float32))


class Rollout:
    """Collective. A step's sampled answers, of which this rank holds `groups`.

    `tokens` counts the answers' tokens on all ranks, and `scale` turns a summed loss into their mean for `backward`.
    """

    def __init__(self, groups: list[Group], encoder: Encoder, budget: int, world: World) -> None:
        self.groups = groups
        self.encoder = encoder
        self.budget = budget
        self.world = world
        answers = [answer for group in groups for answer in group.answers]
        totals = world.total(
            {
                "answers": len(answers),
                "tokens": sum(len(answer.ids) for answer in answers),
                "cut": sum(not answer.finished for answer in answers),
                "rewards": sum(float(group.rewards.sum()) for group in groups),
            }
        )
        self.tokens = int(totals["tokens"])
        self.scale = world.size / self.tokens
        self.counts: Mapping[str, int] = {"tokens": self.tokens, "answers cut": int(totals["cut"])}
        self.means = {"reward": totals["rewards"] / totals["answers"], "length": self.tokens / totals["answers"]}

    def micro_batches(self, advantages: Callable[[np.ndarray], np.ndarray], keep_zeros: bool) -> Iterator[Batch]:
        """Collective. `advantages` is given each group's rewards. Answers with none are left out, unless `keep_zeros`.

        A group's answers share their prompt within a call.
        """
        share = []
        for owner, group in enumerate(self.groups):
            sequences = [
                _sequence(group.prompt.ids, answer.ids, advantage)
                for answer, advantage in zip(group.answers, advantages(group.rewards), strict=True)
                if advantage or keep_zeros
            ]
            sequences.sort(key=lambda sequence: sequence.tokens.ids.tolist())  # so that like beginnings are shared too
            share += [Owned(owner, piece) for piece in self._pieces(sequences, weight=1)]
        filler = [Owned(None, piece) for piece in self._pieces([_sequence([0, 0], [0], 0)], weight=0)]
        return map(self._batch, align(share or filler, self.budget, self.world))

    def _pieces(self, sequences: list[LabelledSequence], weight: float) -> Iterator[Piece[list[LabelledSequence]]]:
        tokens = [sequence.tokens for sequence in sequences]
        for start, end in self.encoder.packer.bounds(tokens, self.budget) if sequences else ():
            yield self.encoder.piece(sequences[start:end], tokens[start:end], weight, {})

    def _batch(self, batch: MicroBatch[list[LabelledSequence]]) -> Batch:
        inputs, advantages = self.encoder.collate(batch)
        weights = (
            itertools.repeat(piece.weight, len(sequence.targets)) for piece in batch.pieces for sequence in piece.data
        )
        return Batch(inputs, advantages, self.encoder.packer.tensor(np.fromiter(itertools.chain(*weights), np.float32)))
