"""LLaVA."""

from contextlib import ExitStack

from engine import models
from engine.errors import UserError
from engine.rerank.vision.base import VisionFamily

import numpy as np
import torch
from torch import Tensor, nn


class Llava(VisionFamily):
    """Every picture takes the same number of tokens, which come from inner layers of the tower."""

    tower = "model.vision_tower"
    projector = "model.multi_modal_projector"

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        vision = self.config.vision_config
        if vision.model_type == "pixtral":
            raise UserError(f"--model {source.name} has a Pixtral tower, whose layout zeroloop does not know")
        patches = (vision.image_size // vision.patch_size) ** 2
        class_tokens = 1 if "clip" in vision.model_type else 0
        self.skip = 1 if self.config.vision_feature_select_strategy == "default" else 0  # first tokens left out
        self.longest = patches + class_tokens - self.skip
        if budget and budget < self.longest:
            raise UserError(f"--image-tokens {budget}: this model takes {self.longest} for every picture")

    def _placeholder_ids(self, width: int, height: int) -> list[int]:
        return [self.token] * self.longest

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[pictures, tokens, width], with the layers that the config names side by side."""
        # `output_hidden_states` takes them from inside the layers, past the hooks by which ZeRO-3 reduces gradients.
        hidden: list[Tensor] = []
        encoder = tower.get_submodule("encoder")
        with ExitStack() as hooks:
            for layer in encoder.get_submodule("layers").children():
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: hidden.append(args[0])))
            hooks.enter_context(encoder.register_forward_hook(lambda _, args, out: hidden.append(out[0])))
            tower(inputs["pixel_values"])
        chosen = np.atleast_1d(self.config.vision_feature_layer)
        return torch.cat([hidden[layer][:, self.skip :] for layer in chosen], dim=-1)
