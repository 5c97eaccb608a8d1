"""A checkpoint, an export or a stock model, loaded for scoring."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.config import Device, Model, Options, Settings, choose_precision
from engine.data import pictures as picture_files
from engine.data.values import BadRow
from engine.errors import UserError
from engine.models import adapters, lora
from engine.models.export import check_checkpoint
from engine.packing import Packer
from engine.rerank import evaluation, scorers, templates
from engine.rerank.inputs import InputBuilder
from engine.retrieval import entries
from engine.retrieval.groups import Group, Item

import torch
from transformers import PreTrainedModel

Content = str | Mapping[str, object]  # a text, or a dict with `text` and `image`

_MICRO_TOKENS = {"cuda": 32768, "cpu": 2048}


@dataclass(frozen=True, kw_only=True)
class _Config(templates.Scoring, Options):
    """The settings of training that loading looks at."""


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
        **settings: Any,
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

        saved = templates.saved_spec(Path(model)) if adapter else {}
        self.spec = templates.choose(cfg, self.source, saved, pictures=pictures, adapter=model if adapter else None)
        packer = Packer(self.source.config, cfg.fast, device, self.world)
        budget = cfg.micro_tokens or _MICRO_TOKENS.get(device.type, _MICRO_TOKENS["cpu"])
        self.builder = InputBuilder(self.source, self.spec, packer, budget)

        loaded = self._load_base(cfg)
        if loaded.new_modules and not adapter:
            raise UserError(f"--model {model} has no trained {loaded.new_modules[0]}: its scores would be random")
        adapted = lora.attach(loaded, cfg, adapter).requires_grad_(False)
        torch.nn.Module.to(adapted, device)  # transformers' own `to` refuses some quantised models
        self.scorer = scorers.wrap(adapted, self.builder, cfg).eval()

    def _load_base(self, cfg: Options) -> PreTrainedModel:
        return scorers.load_base(self.source, self.spec, cfg)

    @classmethod
    def from_flags(
        cls, model: str, cfg: Settings, world: distributed.World, base: str | None = None, pictures: bool = False
    ) -> "Reranker":
        """For a recipe whose `cfg` has the groups `Scoring`, `Device` and `Model`."""
        names = {field.name for group in (templates.Scoring, Device, Model) for field in fields(group)}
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
