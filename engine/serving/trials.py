"""What an ONNX graph is checked on: candidates, their token ids, and the scores that the checkpoint gives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine import distributed
from engine.embed import Embedder
from engine.embed.data import query_of
from engine.embed.inputs import Text
from engine.embed.model import auto_class
from engine.errors import UserError
from engine.models.loading import AutoClass
from engine.packing import Tokens
from engine.rerank import Reranker, evaluation, scorers
from engine.retrieval import groups, pooled
from engine.retrieval.groups import Group, Item

import numpy as np
import torch
from torch import Tensor

_MOST_QUERIES = 50
_MOST_CANDIDATES = 20
_QUERIES = ("how do bees make honey", "what is the capital of France?", "python function that adds two numbers")
_DOCUMENTS = (
    "Bees turn nectar into honey.",
    "Paris is the capital of France",
    "def add(a, b):\n    return a + b",
    "A worker bee visits hundreds of flowers a day, and fans the nectar in the comb until it thickens. " * 12,
    "Lyon lies where two rivers meet, and is known for its silk, its cooking and its Roman theatres. " * 6,
)


@dataclass(frozen=True)
class Trial:
    """`sequences` go through the graph, and the `head`, if there is one, over its hidden states."""

    groups: Sequence[Group]
    expected: list[list[float]]  # for each group, the checkpoint's scores
    sequences: list[Tokens]
    auto_class: AutoClass  # loads the export
    head: Sequence[pooled.Layer]
    scores: Callable[[Tensor], list[list[float]]]  # like `expected`, from a row of logits or a vector a sequence


def candidates(data: Sequence[str]) -> Sequence[Group]:
    """The first queries of `data`, or without any a few short and long texts of our own."""
    if not data:
        documents = [Item(text) for text in _DOCUMENTS]
        return [Group(Item(query), documents, [0.0] * len(documents)) for query in _QUERIES]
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


def of_reranker(checkpoint: Path, chosen: Sequence[Group], classifier: bool, **settings: Any) -> Trial:
    """A sequence for each pair. `settings` are those of `Reranker`."""
    ours = Reranker(checkpoint, distributed.alone("cpu"), precision="fp32", **settings)
    if ours.builder.family or (ours.spec.scorer != "cross-encoder" and ours.source.config.is_encoder_decoder):
        raise UserError("--onnx is for cross-encoders and embedders, and not for monoT5 or a scorer of pictures")
    if ours.spec.scorer != "cross-encoder" and not classifier:
        raise UserError("--onnx takes a yes/no scorer only as a classifier: give --classifier too")

    def scores(logits: Tensor) -> list[list[float]]:
        flat = scorers.relevance(logits)
        return [own.tolist() for own in torch.split(flat, [len(group.docs) for group in chosen])]

    expected = [own for _, own in evaluation.score(ours.scorer, chosen, ours.world)]
    sequences = [ours.builder.tokens(group, [doc])[0] for group in chosen for doc in group.docs]
    auto = scorers.auto_class(ours.source.config, replace(ours.spec, scorer="cross-encoder"))
    return Trial(chosen, expected, sequences, auto, ours.spec.head, scores)


def of_embedder(checkpoint: Path, chosen: Sequence[Group], **settings: Any) -> Trial:
    """A sequence for each query, and then one for each of their documents. `settings` are those of `Embedder`."""
    ours = Embedder(checkpoint, distributed.alone("cpu"), precision="fp32", **settings)
    documents = [doc for group in chosen for doc in group.docs]

    def scores(vectors: Tensor) -> list[list[float]]:
        queries, *candidates = torch.split(vectors, [len(chosen), *(len(group.docs) for group in chosen)])
        pairs = zip(queries, candidates, strict=True)
        return [ours.spec.scores(query[None], own, ours.width)[0].tolist() for query, own in pairs]

    expected = scores(torch.cat([ours.vectors.of(chosen, "query"), ours.vectors.of(documents, "document")]))
    texts = [*map(query_of, chosen), *(Text(doc.text, "document") for doc in documents)]
    return Trial(
        chosen, expected, list(map(ours.encoder.tokens, texts)), auto_class(ours.source), ours.spec.head, scores
    )
