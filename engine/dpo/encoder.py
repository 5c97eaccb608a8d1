"""From a pair to one piece that holds both answers, and from the model's output to each answer's log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine import log
from engine.batches import MicroBatch, Piece, PrefixEstimate
from engine.data.values import BadRow
from engine.dpo.pairs import SIDES, Pair
from engine.errors import Doubt
from engine.packing import Packer, Tokens
from engine.sampler import shared_prefix
from engine.sft.encoder import Encoder, LabelledSequence
from engine.sft.format import ChatFormat

import numpy as np
import torch
from torch import Tensor, nn


class Example(NamedTuple):
    """A pair, and the reference's log-probabilities of its chosen and its rejected answer."""

    pair: Pair
    reference: Sequence[float] = (0.0, 0.0)


class Encoded(NamedTuple):
    """A piece's data. A side has several sequences where the template rewrites its earlier turns."""

    sides: list[list[LabelledSequence]]  # the chosen and the rejected
    reference: Sequence[float]

    @property
    def sequences(self) -> list[LabelledSequence]:
        """Of both sides, in order."""
        return [sequence for side in self.sides for sequence in side]

    @property
    def lengths(self) -> list[int]:
        """The tokens of each answer."""
        return [sum(len(sequence.targets) for sequence in side) for side in self.sides]


@dataclass(frozen=True)
class Answers:
    """The chosen or the rejected answers of some pairs. Each tensor has one value a pair."""

    log_probability: Tensor  # under the model, summed over the answer's tokens
    reference: Tensor  # the same under the reference
    length: Tensor  # in tokens

    @property
    def log_ratio(self) -> Tensor:
        """log(policy / reference). Times beta, this is the implicit reward."""
        return self.log_probability - self.reference


class Comparison(NamedTuple):
    """Both answers of some pairs, and what each pair counts for in the loss. The weight of filler is 0."""

    chosen: Answers
    rejected: Answers
    weights: Tensor

    @staticmethod
    def of(log_probabilities: Tensor, references: Tensor, lengths: Tensor, weights: Tensor) -> "Comparison":
        """From tensors of the shape [pairs, 2], and the weights."""
        chosen, rejected = (Answers(log_probabilities[:, at], references[:, at], lengths[:, at]) for at in (0, 1))
        return Comparison(chosen, rejected, weights)

    def rewards(self, beta: float) -> dict[str, Tensor]:
        """For each pair, the values that are logged and evaluated. A tie is half right."""
        chosen = beta * self.chosen.log_ratio.detach()
        margin = chosen - beta * self.rejected.log_ratio.detach()
        return {"reward_accuracy": (margin.sign() + 1) / 2, "reward_margin": margin, "chosen_reward": chosen}


def _all_ids(sequence: LabelledSequence) -> np.ndarray:
    """Its ids, with the last target too."""
    return np.append(sequence.tokens.ids, sequence.targets[-1])


def _scored_from(sequence: LabelledSequence, start: int) -> LabelledSequence:
    """The sequence with all its tokens from position `start` up to its answer as targets too."""
    more = np.arange(start - 1, sequence.tokens.read[0])
    read = np.concatenate([more, sequence.tokens.read])
    return LabelledSequence(
        Tokens(sequence.tokens.ids, read), _all_ids(sequence)[read + 1], np.ones(len(read), np.float32)
    )


class Checked(NamedTuple):
    """What is doubtful about a pair, and whether an answer is cut."""

    doubts: list[Doubt]
    is_cut: bool


class PairEncoder:
    """Makes one piece of a pair, whatever the token budget: the loss needs both answers in one call."""

    def __init__(self, chat: ChatFormat, packer: Packer, max_length: int | None) -> None:
        self.chat = chat
        self.packer = packer
        self.sides = Encoder(chat, packer, max_length)
        self.fingerprint = self.sides.fingerprint

    def check(self, pair: Pair) -> Checked:
        """Raises BadRow if a pair can't be learned from as it is meant."""
        doubts = [doubt for side in SIDES for doubt in self.chat.check(pair[side])]
        _, counts = self._sequences(pair)
        return Checked(list(dict.fromkeys(doubts)), bool(counts["rows cut"]))

    def cost(self, example: Example) -> float:
        """An estimate of the tokens, with the prompt counted once where it is computed once."""
        chosen, rejected = (example.pair[side] for side in SIDES)
        if not self.packer.family:
            return self.sides.cost(chosen) + self.sides.cost(rejected)
        answer = rejected["messages"][rejected["first"] :] if "messages" in rejected else rejected["completion"]
        return self.sides.cost(chosen) + self.sides.cost({"completion": answer})

    def estimate_prefix(self, example: Example) -> PrefixEstimate:
        """As in SFT."""
        return self.sides.estimate_prefix(example.pair["chosen"])

    def prefetch(self, examples: list[Example]) -> None:
        """Tokenise both sides of them at once."""
        self.sides.prefetch([example.pair[side] for example in examples for side in SIDES])

    def encode(self, example: Example) -> list[Piece[Encoded]]:
        """The piece's weight is the pair's, so that the loss is a weighted mean over pairs."""
        sides, counts = self._sequences(example.pair)
        encoded = Encoded(sides, example.reference)
        tokens = [sequence.tokens for sequence in encoded.sequences]
        return [self.sides.piece(encoded, tokens, example.pair.get("weight", 1), counts)]

    def compare(self, model: nn.Module, batch: MicroBatch[Encoded]) -> Comparison:
        """Call a `TokenLosses`, or the engine around one, on a micro-batch."""
        pairs = [piece.data for piece in batch.pieces]
        lengths = np.array([pair.lengths for pair in pairs])
        token_losses = model(**self.sides.inputs([sequence for pair in pairs for sequence in pair.sequences]))
        sums = torch.stack([own.sum() for own in token_losses.split(lengths.ravel().tolist())])
        references, sizes, weights = self.packer.tensors(
            np.array([pair.reference for pair in pairs], np.float32),
            lengths.astype(np.float32),
            np.array([piece.weight for piece in batch.pieces], np.float32),
        )
        return Comparison.of(-sums.view(-1, 2), references, sizes, weights)

    def show(self, pair: Pair) -> None:
        """Print what the model reads for a pair, and what is compared."""
        decode = self.chat.tokenizer.stock.decode
        sides, _ = self._sequences(pair)
        prompt = sides[0][0].tokens
        log.say(f"\na pair's prompt:\n{decode(prompt.ids[: prompt.read[0] + 1])}")
        for name, sequences in zip(SIDES, sides, strict=True):
            log.say(f"\n{name}:\n{''.join(decode(sequence.targets) for sequence in sequences)}")

    def _sequences(self, pair: Pair) -> tuple[list[list[LabelledSequence]], dict[str, int]]:
        """Each side's sequences, and the counts for the log."""
        max_length = self.sides.max_length
        chosen, of_chosen = self.sides.sequences(pair["chosen"])
        rejected, of_rejected = self.sides.sequences(pair["rejected"])
        counts = {name: of_chosen[name] + of_rejected[name] for name in ("tokens", "tokens cut")}
        counts["rows cut"] = int(counts["tokens cut"] > 0)
        if of_chosen["rows cut to nothing"] or of_rejected["rows cut to nothing"]:
            raise BadRow(f"the prompt leaves no room for an answer in {max_length} tokens: raise --max-length")
        if [_all_ids(one).tolist() for one in chosen] == [_all_ids(one).tolist() for one in rejected]:
            cut = f" within {max_length} tokens: raise --max-length" if counts["rows cut"] else " to the model"
            raise BadRow(f"chosen and rejected are the same answer{cut}")

        # Both are scored after the same tokens, even if one's first characters share a token with the prompt's last.
        firsts = [chosen[0], rejected[0]]
        shared = shared_prefix(*map(_all_ids, firsts))
        prompt_ends = [sequence.tokens.read[0] + 1 for sequence in firsts]
        start = max(1, min(shared, *prompt_ends))
        return [[_scored_from(first, start), *others] for first, *others in (chosen, rejected)], counts
