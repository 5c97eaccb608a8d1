"""A checkpoint, an export or a stock model, loaded for embedding."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from engine import distributed, models
from engine.checkpoint.identity import mismatch
from engine.config import Settings
from engine.embed import layout
from engine.embed.inputs import TextEncoder
from engine.embed.model import Vectorizer, load_base
from engine.embed.options import Prompts
from engine.embed.retrieval import Content, Hits, Index, Vectors
from engine.embed.spec import Kind
from engine.errors import UserError
from engine.packing import Packer

import numpy as np
import torch


@dataclass(frozen=True, kw_only=True)
class _Config(Prompts, models.Inference):
    """The settings that an `Embedder` takes."""


class Embedder:
    """Turns queries and documents into vectors. Threads may share one: their calls take turns.

    `base` is where an adapter's base model is now, if it has moved. `settings` are lora_embed.py's flags for the model,
    the device and the prompts, such as `precision` or `max_length`. On several ranks, every method is collective.
    """

    def __init__(
        self,
        model: str | Path,
        world: distributed.World | None = None,
        base: str | None = None,
        for_export: bool = False,
        **settings: Any,
    ) -> None:
        saved = models.open_checkpoint(model, _Config, world, base, **settings)
        cfg = saved.cfg
        self.world = saved.world
        self.source = saved.source
        self._turn = threading.Lock()

        own_spec = layout.saved_with(saved.folder, self.source) if saved.adapter else None
        self.spec = layout.choose(self.source, own_spec, cfg.max_length, cfg)
        if not own_spec and not layout.describes_embedder(self.source.folder):
            problem = f"nothing says that {model} was trained to embed, so its pooling is a guess"
            mismatch(problem, "name an embedder, or save this one with sentence-transformers", cfg.allow_mismatch)
        self.width = self.spec.width
        packer = Packer(self.source.config, cfg.fast, self.world.device, self.world)
        self.encoder = TextEncoder(self.source, self.spec, packer)
        adapted = saved.load(lambda source: load_base(source, self.spec, cfg), for_export)
        self.vectorizer = Vectorizer(adapted, self.encoder).eval()
        self.vectors = Vectors(self.vectorizer, saved.token_budget(), self.world)

    @classmethod
    def from_flags(cls, model: str, cfg: Settings, world: distributed.World, base: str | None = None) -> "Embedder":
        """With those flags of the groups `Prompts`, `Device` and `Model` that a recipe's `cfg` has."""
        names = {field.name for field in fields(_Config)} - {"model"}
        settings: dict[str, Any] = {name: getattr(cfg, name, None) for name in names}
        return cls(model, world, base, **settings)

    def encode(self, texts: Sequence[Content], kind: Kind = "document") -> np.ndarray:
        """[texts, width] in fp32. `kind` chooses the prompt."""
        _check_list(texts, "texts")
        if kind not in get_args(Kind):
            raise UserError(f"kind must be query or document, not {kind!r}")
        with self._turn:
            return self.vectors.of(texts, kind).numpy()

    def similarity(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """[queries, documents] from what `encode` gave, by the model's own measure. Higher is more alike."""
        return self.spec.scores(torch.tensor(np.atleast_2d(queries)), torch.tensor(np.atleast_2d(documents))).numpy()

    def search(self, queries: Sequence[Content], documents: Sequence[Content], depth: int = 10) -> Iterator[Hits]:
        """Each query's `depth` best documents, in order. The documents' vectors wait on disk, so memory is bounded."""
        _check_list(queries, "queries")
        _check_list(documents, "documents")
        if depth < 1:
            raise UserError(f"depth must be above 0, not {depth}")
        with self._turn:
            index = Index(self.vectors, documents)
        with index:
            found = index.search(queries, depth)
            for _ in range(len(queries)):
                with self._turn:  # never held across the yield, as a caller may read no further
                    hits = next(found)
                yield hits


def _check_list(values: object, name: str) -> None:
    if isinstance(values, str):
        raise UserError(f"{name} must be a list")
