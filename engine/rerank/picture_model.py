"""The yes/no scorer over text and pictures."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

from engine import log
from engine.batches import MicroBatch
from engine.packing import Path
from engine.patterns import matches
from engine.rerank.inputs import PICTURES, InputBuilder
from engine.rerank.model import YesNo
from engine.rerank.vision.base import key, locate
from engine.rerank.vision.loader import Loader
from engine.rerank.vision.tower import FrozenTower, moved
from engine.retrieval.pooled import Index

import numpy as np
import torch
from torch import Tensor, nn

OnDevice = Tensor | dict[str, Tensor]  # a picture: a frozen tower's features, or else the tower's inputs

_IMAGE_INPUTS = "zeroloop_images"  # the keyword under which `ImageInputs` pass through the model's own forward
_ABOVE_ALL_KEYS = 1 << 62


class PictureSettings(Protocol):
    """The flags that decide how a frozen tower is run."""

    @property
    def fast(self) -> bool:
        """Whether features may be cached."""

    @property
    def zero(self) -> int | None:
        """The ZeRO stage."""

    @property
    def image_cache_gb(self) -> float:
        """The cache's bound."""


@dataclass
class ImageInputs:
    """What the pictures of one call add to the language model's inputs."""

    is_feature: Tensor  # [rows, length, 1]
    embeddings: Tensor  # [rows, length, width], of which only the features count
    arguments: dict[str, Tensor | list[Tensor]]
    were_used: bool = False


def _put_pictures_in(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook before the language model, where the model's own forward has embedded the text and made its masks."""
    images: ImageInputs | None = kwargs.pop(_IMAGE_INPUTS, None)
    if images:
        kwargs["inputs_embeds"] = torch.where(images.is_feature, images.embeddings, kwargs["inputs_embeds"])
        kwargs |= images.arguments
        images.were_used = True
    return args, kwargs


class VisionYesNo(YesNo):
    """Each distinct picture goes through the projector once a call, and through a frozen tower once in all."""

    def __init__(self, model: nn.Module, builder: InputBuilder, cfg: PictureSettings) -> None:
        assert builder.family is not None
        if builder.family.two_way_attention and builder.packer.family:  # a packed row is causal throughout
            log.warn_once("this model attends both ways within a picture, so batches are sorted and padded")
            builder.packer.path = Path()
        super().__init__(model, builder)
        self.family = builder.family
        self.base.get_submodule(self.family.language).register_forward_pre_hook(_put_pictures_in, with_kwargs=True)

        tower = self.base.get_submodule(self.family.tower)
        device = builder.packer.device
        self.frozen: FrozenTower | None = None
        if cfg.fast and self._is_as_published(tower):
            self.frozen = FrozenTower(tower, self.family, device, cfg.zero == 3, cfg.image_cache_gb)
            log.say(
                f"the tower is frozen: features are cached in {self.frozen.folder}, up to {cfg.image_cache_gb:g} GB"
            )
        self.loader = self.frozen.loader if self.frozen else Loader(self.family.load, device, tower.dtype)
        self.family.loader = self.loader

    def _is_as_published(self, tower: nn.Module) -> bool:
        """Whether the tower neither trains nor has an adapter, so that its features depend on the base model alone."""
        for name, parameter in tower.named_parameters(prefix=self.family.tower):
            changed = parameter.requires_grad or "lora_" in name or "modules_to_save" in name
            if changed and not matches(name, self.family.projectors):
                return False
        return True

    @functools.cached_property
    def _filler(self) -> OnDevice:
        """A blank picture that no token reads, so that a rank without pictures makes the same collective calls."""
        pixels = self.family.pixels(self.family.blank())
        inputs = {name: pixels[name] for name in self.family.tower_inputs}
        return self.frozen.run(inputs) if self.frozen else moved(inputs, self.loader.device, self.loader.dtype)

    @functools.cached_property
    def _only_vision_trains(self) -> bool:
        """Then a call with no picture would have no graph to go back through."""
        trained = (name for name, parameter in self.base.named_parameters() if parameter.requires_grad)
        return all(matches(name, [self.family.tower, *self.family.projectors]) for name in trained)

    def collate(self, batch: MicroBatch) -> dict[str, Any]:
        """The arguments of `forward`."""
        inputs = super().collate(batch)
        if PICTURES not in batch.needs and not (self.training and self._only_vision_trains):
            return inputs
        by_key = {key(picture): picture for piece in batch.pieces for picture in piece.data.pictures}
        keys = sorted(by_key)
        shown = [by_key[each] for each in keys]
        pictures: list[OnDevice]
        if self.frozen:
            pictures = [self.frozen(picture) for picture in shown]
        else:
            loader = self.loader
            pictures = [moved(loader.get(picture).tensors, loader.device, loader.dtype) for picture in shown]
        first_rows = np.cumsum([0, *map(self.family.feature_count, shown)])
        inputs["pictures"] = pictures or [self._filler]
        inputs["starts"] = self.packer.tensor(np.array([[*keys, _ABOVE_ALL_KEYS], first_rows]))
        return inputs

    def forward(
        self,
        tokens: dict[str, Any],
        read: Index,
        pick: Index,
        pictures: list[Any] | None = None,
        starts: Tensor | None = None,
    ) -> Tensor:
        """`starts` has two rows: the keys of `pictures` in rising order, and where each one's features begin."""
        ids = tokens["input_ids"]
        tokens = tokens | {"input_ids": ids.masked_fill(ids < 0, self.family.token)}
        if not pictures or starts is None:
            return super().forward(tokens, read, pick)
        if self.family.two_way_attention and self.family.type_ids:
            tokens[self.family.type_ids] = (ids < 0).long()
        images = self._image_inputs(ids, pictures, starts)
        scores = super().forward(tokens | {_IMAGE_INPUTS: images}, read, pick)
        if not images.were_used:
            raise RuntimeError(f"{type(self.base).__name__} did not hand the pictures on to its language model")
        return scores

    def _image_inputs(self, ids: Tensor, pictures: list[Any], starts: Tensor) -> ImageInputs:
        # One call each of tower and projector, however many pictures this rank has: ZeRO-3 needs the same on all.
        if self.frozen:
            projected = self.family.project(self.base, torch.cat(pictures))
        else:
            projected = self.family.embed(self.base, self.family.join(pictures))

        known_keys, first_rows = starts
        keys, numbers = locate(ids.clamp(max=-1))
        rows = torch.where(ids < 0, first_rows[torch.searchsorted(known_keys, keys)] + numbers, 0)
        embeddings, *extras = (nn.functional.embedding(rows, each) for each in projected)
        is_feature = (ids < 0)[..., None]
        extras = [torch.where(is_feature, extra, 0) for extra in extras]
        return ImageInputs(is_feature, embeddings, self.family.language_inputs(extras))
