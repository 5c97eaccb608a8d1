"""From rows to token ids, the targets among them and their weights, and from those to the model's inputs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from engine import files, log
from engine.batches import MicroBatch, Piece, PrefixEstimate
from engine.errors import UserError
from engine.models.text import Tokenizer
from engine.packing import Packer, Tokens
from engine.sft import prefixes
from engine.sft.format import ChatFormat
from engine.sft.model import TokenLosses
from engine.sft.rows import Row
from engine.sft.turns import Transcript

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True)
class Targets:
    """The target tokens of one transcript, in order."""

    ids: np.ndarray
    messages: np.ndarray  # the index of each one's message in the row; 0 where the row is no conversation
    offsets: np.ndarray  # [tokens, 2]: where each starts and ends in `transcript`
    transcript: str

    @property
    def texts(self) -> list[str]:
        """Each one's characters."""
        return [self.transcript[start:end] for start, end in self.offsets]


# A factor for each target, or one for all. It multiplies the weights that the data gives.
Weigh = Callable[[Row, Targets], ArrayLike]


class LabelledSequence(NamedTuple):
    """Input ids, the target id at each position that is read, and each target's weight in the loss."""

    tokens: Tokens
    targets: np.ndarray
    weights: np.ndarray


Lesson = LabelledSequence  # the name that released recipes import


class Tokenised(NamedTuple):
    """A transcript's tokens, or the first of them."""

    ids: np.ndarray
    offsets: np.ndarray
    messages: np.ndarray  # for a target token the index of its message, and else -1


def tokenise(tokenizer: Tokenizer, transcript: Transcript) -> Tokenised:
    """A token is a target if any of its characters is in a target span."""
    ids, pairs = tokenizer.markup(transcript.text)
    offsets = np.array(pairs, dtype=np.int64).reshape(-1, 2)
    ends = offsets[:, 1]
    starts = np.minimum(offsets[:, 0], ends - 1)  # a trimmed space has no width
    messages = np.full(len(ids), -1)
    for span in transcript.spans:
        messages[np.searchsorted(ends, span.start, "right") : np.searchsorted(starts, span.end)] = span.message
    return Tokenised(np.array(ids, dtype=np.int64), offsets, messages)


class Encoder:
    """Makes pieces. A row's sequences share a piece, and so their prefixes, as far as `budget` tokens allow."""

    def __init__(
        self,
        chat: ChatFormat,
        packer: Packer,
        max_length: int | None,
        budget: int | None = None,
        weigh: Weigh | None = None,
    ) -> None:
        if max_length is None:
            raise ValueError("max_length is not set: call config.resolve first")
        self.chat = chat
        self.packer = packer
        self.max_length = max_length
        self.budget = budget or max_length
        self.weigh = weigh
        self._rendered: dict[int, tuple[Row, Iterator[Transcript]]] = {}  # by the id of a row that was prefetched
        self.fingerprint = files.digest(chat.fingerprint, max_length)[:16]

    def cost(self, row: Row) -> float:
        """An estimate of the tokens."""
        return min(len(str(row)) / 4, self.max_length)

    def estimate_prefix(self, row: Row) -> PrefixEstimate:
        """The row's system prompt and tools, which rows on one rank can share."""
        return (
            prefixes.estimate_prefix(row, self.max_length) if prefixes.are_shared(self.packer) else PrefixEstimate(0, 0)
        )

    def prefetch(self, rows: Sequence[Row]) -> None:
        """Tokenise each row's first transcript, which for most is the only one, in one call."""
        texts = []
        for row in rows:
            transcripts = self.chat.transcripts(row)
            first = list(itertools.islice(transcripts, 1))
            texts += [transcript.text for transcript in first]
            self._rendered[id(row)] = row, itertools.chain(first, transcripts)
        self.chat.tokenizer.prefetch_markups(texts)

    def encode(self, row: Row) -> list[Piece[list[LabelledSequence]]]:
        """A piece's weight is the sum of its targets', so that the loss is their weighted mean."""
        sequences, counts = self.sequences(row)
        tokens = [sequence.tokens for sequence in sequences]
        pieces = []
        for start, end in self.packer.bounds(tokens, self.budget):
            weight = sum(float(sequence.weights.sum()) for sequence in sequences[start:end])
            pieces.append(self.piece(sequences[start:end], tokens[start:end], weight, counts if start == 0 else {}))
        return pieces

    def piece(self, data: T, sequences: Sequence[Tokens], weight: float, counts: Mapping[str, int]) -> Piece[T]:
        """A piece that puts these sequences through the model, and shares their start with its neighbours."""
        prefix = prefixes.common_ids(sequences) if prefixes.are_shared(self.packer) else None
        return Piece(data, self.packer.shape(sequences), weight, counts=counts, prefix=prefix)

    def collate(self, batch: MicroBatch[list[LabelledSequence]]) -> tuple[dict[str, Any], Tensor]:
        """The inputs of `TokenLosses`, and the weight of each loss that it gives. Those of filler are 0."""
        sequences = [sequence for piece in batch.pieces for sequence in piece.data]
        weights = [
            sequence.weights if piece.weight else np.zeros_like(sequence.weights)
            for piece in batch.pieces
            for sequence in piece.data
        ]
        return self.inputs(sequences), self.packer.tensor(np.concatenate(weights))

    def inputs(self, sequences: Sequence[LabelledSequence]) -> dict[str, Any]:
        """The arguments for which `TokenLosses` gives the losses of these sequences' targets, in order."""
        tokens, read = self.packer.collate([sequence.tokens for sequence in sequences])
        targets = np.concatenate([sequence.targets for sequence in sequences])
        return {"tokens": tokens, "read": read, "targets": self.packer.tensor(targets)}

    def token_losses(self, model: nn.Module) -> TokenLosses:
        """The module that takes what `collate` gives, around a causal LM with any adapter in place."""
        return TokenLosses(model, self.packer)

    def require_targets(self, rows: Sequence[Row]) -> None:
        """Refuse a set in which nothing is left to learn."""
        if not any(piece.weight for row in rows for piece in self.encode(row)):
            raise UserError(f"every row is cut to nothing at {self.max_length} tokens: raise --max-length")

    def show(self, row: Row) -> None:
        """Print what the model reads for a row, and what it learns."""
        decode = self.chat.tokenizer.stock.decode
        for number, sequence in enumerate(self.sequences(row)[0]):
            title = "and, as the template rewrites its history" if number else "an example"
            read = decode([*sequence.tokens.ids, sequence.targets[-1]])
            log.say(f"\n{title}:\n{read}\n\nof which it learns:\n{decode(sequence.targets[sequence.weights > 0])}")

    def sequences(self, row: Row) -> tuple[list[LabelledSequence], dict[str, int]]:
        """At least one sequence, and the counts for the log, which are those of the row's longest transcript."""
        sequences = []
        longest = 0
        fitting = ""  # the part of the last transcript that fitted, if that was cut
        _, rendered = self._rendered.pop(id(row), (row, None))
        for transcript in rendered or self.chat.transcripts(row):
            if fitting and transcript.spans[0].start >= len(fitting) and transcript.text.startswith(fitting):
                longest = max(longest, self.max_length * len(transcript.text) // len(fitting))  # an estimate
                continue
            text, left_out = self.chat.tokenizer.clip(transcript.text, self.max_length)
            whole = tokenise(self.chat.tokenizer, Transcript(text, transcript.spans))
            longest = max(longest, len(whole.ids) + left_out)
            fitting = text[: whole.offsets[self.max_length, 1]] if len(whole.ids) > self.max_length else ""
            sequence = self._sequence(row, text, whole)
            if sequence:
                sequences.append(sequence)

        kept = min(longest, self.max_length)
        counts = {"tokens": kept, "rows cut": int(longest > kept), "tokens cut": longest - kept}
        counts["rows cut to nothing"] = int(not sequences)
        if not sequences:  # every row makes a call, so it keeps one position, with no weight
            sequences = [LabelledSequence(Tokens(whole.ids[:1], np.array([0])), whole.ids[:1], np.zeros(1, np.float32))]
        return sequences, counts

    def _sequence(self, row: Row, text: str, whole: Tokenised) -> LabelledSequence | None:
        supervised = 1 + np.flatnonzero(whole.messages[1 : self.max_length] >= 0)  # nothing predicts the first token
        if not len(supervised):
            return None
        weights = self._weights(
            row, Targets(whole.ids[supervised], whole.messages[supervised], whole.offsets[supervised], text)
        )
        supervised = supervised[weights > 0]
        if not len(supervised):
            return None
        tokens = Tokens(whole.ids[: supervised[-1]], read=supervised - 1)  # nothing after the last target matters
        return LabelledSequence(tokens, whole.ids[supervised], weights[weights > 0])

    def _weights(self, row: Row, targets: Targets) -> np.ndarray:
        weights = np.full(len(targets.ids), row.get("weight", 1), np.float32)
        if "messages" in row:
            weights *= [row["messages"][at].get("weight", 1) for at in targets.messages.tolist()]
        if self.weigh:
            factors = np.asarray(self.weigh(row, targets), np.float32)
            if factors.shape not in ((), weights.shape) or not np.all(np.isfinite(factors) & (factors >= 0)):
                raise UserError(f"`weigh` must give one finite number, 0 or more, for each of {len(weights)} targets")
            weights *= factors
        return weights
