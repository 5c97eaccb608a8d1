"""Idefics3, SmolVLM and SmolVLM2."""

import math
from pathlib import Path

from engine import models
from engine.rerank.vision.base import VisionFamily

import transformers
from torch import Tensor, nn

_MOST_TILES_ACROSS = 4
_MARKS_A_TILE = 4  # at most


class Idefics3(VisionFamily):
    """A picture is shown whole as one square tile, and with a budget of five tiles or more, also cut into tiles.

    A budget below one tile's tokens shrinks the tile.
    """

    tower = "model.vision_model"
    projector = "model.connector"
    language = "model.text_model"
    picture_axis = 1

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        cell = self.config.vision_config.patch_size * self.config.scale_factor  # a token's side, in pixels
        full_side = self.config.vision_config.image_size // cell  # a tile's side, in tokens
        budget = budget or full_side**2
        side = min(full_side, math.isqrt(budget))
        spare_tiles = max(1, budget // full_side**2 - 1)  # beside the one that shows the whole
        across = min(_MOST_TILES_ACROSS, math.isqrt(spare_tiles))
        tiles = across**2 + 1 if across > 1 else 1

        self.each = side**2  # features a tile
        self.longest = (self.each + _MARKS_A_TILE) * tiles
        self.options = {
            "do_image_splitting": across > 1,
            "size": {"longest_edge": across * side * cell},
            "max_image_size": {"longest_edge": side * cell},
        }

    def _read_processor(self) -> transformers.BaseImageProcessor:
        # By way of AutoImageProcessor, transformers 5.17 wrongly asks for torchvision for these two.
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
        from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

        kind = SmolVLMImageProcessorPil if self.config.model_type == "smolvlm" else Idefics3ImageProcessorPil
        return kind.from_pretrained(self.source.folder)

    def _placeholder_ids(self, width: int, height: int) -> list[int]:
        tokenizer = self.source.tokenizer
        # SmolVLM2's own processor needs torchvision for its videos. It lays pictures out as this one does.
        expander = transformers.Idefics3Processor(self.processor, tokenizer.stock, image_seq_len=self.each)
        if self.options["do_image_splitting"]:
            grid = self.processor(images=[self.blank(width, height)], return_row_col_info=True, **self.options)
        else:
            grid = {"rows": [[0]], "cols": [[0]]}
        ids, _ = tokenizer.markup(expander.replace_image_token(grid, 0))
        return ids

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[tiles, patches, width]"""
        return tower(pixel_values=inputs["pixel_values"][0]).last_hidden_state

    def save_processor(self, folder: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        """With the size of our tiles, and their tokens."""
        self._save_settings(folder, self.options, image_seq_len=self.each)
