"""A checkpoint, an export or a stock model, loaded for scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from engine import distributed, log, models
from engine.config import Device, Model, Options, choose_precision
from engine.data import pictures
from engine.data.values import BadRow
from engine.errors import UserError
from engine.models import lora
from engine.packing import Packer
from engine.rerank import evaluation, formats, scorers, templates
from engine.rerank.groups import Group, Item
from engine.rerank.inputs import InputBuilder

import torch


@dataclass(frozen=True, kw_only=True)
class _Config(templates.Scoring, Options):
    """The settings of training that loading looks at."""


def _item(value: Any) -> Item:
    try:
        entry = formats.entry(value, "a query or document", may_be_empty=True)
        return Item(entry.text or "", tuple(map(pictures.describe, entry.images)))
    except BadRow as problem:
        raise UserError(str(problem)) from None


class Reranker:
    """`settings` are score_rerank.py's flags, such as `precision` or `max_length`."""

    def __init__(
        self, model: str | Path, world: distributed.World | None = None, base: str | None = None, **settings: Any
    ) -> None:
        self.world = world = world or distributed.alone("cuda" if torch.cuda.is_available() else "cpu")
        base, adapter = lora.base_and_adapter(model, base)
        cfg = _Config(model=base, **settings)
        budget = cfg.micro_tokens or (32768 if world.device.type == "cuda" else 2048)
        cfg = replace(cfg, precision=choose_precision(cfg.precision, world.device), full=adapter is None)  # type: ignore[arg-type]
        self.source = source = models.fetch(cfg, world)
        if change := lora.base_change(model, source):
            log.warn(change)
        saved = templates.saved_spec(Path(model)) if adapter else {}
        if adapter and not saved and adapter[0].task_type == "SEQ_CLS":
            saved = {"scorer": "cross-encoder"}
        self.spec = templates.choose(cfg, source, saved)
        self.builder = InputBuilder(source, self.spec, Packer(source.config, cfg.fast, world.device), budget)
        loaded = scorers.load_base(source, self.spec, cfg)
        if loaded.new_modules and not adapter:
            raise UserError(f"--model {model} has no trained {loaded.new_modules[0]}: its scores would be random")
        loaded = lora.attach(loaded, cfg, adapter).to(world.device).requires_grad_(False)
        self.scorer = scorers.wrap(loaded, self.builder, cfg).eval()

    @classmethod
    def from_flags(cls, model: str, cfg: Any, world: distributed.World, base: str | None = None) -> "Reranker":
        names = {spec.name for group in (templates.Scoring, Device, Model) for spec in fields(group)} - {"model"}
        return cls(model, world, base, **{name: getattr(cfg, name) for name in names})

    def score(
        self, query: Any, documents: Sequence[Any], instruction: str | None = None, listwise: int = 0
    ) -> list[float]:
        """A score for each document. A query or a document is a string, or a dict with `text` and `image`."""
        if isinstance(documents, str | dict):
            raise UserError("documents must be a list")
        group = Group(_item(query), list(map(_item, documents)), [0.0] * len(documents), instruction=instruction)
        ((_, scores),) = evaluation.score(self.scorer, [group], self.world, listwise=listwise)
        return scores

    def rank(self, query: Any, documents: Sequence[Any], **options: Any) -> list[tuple[int, float]]:
        """(place in `documents`, score), best first."""
        return sorted(enumerate(self.score(query, documents, **options)), key=lambda pair: -pair[1])
