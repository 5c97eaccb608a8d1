"""What every family of vision-language models has to say about itself, and the usual answers."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from engine import files, models
from engine.data import pictures
from engine.data.pictures import Picture
from engine.errors import UserError, require
from engine.rerank.vision.loader import Loaded, Loader

import numpy as np
import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

if TYPE_CHECKING:
    from PIL.Image import Image

Ids = TypeVar("Ids", np.ndarray, Tensor)

_NUMBER_BITS = 20  # of a negative id, for the feature's number within its picture


def key(picture: Picture) -> int:
    """A number that stands for the picture's content."""
    return int(picture.digest[:10], 16)


def locate(ids: Ids) -> tuple[Ids, Ids]:
    """The picture's key and the feature's number that each negative id stands for."""
    packed = -1 - ids
    return packed >> _NUMBER_BITS, packed & ((1 << _NUMBER_BITS) - 1)


class VisionFamily:
    """Where a model keeps its parts, which tokens a picture becomes, and how its tower and projector are called.

    The rest is left to the model's own forward: masks, embedding scales, per-layer inputs, logit caps.
    """

    tower: str  # these three are module names
    projector: str
    language = "model.language_model"
    longest: int  # the most tokens that a picture takes, with the marks around it
    margin = ""  # text that the stock processor puts on both sides of a picture, to be tokenised with its neighbours
    tower_inputs: tuple[str, ...] = ("pixel_values",)  # what the tower reads of the image processor's outputs
    picture_axis = 0  # along which those are joined for several pictures
    type_ids: str | None = None  # the model's argument that marks a picture's features with 1, if it has one
    two_way_attention = False  # a picture's tokens also see the later ones of that picture
    advice = "The saved processor prepares pictures as training did."  # for the model card

    def __init__(self, source: models.Source, budget: int | None) -> None:
        require("PIL", "pictures")
        self.source = source
        self.config = source.config
        self.token: int = source.config.image_token_id  # the placeholder for one feature
        self.options: dict[str, Any] = {}  # where we ask the image processor for other than its saved settings
        self.placeholder_ids = functools.cache(self._placeholder_ids)
        self.loader: Loader | None = None  # the scorer sets it, as only that knows whether pixels are needed

    @property
    def projectors(self) -> list[str]:
        """The names of all modules that make up the projector."""
        return [self.projector]

    # Tokens

    def _placeholder_ids(self, width: int, height: int) -> list[int]:
        """A picture's token ids, with the model's placeholder for each feature."""
        raise NotImplementedError

    def ids(self, picture: Picture) -> list[int]:
        """Placeholders become negative ids that name the picture, so that only equal pictures count as a prefix."""
        ids = np.array(self.placeholder_ids(picture.width, picture.height))
        places = np.flatnonzero(ids == self.token)
        ids[places] = -1 - (key(picture) << _NUMBER_BITS) - np.arange(len(places))
        return ids.tolist()

    def feature_count(self, picture: Picture) -> int:
        """How many of the picture's tokens are features."""
        return self.placeholder_ids(picture.width, picture.height).count(self.token)

    def positions(self, ids: np.ndarray, shown: list[Picture]) -> np.ndarray | None:
        """A sequence's positions as [axes, length], or None where they are 0, 1, 2, …"""
        return None

    # Pixels

    @functools.cached_property
    def processor(self) -> BaseImageProcessor:
        """The model's image processor, in the form that needs no torchvision."""
        try:
            return self._read_processor()
        except OSError:
            raise UserError(
                f"--model {self.source.name} has no image processor: save the model's processor beside it"
            ) from None

    def _read_processor(self) -> BaseImageProcessor:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self.source.folder, backend="pil")

    def pixels(self, image: "Image") -> dict[str, Tensor]:
        """The image processor's outputs for one image."""
        return dict(self.processor(images=[image], return_tensors="pt", **self.options))

    def blank(self, width: int = 64, height: int = 64) -> "Image":
        """A white image."""
        return require("PIL.Image", "pictures").new("RGB", (width, height), "white")

    def load(self, picture: Picture) -> dict[str, Tensor]:
        """Decode a picture's file into the tower's inputs."""
        pixels = self.pixels(pictures.load(picture.path))
        return {name: pixels[name] for name in self.tower_inputs}

    def load_ahead(self, shown: Sequence[Picture]) -> list[Loaded]:
        """Get pictures ready while an earlier step runs. They stay in memory for as long as the result is held."""
        return self.loader.ahead(shown) if self.loader else []

    def join(self, inputs: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Several pictures' inputs as those of one call of the tower."""
        return {name: torch.cat([each[name] for each in inputs], self.picture_axis) for name in self.tower_inputs}

    # The model

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """The tower's output: all that the projector needs. Pictures follow one another along the first axis."""
        raise NotImplementedError

    def projector_stand_in(self) -> nn.Module:
        """What takes the place of a projector that lies inside a frozen tower."""
        return nn.Identity()

    def project(self, model: nn.Module, features: Tensor) -> list[Tensor]:
        """The embeddings as [tokens, width], followed by whatever else the language model takes for each token."""
        return [model.get_submodule(self.projector)(features).flatten(0, -2)]

    def embed(self, model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
        """As `project`, but from pixels, through the model's own tower."""
        return self.project(model, self.features(model.get_submodule(self.tower), inputs))

    def language_inputs(self, extras: list[Tensor]) -> dict[str, Tensor | list[Tensor]]:
        """The language model's arguments for what `project` gives beside embeddings, as [rows, length, width] each."""
        return {}

    # Export

    def stock_inputs(self, ids: Tensor, picture: Picture) -> dict[str, Tensor]:
        """What the model's own forward takes for our ids with one picture."""
        inputs = {"input_ids": ids.masked_fill(ids < 0, self.token), **self.load(picture)}
        if self.type_ids:
            inputs[self.type_ids] = (ids < 0).long()
        return inputs

    def save_processor(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """Have an export's processor prepare pictures as training did."""
        if self.options:
            self._save_settings(folder, self.options)

    def _save_settings(self, folder: Path, of_images: dict[str, Any], **of_processor: int) -> None:
        # Most families' whole processors can't be built without torchvision, so their file is edited as JSON.
        images = type(self.processor).from_dict(self.processor.to_dict() | of_images)
        images.save_pretrained(folder)
        path = folder / "processor_config.json"
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        settings |= of_processor
        settings["image_processor"] = json.loads(images.to_json_string())
        path.write_text(files.to_json(settings))
