"""What a reranker's or an embedder's export is checked on, in transformers and in ONNX Runtime alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from engine import distributed, models
from engine.errors import UserError
from engine.models.loading import AutoClass
from engine.packing import Tokens
from engine.retrieval import groups, pooled, sbert
from engine.retrieval.groups import Group, Item

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

QUERIES = ("how do bees make honey", "what is the capital of France?")
DOCUMENTS = ("Bees turn nectar into honey.", "Paris is the capital of France", "def add(a, b):\n    return a + b")
LIVE_TEXTS = ("red fish", "a small red fish", "the sun")  # a query and its documents, for the model that is training
_LONG_DOCUMENTS = (
    "A worker bee visits hundreds of flowers a day, and fans the nectar in the comb until it thickens. " * 12,
    "Lyon lies where two rivers meet, and is known for its silk, its cooking and its Roman theatres. " * 6,
)
_MOST_QUERIES = 50
_MOST_CANDIDATES = 20


class RetrievalProbe(ABC):
    """Queries with their documents, the sequences that those become, and what the checkpoint makes of them.

    A sequence's *row* is what is read of the model's output for it: a reranker's score, or an embedder's vector.
    """

    groups: Sequence[Group]
    sequences: list[Tokens]
    rows: Tensor  # the checkpoint's
    auto_class: AutoClass  # loads the export
    head: Sequence[pooled.Layer]  # follows a bare backbone; empty for any other model
    trust_remote_code: bool

    @abstractmethod
    def row(self, output: Tensor) -> Tensor:
        """From one sequence's logits, or from what the head gave for it."""

    @abstractmethod
    def scores(self, rows: Tensor) -> list[Tensor]:
        """For each group, its documents' scores."""

    def compared(self, rows: Tensor) -> Sequence[Tensor]:
        """What the export is held to."""
        return self.scores(rows)

    def stock_inputs(self, at: int, model: PreTrainedModel) -> dict[str, Tensor]:
        """The stock model's arguments for one sequence."""
        sequence = self.sequences[at]
        inputs = {"input_ids": torch.tensor(sequence.ids)[None]}
        if sequence.types is not None:
            inputs["token_type_ids"] = torch.tensor(sequence.types)[None]
        return inputs

    @property
    def output_name(self) -> str:
        """The stock model's output that is read."""
        return "last_hidden_state" if self.head else "logits"

    def read(self, folder: Path, outputs: Iterable[tuple[int, Tensor]]) -> Tensor:
        """The rows, from each sequence's place and output under any runtime. `folder` holds the export's head."""
        head = sbert.load_head(folder, self.head) if self.head else None
        rows = {}
        for at, output in outputs:
            rows[at] = self.row(output if head is None else head.pool_one(output, self.sequences[at]))
        return torch.stack([rows[at] for at in range(len(self.sequences))])

    @property
    def expected(self) -> Sequence[Tensor]:
        """The checkpoint's outputs."""
        return self.compared(self.rows)

    def outputs(self, folder: Path) -> Sequence[Tensor]:
        """Those of the model in `folder`, as stock transformers loads it."""
        model = models.pretrained(self.auto_class, folder, trust_remote_code=self.trust_remote_code)
        places = range(len(self.sequences))
        outputs = ((at, model(**self.stock_inputs(at, model))[self.output_name][0]) for at in places)
        return self.compared(self.read(folder, outputs))


def samples(*more: Item) -> list[Group]:
    """A few short queries of our own, each with a few short documents and with `more`."""
    documents = [*map(Item, DOCUMENTS), *more]
    return [Group(Item(query), documents, [0.0] * len(documents)) for query in QUERIES]


def candidates(data: Sequence[str]) -> Sequence[Group]:
    """The first queries of `data`, or without any a few short and long texts of our own."""
    if not data:
        return samples(*map(Item, _LONG_DOCUMENTS))
    rows = groups.read(data, groups.Sources(), distributed.alone("cpu"), "data", "score")
    first = groups.Groups(rows, np.arange(min(len(rows), _MOST_QUERIES)), _MOST_CANDIDATES)
    chosen = [group for group in first if group.docs]
    if not chosen:
        raise UserError(f"--data {', '.join(data)}: none of the first {_MOST_QUERIES} queries has a document")
    everyones = list(dict.fromkeys(doc for group in chosen for doc in group.docs))
    return [group if len(group.docs) > 1 else _with_rivals(group, everyones) for group in chosen]


def _with_rivals(pair: Group, documents: Sequence[Item]) -> Group:
    """A query's only document is its best whatever the graph does, so it is set against those of other queries."""
    rivals = [doc for doc in documents if doc not in pair.docs][: _MOST_CANDIDATES - 1]
    labels = [*pair.labels, *[0.0] * len(rivals)]
    return replace(pair, docs=[*pair.docs, *rivals], labels=labels, teacher=None, retriever=None)
