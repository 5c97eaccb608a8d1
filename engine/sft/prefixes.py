"""What rows share at their start, such as a system prompt or a list of tools. A call computes that once."""

import itertools
import statistics
import zlib
from collections.abc import Sequence

from engine.batches import PrefixEstimate
from engine.packing import Packer, Tokens
from engine.sampler import shared_prefix
from engine.sft.format import ChatFormat
from engine.sft.rows import Row

import numpy as np

CPU_TOKENS = 384  # the fastest budget on a CPU, for rows that share little
_SAMPLE = 16  # rows
_LONGEST = 2048  # tokens of a prefix that are looked at
_BUDGET_IN_PREFIXES = 5


def are_shared(packer: Packer) -> bool:
    """Whether this model's calls compute a prefix once."""
    return packer.family is not None and packer.family.causal


def estimate_prefix(row: Row, max_length: int) -> PrefixEstimate:
    """A conversation's system prompt and tools, with an estimate of their tokens."""
    system = itertools.takewhile(lambda message: message["role"] == "system", row.get("messages", ()))
    text = "".join(message["content"] for message in system) + str(row.get("tools") or "")
    return PrefixEstimate(zlib.crc32(text.encode()), min(len(text) / 4, max_length))


def common_ids(sequences: Sequence[Tokens]) -> np.ndarray:
    """The ids with which all of these start."""
    first = sequences[0].ids
    return first[: min(shared_prefix(first, other.ids) for other in sequences)]


def sample(rows: Sequence[Row]) -> list[Row]:
    """A few rows, spread evenly over the set."""
    count = min(_SAMPLE, len(rows))
    return [rows[at * len(rows) // count] for at in range(count)]


def cpu_tokens(chat: ChatFormat, packer: Packer, rows: Sequence[Row]) -> int:
    """A token budget for a CPU that is large enough for the prefix of these rows to be a small part of a call."""
    if not are_shared(packer) or len(rows) < 2:
        return CPU_TOKENS
    starts = []
    for row in sample(rows):
        text = chat.tokenizer.clip(next(chat.transcripts(row)).text, _LONGEST).text
        starts.append(chat.tokenizer.markup(text)[0][:_LONGEST])
    shared = [shared_prefix(np.array(a), np.array(b)) for a, b in itertools.pairwise(sorted(starts))]
    return max(CPU_TOKENS, _BUDGET_IN_PREFIXES * statistics.median_high(shared))
