"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5. A *cell* is the square of patches that becomes one token."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine import models
from engine.data.pictures import Picture
from engine.rerank.vision.base import VisionFamily, key, locate

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULT_BUDGET = 256


class _Grid(NamedTuple):
    """A picture's size in cells."""

    down: int
    across: int

    @property
    def cells(self) -> int:
        return self.down * self.across


class _ByCell(nn.Module):
    """Stands in for a merger. Its patches stay as they are, but the tower can reorder them by cell, as it would."""

    def __init__(self, patches_a_cell: int) -> None:
        super().__init__()
        self.patches_a_cell = patches_a_cell

    def forward(self, patches: Tensor) -> Tensor:
        return patches.unflatten(0, (-1, self.patches_a_cell))


class Qwen2VL(VisionFamily):
    """A picture keeps its proportions. The projector lies inside the tower, and positions have three axes."""

    tower = "model.visual"
    projector = "model.visual.merger"
    tower_inputs = ("pixel_values", "image_grid_thw")
    type_ids = "mm_token_type_ids"

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        vision = self.config.vision_config
        self.budget = budget or _DEFAULT_BUDGET
        self.longest = self.budget + 2
        self.cell = vision.patch_size * vision.spatial_merge_size  # its side, in pixels
        self.options = {"do_resize": False, "budget": self.budget}
        self.advice = f"Resize pictures to whole cells of {self.cell} pixels, at most {self.budget} of them."

    def _grid(self, width: int, height: int) -> _Grid:
        """The nearest to the picture's own size that the budget allows."""
        own = _Grid(*(max(1, round(length / self.cell)) for length in (height, width)))
        return own if own.cells <= self.budget else self._largest_grid(width, height)

    def _largest_grid(self, width: int, height: int) -> _Grid:
        cell = math.sqrt(height * width / self.budget)
        return _Grid(*(min(self.budget, max(1, int(length / cell))) for length in (height, width)))

    def _placeholder_ids(self, width: int, height: int) -> list[int]:
        features = [self.token] * self._grid(width, height).cells
        return [self.config.vision_start_token_id, *features, self.config.vision_end_token_id]

    def positions(self, ids: np.ndarray, shown: list[Picture]) -> np.ndarray:
        """Time, row and column. Text counts up on all three, and goes on after a picture's longer side."""
        grids = {key(picture): self._grid(picture.width, picture.height) for picture in shown}
        keys, numbers = locate(ids)
        positions = np.tile(np.arange(len(ids)), (3, 1))
        for start in np.flatnonzero((ids < 0) & (numbers == 0)):
            grid = grids[keys[start]]
            end = start + grid.cells
            positions[:, start:end] = positions[0, start] + np.indices((1, *grid)).reshape(3, -1)
            positions[:, end:] -= grid.cells - max(grid)
        return positions

    def pixels(self, image: "Image") -> dict[str, Tensor]:
        """The image processor's outputs for the image at the size of its grid."""
        grid = self._grid(*image.size)
        resized = image.resize((grid.across * self.cell, grid.down * self.cell), self.processor.resample)
        return dict(self.processor(images=[resized], return_tensors="pt", do_resize=False))

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[patches, width]"""
        return tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).last_hidden_state

    def embed(self, model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
        """The tower calls its projector itself."""
        return _merged(model.get_submodule(self.tower), inputs)

    def save_processor(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """No setting of the stock processor gives our sizes, so the model card's `advice` has to."""


class LaterQwen(Qwen2VL):
    """From Qwen2.5-VL on. Pictures are sized as the stock processor does it, which also enlarges small ones.

    Qwen3-VL's tower has further mergers, for *deepstack* features, which are added after the first language layers.
    """

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        has_deepstack = self.config.model_type.startswith("qwen3_vl")
        self.deepstack = len(self.config.vision_config.deepstack_visual_indexes) if has_deepstack else 0
        most = self.budget * self.cell**2
        least = min(most, self.processor.size["shortest_edge"])
        self.options = {"size": {"shortest_edge": least, "longest_edge": most}}  # both are areas, in pixels
        self.advice = VisionFamily.advice

    @property
    def projectors(self) -> list[str]:
        """The merger, and one for each level of deepstack features."""
        return [self.projector, *(f"{self.tower}.deepstack_merger_list.{level}" for level in range(self.deepstack))]

    def _grid(self, width: int, height: int) -> _Grid:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        areas = self.options["size"]
        lengths = smart_resize(height, width, self.cell, areas["shortest_edge"], areas["longest_edge"])
        stock = _Grid(*(length // self.cell for length in lengths))
        # Its rounding can pass its own limit, for a very narrow picture or where the two areas are close.
        return stock if stock.cells <= self.budget else self._largest_grid(width, height)

    def projector_stand_in(self) -> nn.Module:
        """Qwen2.5-VL's tower works window by window, and puts cells back in order only after its merger."""
        return _ByCell(self.config.vision_config.spatial_merge_size**2)

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[patches, mergers, width], from a tower that has stand-ins for its mergers."""
        return torch.stack([cells.flatten(0, 1) for cells in _merged(tower, inputs)], dim=1)

    def project(self, model: nn.Module, features: Tensor) -> list[Tensor]:
        """Each merger's output."""
        mergers = map(model.get_submodule, self.projectors)
        return [merger(patches.contiguous()) for merger, patches in zip(mergers, features.unbind(1), strict=True)]

    def language_inputs(self, extras: list[Tensor]) -> dict[str, Tensor | list[Tensor]]:
        """The deepstack features, which are zero at text."""
        if not extras:
            return {}
        # The model adds them at `hidden[visual_pos_masks]`. A true mask would wait for the device, and would leave
        # the mergers out of the backward pass on a rank that has no picture. So we select whole rows.
        rows = torch.arange(len(extras[0]), device=extras[0].device)
        return {"visual_pos_masks": rows, "deepstack_visual_embeds": extras}

    def save_processor(self, folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
        """With our budget as its largest area."""
        self._save_settings(folder, self.options)


def _merged(tower: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
    """What each of the tower's mergers gives, in the order of the pictures' cells."""
    output = tower(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
    return [output.pooler_output, *output.get("deepstack_features", ())]
