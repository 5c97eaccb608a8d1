"""The three scorers. Each turns a micro-batch into flat fp32 scores, one for each candidate."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from engine import log, models, zero
from engine.batches import MicroBatch
from engine.config import POSITIVE, Settings, flag
from engine.errors import UserError
from engine.rerank import vision
from engine.rerank.inputs import PICTURES, InputBuilder
from engine.rerank.templates import Spec
from engine.rerank.tower import FrozenTower, moved

import numpy as np
import torch
import transformers
from torch import Tensor, nn

Mode = Literal["frozen", "lora", "full"]
Index = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class Vision(Settings):
    tower: Mode | None = flag(None, "How the vision tower trains. None: frozen, or fully with --full.")
    projector: Mode | None = flag(None, "How the projector trains. None: lora, or fully with --full.")
    language: Mode | None = flag(None, "How the language model trains. None: lora, or fully with --full.")
    tower_lr: float | None = flag(None, "Its own peak rate. None: --lr.", POSITIVE)
    projector_lr: float | None = flag(None, "Its own peak rate. None: --lr.", POSITIVE)
    language_lr: float | None = flag(None, "Its own peak rate. None: --lr.", POSITIVE)


def load_base(source: models.Source, spec: Spec, cfg: Any) -> Any:
    if spec.scorer != "cross-encoder":
        auto = (
            transformers.AutoModelForImageTextToText if spec.scorer == "vision" else transformers.AutoModelForCausalLM
        )
        return models.load(source, cfg, auto)
    has_head = (source.config.architectures or [""])[0].endswith("ForSequenceClassification")
    if has_head and source.config.num_labels > 2:
        raise UserError(f"--model {source.name} has {source.config.num_labels} labels, and a reranker needs 1 or 2")
    return models.load(source, cfg, transformers.AutoModelForSequenceClassification, () if has_head else ["relevant"])


def parts(model: Any, builder: InputBuilder, cfg: Any) -> tuple[list[str], list[str]]:
    """The modules of a vision-language model that train fully beside an adapter, and those that are frozen."""
    family, asked = builder.family, {part: getattr(cfg, part) for part in ("tower", "projector", "language")}
    if family is None:
        if any(getattr(cfg, name) for name in Vision.__annotations__):
            raise UserError("--tower, --projector, --language and their rates are for vision-language models")
        return [], []
    if cfg.full and "lora" in asked.values():
        raise UserError("--full trains no adapter: leave it out, and set the parts that train fully to full")
    paths = {part: [getattr(family, part)] for part in asked}
    if family.projector.startswith(family.tower):
        inside = (f"{family.tower}.{name}" for name, _ in model.get_submodule(family.tower).named_children())
        paths["tower"] = [path for path in inside if path != family.projector]
    paths["language"] += ["lm_head"] * cfg.full
    modes = {part: asked[part] or ("full" if cfg.full else "frozen" if part == "tower" else "lora") for part in asked}
    for part in (part for part in modes if modes[part] == "frozen" and getattr(cfg, f"{part}_lr")):
        raise UserError(f"--{part}-lr has no use while that part is frozen: set --{part} to lora or full")
    whole, frozen = (
        [path for part in asked if modes[part] == mode for path in paths[part]] for mode in ("full", "frozen")
    )
    return whole, frozen


def rates(builder: InputBuilder, cfg: Any) -> dict[str, float | None]:
    """Each part's own learning rate, by pattern. The projector comes first, as it may lie inside the tower."""
    names = ("projector", "tower", "language") if builder.family else ()
    return {getattr(builder.family, part): getattr(cfg, f"{part}_lr") for part in names}


def _linear32(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In bf16, scores that differ would round to ties."""
    return nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())


class _Scorer(nn.Module):
    """Everything happens inside `forward`, where ZeRO-3 expects the model's parts to be called."""

    def __init__(self, model: Any, builder: InputBuilder, cfg: Any) -> None:
        super().__init__()
        self.model, self.builder = model, builder
        builder.packer.install(self.base)

    @property
    def base(self) -> Any:
        return models.base(self.model)

    def collate(self, batch: MicroBatch) -> dict[str, Any]:
        """The arguments of `forward`."""
        tokens, read = self.builder.packer.collate([s for piece in batch.pieces for s in piece.data.sequences])
        return {"tokens": tokens, "read": read}


class CrossEncoder(_Scorer):
    """A sequence classifier with one label, or with two, of which the second means relevant."""

    def forward(self, tokens: dict[str, Any], read: Index) -> Tensor:
        base, last = self.base, models.last_layer(self.base)[1]
        with models.replaced(last, "forward", lambda hidden: _linear32(hidden, last.weight, last.bias)):
            if hasattr(base, "score"):  # a causal model, whose own pooling hunts for the padding id
                logits = base.score(base.base_model(**tokens).last_hidden_state[read])
            else:
                logits = base(**tokens).logits
        return (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).float()


class YesNo(_Scorer):
    """logit(yes) − logit(no) after the template, or in a listwise prompt the logit of each candidate's number."""

    def __init__(self, model: Any, builder: InputBuilder, cfg: Any) -> None:
        super().__init__(model, builder, cfg)
        self.words = [*builder.spec.answers, *builder.spec.numbers]
        head, self.rows = models.active(self.base.lm_head), None
        if type(head) is nn.Linear and not any(p.requires_grad for p in head.parameters()):
            with zero.whole(head.parameters()):  # once, so that ZeRO-3 never gathers the head for these few rows
                self.rows = [
                    p if p is None else p[self.words].to(builder.packer.device) for p in (head.weight, head.bias)
                ]

    def collate(self, batch: MicroBatch) -> dict[str, Any]:
        picks, row = [], 0
        for part in (piece.data for piece in batch.pieces):
            picks += [(row, 1 + at) if part.listed else (row + at, 0) for at in range(part.size)]
            row += len(part.sequences)
        return super().collate(batch) | {"pick": tuple(self.builder.packer.tensor(picks).T)}

    def _answer_logits(self, read: Index, hidden: Tensor) -> Tensor:
        hidden, head = hidden[read], models.active(self.base._modules["lm_head"])
        if self.rows:
            return _linear32(hidden, *self.rows)
        if type(head) is not nn.Linear:  # someone's adapter on the head
            return head(hidden)[:, self.words].float()

        def rows_only(x: Tensor) -> Tensor:
            return _linear32(x, head.weight[self.words], None if head.bias is None else head.bias[self.words])

        with models.replaced(head, "forward", rows_only):
            return head(hidden)

    def forward(self, tokens: dict[str, Any], read: Index, pick: Index) -> Tensor:
        # The model's own forward runs, so whatever it does to its logits (a cap, a scale) is done to ours.
        with models.replaced(self.base, "lm_head", functools.partial(self._answer_logits, read)):
            logits = self.base(**tokens).logits
        answers = len(self.builder.spec.answers)
        score = logits[:, :1] - logits[:, 1:2] if answers == 2 else logits[:, :1]
        return torch.cat([score, logits[:, answers:]], 1)[pick]


class VisionYesNo(YesNo):
    """Each distinct picture goes through the projector once a call, and through a frozen tower once in all."""

    def __init__(self, model: Any, builder: InputBuilder, cfg: Any) -> None:
        super().__init__(model, builder, cfg)
        assert builder.family is not None
        self.family = builder.family
        tower, self.frozen = self.base.get_submodule(self.family.tower), None
        names = [f"{self.family.tower}.{name}" for name, _ in tower.named_parameters()]
        own = [
            (n, p) for n, p in zip(names, tower.parameters(), strict=True) if not n.startswith(self.family.projector)
        ]
        if not cfg.fast or any(p.requires_grad or "lora_" in n or "modules_to_save" in n for n, p in own):
            return
        self.frozen = FrozenTower(tower, self.family, builder.packer.device, cfg.zero == 3, cfg.image_cache_gb)
        log.say(f"the tower is frozen: features are cached in {self.frozen.folder}, up to {cfg.image_cache_gb:g} GB")

    @functools.cached_property
    def _filler(self) -> Any:
        pixels = self.family.pixels(self.family.blank())
        return self.frozen.run(pixels) if self.frozen else pixels

    @functools.cached_property
    def _only_sight_trains(self) -> bool:
        """Then a call with no picture would have no graph to go back through."""
        trained = (name for name, parameter in self.base.named_parameters() if parameter.requires_grad)
        return all(name.startswith((self.family.tower, self.family.projector)) for name in trained)

    def collate(self, batch: MicroBatch) -> dict[str, Any]:
        inputs = super().collate(batch)
        if PICTURES in batch.needs or (self.training and self._only_sight_trains):
            shown = {vision.key(picture): picture for piece in batch.pieces for picture in piece.data.pictures}
            shown = dict(sorted(shown.items()))
            sizes = [sum(token < 0 for token in self.family.ids(picture)) for picture in shown.values()]
            # A rank with no picture takes the others' path with a blank one, whose features no token reads.
            inputs["pictures"] = list(map(self.frozen or self.family.load, shown.values())) or [self._filler]
            inputs["starts"] = self.builder.packer.tensor([[*shown, 1 << 62], np.cumsum([0, *sizes])])
        return inputs

    def forward(
        self, tokens: dict[str, Any], read: Index, pick: Index, pictures: Any = None, starts: Any = None
    ) -> Tensor:
        tokens = dict(tokens)
        ids = tokens.pop("input_ids")
        embedded = self.base.get_input_embeddings()(ids.masked_fill(ids < 0, self.family.token))
        if pictures:  # one call each of tower and projector, however many pictures this rank has
            if self.frozen:
                features = torch.cat(pictures)
            else:
                axis = {name: int(x.ndim == 5 or name == "pixel_attention_mask") for name, x in pictures[0].items()}
                pixels = {name: torch.cat([picture[name] for picture in pictures], axis[name]) for name in axis}
                tower = self.base.get_submodule(self.family.tower)
                features = self.family.features(tower, moved(pixels, embedded.device, embedded.dtype))
            projected = self.base.get_submodule(self.family.projector)(features).flatten(0, -2)
            keys, numbers = vision.locate(ids.clamp(max=-1))
            rows = (starts[1][torch.searchsorted(starts[0], keys)] + numbers) * (ids < 0)
            embedded = torch.where((ids < 0)[..., None], nn.functional.embedding(rows, projected), embedded)
        return super().forward(tokens | {"inputs_embeds": embedded}, read, pick)


SCORERS = {"cross-encoder": CrossEncoder, "yes-no": YesNo, "vision": VisionYesNo}


def wrap(model: Any, builder: InputBuilder, cfg: Any) -> Any:
    return SCORERS[builder.spec.scorer](model, builder, cfg)
