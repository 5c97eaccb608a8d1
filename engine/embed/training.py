"""In-batch negatives over the whole mega-batch, on any number of ranks, by GradCache.

A first pass makes all the vectors with no graph, and the ranks exchange them. The loss is taken over those, a block of
queries at a time, which gives the gradient of each vector. A second pass carries that into the model, a micro-batch
at a time. So activations are held for one micro-batch, however large the step is.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from engine.batches import MicroBatch, Step, repeatable
from engine.distributed import World
from engine.embed.data import Example, content
from engine.embed.inputs import Text
from engine.packing import Tokens
from engine.packing.transfer import to_device

import numpy as np
import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor

BLOCK = 256  # the most queries whose scores exist at once


class Contrast(Sequence[Text]):
    """A mega-batch as the texts to embed: its queries, then its distinct documents. It is the `join` of `Steps`."""

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.texts = [example.query for example in examples]
        columns: dict[str, int] = {}  # by its content, each document's place among the documents
        self.own: list[list[int]] = []  # for each query, the places of those that were drawn for it
        for example in examples:
            self.own.append([])
            for document in example.documents:
                key = content(document)
                if key not in columns:
                    columns[key] = len(columns)
                    self.texts.append(Text(document, "document"))
                self.own[-1].append(columns[key])

        present = frozenset(columns)
        self.ignored: list[list[int]] = []  # for each query, the places of its other positives and of its own text
        for example, (positive, *_) in zip(examples, self.own, strict=True):
            no_negatives = (present & example.relevant) | (present & {content(example.query.text)})
            self.ignored.append([columns[key] for key in no_negatives if columns[key] != positive])

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, at: Any) -> Any:
        return self.texts[at]


@dataclass(frozen=True)
class Block:
    """Some of a step's queries against all its documents: what a loss needs."""

    queries: Tensor  # [queries, width]
    documents: Tensor  # [documents, width]
    positives: Tensor  # [queries]: the place of each one's positive among the documents
    ignored: Tensor  # [queries, documents]: true where a document is neither that positive nor a negative
    own: tuple[Tensor, Tensor]  # into [queries, documents]: the documents that were drawn for each query, flat
    teacher: Tensor  # a score for each of those; zeros where there is none
    offsets: list[int]  # query q has offsets[q]:offsets[q + 1] of them, its positive first


class Passes:
    """Collective. Making one is the first pass. Then back-propagate a loss for each of `blocks`, and `second_pass`."""

    def __init__(self, engine: DeepSpeedEngine, step: Step[Tokens], world: World) -> None:
        self.engine = engine
        self.world = world
        self.contrast = cast(Contrast, step.joined)
        self.calls = repeatable(step.micro_batches)
        self.rows = to_device([self._rows(call.batch) for call in self.calls], world.device)

        # A row for each text, and a last one that takes the filler.
        vectors = torch.zeros(len(self.contrast) + 1, engine.module.spec.width, device=world.device)
        for call, rows in zip(self.calls[1:], self.rows[1:], strict=True):
            vectors[rows] = call.without_graph(self._forward)
        # GradCache: keep the first micro-batch's graph, so a one-call step needs no second forward.
        self.kept = self.calls[0].with_graph(self._forward)
        vectors[self.rows[0]] = self.kept.detach()
        self.vectors = self._summed(vectors).requires_grad_()

    def _rows(self, batch: MicroBatch[Tokens]) -> np.ndarray:
        return np.array([len(self.contrast) if owner is None else owner for owner in batch.owners])

    def _forward(self, batch: MicroBatch[Tokens]) -> Tensor:
        return self.engine(**self.engine.module.collate(batch))

    def _summed(self, values: Tensor) -> Tensor:
        if self.world.size > 1:
            dist.all_reduce(values)
        return values

    def blocks(self) -> Iterator[Block]:
        """This rank's part of the queries. A loss over a block is back-propagated with torch's own `backward`."""
        mine = range(self.world.rank, len(self.contrast.examples), self.world.size)
        for start in range(0, len(mine), BLOCK):
            yield self._block(mine[start : start + BLOCK])

    def _block(self, queries: range) -> Block:
        contrast = self.contrast
        documents = self.vectors[len(contrast.examples) : -1]
        own = [contrast.own[query] for query in queries]
        sizes = [len(places) for places in own]
        teacher = [contrast.examples[query].teacher or [0.0] * size for query, size in zip(queries, sizes, strict=True)]
        ignored = [row * len(documents) + at for row, query in enumerate(queries) for at in contrast.ignored[query]]
        arrays = [
            np.array([places[0] for places in own]),
            np.array(ignored, np.int64),
            np.repeat(np.arange(len(queries)), sizes),
            np.concatenate(own),
            np.concatenate(teacher, dtype=np.float32),
        ]
        positives, cells, own_rows, own_columns, teacher_scores = to_device(arrays, self.world.device)
        mask = documents.new_zeros(len(queries) * len(documents), dtype=torch.bool).index_fill_(0, cells, True)
        return Block(
            queries=self.vectors[queries.start : queries.stop : queries.step],
            documents=documents,
            positives=positives,
            ignored=mask.view(len(queries), len(documents)),
            own=(own_rows, own_columns),
            teacher=teacher_scores,
            offsets=list(itertools.accumulate(sizes, initial=0)),
        )

    def second_pass(self) -> Iterator[Tensor]:
        """Collective. For each micro-batch, a number for `engine.backward` whose gradient is that of the losses."""
        gradient = self.vectors.grad
        if gradient is None:
            if self.world.rank < len(self.contrast.examples):
                raise RuntimeError("no loss was back-propagated over the blocks, so this step would train nothing")
            gradient = torch.zeros_like(self.vectors)
        self._summed(gradient)
        yield (self.kept * gradient[self.rows[0]]).sum()
        for call, rows in zip(self.calls[1:], self.rows[1:], strict=True):
            yield (call.with_graph(self._forward) * gradient[rows]).sum()
