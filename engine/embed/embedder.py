"""A checkpoint, an export or a stock model, loaded for embedding."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args

from engine import distributed, models
from engine.checkpoint.identity import mismatch
from engine.config import Device, Model, Options, Settings, choose_precision
from engine.embed import layout
from engine.embed.inputs import TextEncoder
from engine.embed.model import Vectorizer, load_base
from engine.embed.options import Prompts
from engine.embed.retrieval import Content, Hits, Index, Vectors
from engine.embed.spec import Kind
from engine.errors import UserError
from engine.models import adapters, lora
from engine.models.export import check_checkpoint
from engine.packing import Packer

import numpy as np
import torch
from transformers import PreTrainedModel


@dataclass(frozen=True, kw_only=True)
class _Config(Prompts, Options):
    """The settings of training that loading looks at."""


class Embedder:
    """Turns queries and documents into vectors. Threads may share one: their calls take turns.

    `base` is where an adapter's base model is now, if it has moved. `settings` are flags of lora_embed.py, such as
    `precision`, `max_length` or `query_prompt`. With a `world` of several ranks, every method is collective.
    """

    def __init__(
        self, model: str | Path, world: distributed.World | None = None, base: str | None = None, **settings: Any
    ) -> None:
        self.world = world or distributed.alone("cuda" if torch.cuda.is_available() else "cpu")
        self._turn = threading.Lock()
        device = self.world.device

        base_model, adapter = adapters.base_and_adapter(model, base)
        given = {name: value for name, value in settings.items() if value is not None}
        cfg = _Config(model=base_model, **(adapters.base_settings(model, base) | given))
        cfg = replace(cfg, precision=choose_precision(cfg.precision, device), full=adapter is None)
        self.source = models.fetch(cfg, self.world)
        check_checkpoint(Path(model), self.source, cfg, base)

        saved = layout.saved_with(Path(model), self.source) if adapter else None
        self.spec = layout.choose(self.source, saved, cfg.max_length, cfg)
        if not saved and not layout.describes_embedder(self.source.folder):
            problem = f"nothing says that {model} was trained to embed, so its pooling is a guess"
            mismatch(problem, "name an embedder, or save this one with sentence-transformers", cfg.allow_mismatch)
        self.width = self.spec.width
        self.encoder = TextEncoder(self.source, self.spec, Packer(self.source.config, cfg.fast, device, self.world))
        adapted = lora.attach(self._load_base(cfg), cfg, adapter).requires_grad_(False)
        torch.nn.Module.to(adapted, device)  # transformers' own `to` refuses some quantised models
        self.vectorizer = Vectorizer(adapted, self.encoder).eval()
        budget = cfg.micro_tokens or (32768 if device.type == "cuda" else 2048)
        self.vectors = Vectors(self.vectorizer, budget, self.world)

    def _load_base(self, cfg: Options) -> PreTrainedModel:
        return load_base(self.source, self.spec, cfg)

    @classmethod
    def from_flags(cls, model: str, cfg: Settings, world: distributed.World, base: str | None = None) -> "Embedder":
        """With those flags of the groups `Prompts`, `Device` and `Model` that a recipe's `cfg` has."""
        names = {field.name for group in (Prompts, Device, Model) for field in fields(group)} - {"model"}
        return cls(model, world, base, **{name: getattr(cfg, name, None) for name in names})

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
