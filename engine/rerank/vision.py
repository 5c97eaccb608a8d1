"""What is particular to each family of vision-language models."""

import functools
import math
from pathlib import Path
from typing import Any

from engine import models
from engine.data import pictures
from engine.data.pictures import Picture
from engine.errors import UserError, require

import numpy as np
import torch
import transformers
from torch import Tensor, nn

_SLOT_BITS = 20


def key(picture: Picture) -> int:
    return int(picture.digest[:10], 16)


def locate(ids: Any) -> tuple[Any, Any]:
    """The picture's key and the feature's number that each negative id stands for."""
    return (-1 - ids) >> _SLOT_BITS, (-1 - ids) & ((1 << _SLOT_BITS) - 1)


class Family:
    """Where a model keeps its parts, which tokens a picture becomes, and how to run the tower up to the projector."""

    tower: str
    projector: str
    language = "model.language_model"
    longest: int  # the most tokens that a picture takes, marks included
    advice = "The saved processor prepares pictures as training did."  # for the model card

    def __init__(self, source: models.Source, budget: int | None) -> None:
        require("PIL", "pictures")
        self.source, self.config, self.token = source, source.config, source.config.image_token_id
        self.options: dict[str, Any] = {}  # for the image processor
        self.layout = functools.cache(self._layout)

    def _layout(self, width: int, height: int) -> list[int]:
        """A picture's token ids, with the model's placeholder for each feature."""
        raise NotImplementedError

    def features(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        """The tower's output for one picture: all that the projector needs."""
        raise NotImplementedError

    def positions(self, ids: np.ndarray, shown: list[Picture]) -> np.ndarray | None:
        return None

    @functools.cached_property
    def processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self.source.folder, backend="pil")

    def pixels(self, image: Any) -> dict[str, Tensor]:
        return dict(self.processor(images=[image], return_tensors="pt", **self.options))

    def blank(self, width: int = 64, height: int = 64) -> Any:
        return require("PIL.Image", "pictures").new("RGB", (width, height), "white")

    def load(self, picture: Picture) -> dict[str, Tensor]:
        return self.pixels(pictures.load(picture.path))

    def stock_inputs(self, ids: Tensor, picture: Picture) -> dict[str, Tensor]:
        """What the model's own forward takes for our ids with one picture."""
        return {"input_ids": ids.masked_fill(ids < 0, self.token), **self.load(picture)}

    def save_processor(self, folder: Path, tokenizer: Any) -> None:
        """For an export, where training prepared pictures otherwise than the base model's processor does."""

    def ids(self, picture: Picture) -> list[int]:
        """Placeholders become negative ids that name the picture, so that only equal pictures count as a prefix."""
        ids = np.array(self.layout(picture.width, picture.height))
        slots = np.flatnonzero(ids == self.token)
        ids[slots] = -1 - (key(picture) << _SLOT_BITS) - np.arange(len(slots))
        return ids.tolist()


class Idefics3(Family):
    """SmolVLM. A budget below one tile's tokens shrinks the tile; one of five tiles or more splits the picture."""

    tower, projector, language = "model.vision_model", "model.connector", "model.text_model"

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        cell = self.config.vision_config.patch_size * self.config.scale_factor  # pixels a token, each way
        full = self.config.vision_config.image_size // cell
        side = min(full, math.isqrt(budget or full**2))
        across = max(1, min(4, math.isqrt((budget or 1) // full**2 - 1) if (budget or 0) > full**2 else 1))
        self.each, self.longest = side**2, (side**2 + 4) * (across**2 + (across > 1))
        self.options = {
            "do_image_splitting": across > 1,
            "size": {"longest_edge": across * side * cell},
            "max_image_size": {"longest_edge": side * cell},
        }

    def _layout(self, width: int, height: int) -> list[int]:
        tokenizer = self.source.tokenizer
        expander = transformers.Idefics3Processor(self.processor, tokenizer.stock, image_seq_len=self.each)
        grid = self.processor(images=[self.blank(width, height)], return_row_col_info=True, **self.options)
        return tokenizer.markup(expander.replace_image_token(grid, 0))[0]

    def features(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        return tower(pixel_values=inputs["pixel_values"][0]).last_hidden_state

    def save_processor(self, folder: Path, tokenizer: Any) -> None:
        images = type(self.processor).from_dict(self.processor.to_dict() | self.options)
        images.save_pretrained(folder)
        transformers.Idefics3Processor(images, tokenizer, self.each, tokenizer.chat_template).save_pretrained(folder)


class Llava(Family):
    tower, projector = "model.vision_tower", "model.multi_modal_projector"

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        vision = self.config.vision_config
        self.skip = int(self.config.vision_feature_select_strategy == "default")
        self.longest = (vision.image_size // vision.patch_size) ** 2 + ("clip" in vision.model_type) - self.skip
        if budget and budget < self.longest:
            raise UserError(f"--image-tokens {budget}: this model takes {self.longest} for every picture")

    def _layout(self, width: int, height: int) -> list[int]:
        return [self.token] * self.longest

    def features(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        # `output_hidden_states` takes them from inside the layers, past the hooks by which ZeRO-3 reduces gradients.
        hidden: list[Tensor] = []
        hooks = [
            layer.register_forward_pre_hook(lambda _, args: hidden.append(args[0])) for layer in tower.encoder.layers
        ]
        hooks.append(tower.encoder.register_forward_hook(lambda _, args, out: hidden.append(out.last_hidden_state)))
        tower(inputs["pixel_values"])
        for hook in hooks:
            hook.remove()
        return torch.cat([hidden[at][:, self.skip :] for at in np.atleast_1d(self.config.vision_feature_layer)], -1)


class Qwen2VL(Family):
    """Its projector lies inside its tower, and its positions have three axes."""

    tower, projector = "model.visual", "model.visual.merger"

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        self.budget, self.longest = budget or 256, (budget or 256) + 2
        self.cell = self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size
        self.options = {"do_resize": False, "budget": self.budget}
        self.advice = f"Resize pictures to whole cells of {self.cell} pixels, at most {self.budget} of them."

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Tokens down and across: the nearest to the picture's own size that the budget allows."""
        down, across = (max(1, round(length / self.cell)) for length in (height, width))
        if down * across > self.budget:
            pixels = math.sqrt(height * width / self.budget)  # a token, each way
            down, across = (min(self.budget, max(1, int(length / pixels))) for length in (height, width))
        return down, across

    def pixels(self, image: Any) -> dict[str, Tensor]:
        down, across = self._grid(*image.size)
        resized = image.resize((across * self.cell, down * self.cell), self.processor.resample)
        return dict(self.processor(images=[resized], return_tensors="pt", do_resize=False))

    def _layout(self, width: int, height: int) -> list[int]:
        features = [self.token] * math.prod(self._grid(width, height))
        return [self.config.vision_start_token_id, *features, self.config.vision_end_token_id]

    def features(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        with models.replaced(tower, "merger", nn.Identity()):
            return tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).last_hidden_state

    def stock_inputs(self, ids: Tensor, picture: Picture) -> dict[str, Tensor]:
        return super().stock_inputs(ids, picture) | {"mm_token_type_ids": (ids < 0).int()}

    def positions(self, ids: np.ndarray, shown: list[Picture]) -> np.ndarray:
        grids = {key(picture): self._grid(picture.width, picture.height) for picture in shown}
        positions = np.tile(np.arange(len(ids)), (3, 1))
        for start in np.flatnonzero((ids < 0) & (locate(ids)[1] == 0)):
            down, across = grids[locate(ids[start])[0]]
            end = start + down * across
            positions[:, start:end] = positions[0, start] + np.indices((1, down, across)).reshape(3, -1)
            positions[:, end:] -= down * across - max(down, across)
        return positions


FAMILIES = {"idefics3": Idefics3, "llava": Llava, "qwen2_vl": Qwen2VL}


def family(source: models.Source, budget: int | None) -> Family:
    if source.config.model_type not in FAMILIES:
        raise UserError(
            f"--model {source.name} is a {source.config.model_type}; pictures work with {', '.join(FAMILIES)}"
        )
    return FAMILIES[source.config.model_type](source, budget)
