"""Vectors for whole sets, and exact search over them in bounded memory."""

import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

from engine import batches, files, log
from engine.batches import MicroBatch
from engine.distributed import World
from engine.embed.data import query_of
from engine.embed.inputs import Text
from engine.embed.model import Vectorizer
from engine.embed.spec import Kind
from engine.errors import UserError
from engine.packing import Tokens
from engine.retrieval.groups import Group, Item

import numpy as np
import torch
from torch import Tensor, nn

Content = str | Item | Group  # a group stands for its query
BLOCK = 2048  # so many queries are compared with so many documents at a time


class Hits(NamedTuple):
    """The documents that were found for one query, best first."""

    places: np.ndarray  # in the corpus
    scores: np.ndarray


@dataclass(frozen=True)
class _Texts(Sequence[Text]):
    """A range of some contents as texts of one kind. They are read one by one, as the set may be large."""

    contents: Sequence[Content]
    kind: Kind
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, at: Any) -> Any:
        found = self.contents[self.places[at]]
        if isinstance(found, str):
            return Text(found, self.kind)
        item = found.query if isinstance(found, Group) else found
        if not isinstance(item, Item) or item.pictures:
            what = "has a picture" if isinstance(item, Item) else f"is a {type(item).__name__}"
            raise UserError(f"an embedder reads text alone, and {self.kind} {self.places[at] + 1} {what}")
        return query_of(found) if isinstance(found, Group) else Text(item.text, self.kind)


class Vectors:
    """Runs a `Vectorizer`, or its engine, over sets of texts. `check` is called now and then, and may raise to stop."""

    def __init__(self, model: nn.Module, budget: int, world: World, check: Callable[[], None] = lambda: None) -> None:
        self.model = model
        self.vectorizer = cast(Vectorizer, getattr(model, "module", model))
        self.spec = self.vectorizer.spec
        self.budget = budget
        self.world = world
        self.check = check

    def of(self, contents: Sequence[Content], kind: Kind, places: range | None = None) -> Tensor:
        """Collective. [contents, width], in host memory and on every rank; or only the rows at `places`."""
        places = range(len(contents)) if places is None else places
        vectors = torch.zeros(len(places), self.spec.width)
        for rows, own in self.shares(_Texts(contents, kind, places)):
            vectors[rows] = own
        return self.world.reduce(vectors)

    def shares(self, texts: _Texts) -> Iterator[tuple[list[int], Tensor]]:
        """Collective. This rank's vectors, in chunks: the texts' indices, and their vectors."""
        label = "embedding queries" if texts.kind == "query" else "embedding documents"
        encoder = self.vectorizer.encoder
        shares = batches.predict_shares(
            self.model, texts, encoder, self._forward, self.budget, self.world, self.check, label
        )
        start = 0
        counts = Counter[str]()
        with closing(shares):
            for chunk, results in shares:
                vectors = torch.stack([vector for _, (vector, _) in results]).cpu() if results else None
                if self.world.greatest(vectors is not None and not vectors.isfinite().all()):
                    raise UserError("the model gives vectors that are not finite: lower --lr, or use --precision fp32")
                for _, (_, own_counts) in results:
                    counts.update(own_counts)
                if vectors is not None:
                    yield [start + place for place, _ in results], vectors
                start += len(chunk)
        cut = int(self.world.total(counts).get("sequences cut", 0))
        if cut:
            log.warn_once(f"{label} cut {cut:,} of {len(texts):,} to {self.spec.limit(texts.kind)} tokens")

    def _forward(self, batch: MicroBatch[Tokens]) -> list[tuple[Tensor, Mapping[str, int]]]:
        vectors = self.model(**self.vectorizer.collate(batch))
        return [(vector, piece.counts) for vector, piece in zip(vectors, batch.pieces, strict=True)]


class Index:
    """Collective. A corpus's vectors, of which each rank keeps its part in a temporary file. Use it in a `with`."""

    def __init__(self, vectors: Vectors, documents: Sequence[Content]) -> None:
        self.vectors = vectors
        self.world = vectors.world
        self.spec = vectors.spec
        self.places = array("q")  # in the corpus, of the file's rows
        # The system's folder for temporary files is often in memory, and the cache is not.
        self.file = tempfile.TemporaryFile(dir=files.cache_dir("vectors"))  # noqa: SIM115
        for places, own in vectors.shares(_Texts(documents, "document", range(len(documents)))):
            self.places.extend(places)
            self.file.write(own.numpy().tobytes())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def search(self, queries: Sequence[Content], depth: int, width: int | None = None) -> Iterator[Hits]:
        """Collective. Each query's `depth` best documents, in order and on every rank. `width` shortens the vectors."""
        with closing(log.Progress("retrieving", len(queries))) as progress:
            for start in range(0, len(queries), BLOCK):
                block = self.vectors.of(queries, "query", range(len(queries))[start : start + BLOCK])
                of_ranks = self.world.gather(self._best_here(block.to(self.world.device), depth, width))
                places = np.concatenate([found.places for found in of_ranks], axis=1)
                scores = np.concatenate([found.scores for found in of_ranks], axis=1)
                progress.advance(len(block))
                for own_places, own_scores in zip(places, scores, strict=True):
                    best = np.lexsort((own_places, -own_scores))[:depth]
                    yield Hits(own_places[best], own_scores[best])

    def _best_here(self, queries: Tensor, depth: int, width: int | None) -> Hits:
        """The best among this rank's documents, with a row for each query and in no order."""
        scores = queries.new_empty(len(queries), 0)
        rows = queries.new_empty(len(queries), 0, dtype=torch.int64)
        for start in range(0, len(self.places), BLOCK):
            documents = self._stored(start).to(queries.device)
            new = self.spec.scores(queries, documents, width).topk(min(depth, len(documents)), sorted=False)
            scores = torch.cat([scores, new.values], dim=1)
            scores, kept = scores.topk(min(depth, scores.shape[1]), sorted=False)
            rows = torch.cat([rows, start + new.indices], dim=1).gather(1, kept)
        return Hits(np.asarray(self.places, np.int64)[rows.cpu().numpy()], scores.cpu().numpy())

    def _stored(self, start: int) -> Tensor:
        """A block of the file's rows. It is read and not mapped, so that it leaves memory again."""
        block = torch.empty(min(BLOCK, len(self.places) - start), self.spec.width)
        self.file.seek(start * block[0].nbytes)
        self.file.readinto(block.numpy().data)
        return block
