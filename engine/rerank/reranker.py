"""A checkpoint, an export or a stock model, loaded for scoring."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.config import Settings
from engine.data import pictures as picture_files
from engine.data.values import BadRow
from engine.errors import UserError
from engine.packing import Packer
from engine.rerank import evaluation, scorers, templates
from engine.rerank.inputs import InputBuilder
from engine.rerank.spec import saved_spec
from engine.retrieval import entries
from engine.retrieval.groups import Group, Item

from transformers import PreTrainedModel

Content = str | Mapping[str, object]  # a text, or a dict with `text` and `image`


@dataclass(frozen=True, kw_only=True)
class _Config(templates.Scoring, models.Inference):
    """The settings that a `Reranker` takes."""


def _item(content: Content) -> Item:
    try:
        entry = entries.entry(content, "a query or document", may_be_empty=True)
        return Item(entry.text or "", tuple(map(picture_files.describe, entry.images)))
    except BadRow as problem:
        raise UserError(str(problem)) from None


class Reranker:
    """Scores documents for a query. Threads may share one: their calls take turns.

    `base` is where an adapter's base model is now, if it has moved. `pictures` asks a model that serves text too
    for its picture scorer. `settings` are score_rerank.py's flags, such as `precision` or `max_length`.
    """

    def __init__(
        self,
        model: str | Path,
        world: distributed.World | None = None,
        base: str | None = None,
        pictures: bool = False,
        for_export: bool = False,
        **settings: Any,
    ) -> None:
        saved = models.open_checkpoint(model, _Config, world, base, **settings)
        cfg = saved.cfg
        self.world = saved.world
        self.source = saved.source
        self._turn = threading.Lock()

        adapter = saved.folder if saved.adapter else None
        self.spec = templates.choose(cfg, self.source, saved_spec(adapter), pictures=pictures, adapter=adapter)
        packer = Packer(self.source.config, cfg.fast, self.world.device, self.world)
        self.builder = InputBuilder(self.source, self.spec, packer, saved.token_budget())

        def load_base(source: models.Source) -> PreTrainedModel:
            loaded = scorers.load_base(source, self.spec, cfg)
            if loaded.new_modules and not adapter:
                raise UserError(f"--model {model} has no trained {loaded.new_modules[0]}: its scores would be random")
            return loaded

        self.scorer = scorers.wrap(saved.load(load_base, for_export), self.builder, cfg).eval()

    @classmethod
    def from_flags(
        cls, model: str, cfg: Settings, world: distributed.World, base: str | None = None, pictures: bool = False
    ) -> "Reranker":
        """For a recipe whose `cfg` has the groups `Scoring`, `Device` and `Model`."""
        names = {field.name for field in fields(_Config)}
        settings = {name: getattr(cfg, name) for name in names - {"model"}}
        return cls(model, world, base, pictures, **settings)

    def score(
        self, query: Content, documents: Sequence[Content], instruction: str | None = None, listwise: int = 0
    ) -> list[float]:
        """A score for each document. With `listwise`, so many of the best are then ordered by one listwise prompt."""
        if isinstance(documents, str | Mapping):
            raise UserError("documents must be a list")
        group = Group(_item(query), list(map(_item, documents)), [0.0] * len(documents), instruction=instruction)
        with self._turn:
            [(_, scores)] = evaluation.score(self.scorer, [group], self.world, listwise=listwise)
        return scores

    def rank(self, query: Content, documents: Sequence[Content], **options: Any) -> list[tuple[int, float]]:
        """(place in `documents`, score), best first. `options` are those of `score`."""
        scores = self.score(query, documents, **options)
        return sorted(enumerate(scores), key=lambda entry: entry[1], reverse=True)
