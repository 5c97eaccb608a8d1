"""Gemma 3 and Gemma 4."""

from engine import models
from engine.errors import UserError
from engine.rerank.vision.base import VisionFamily

from torch import Tensor, nn

_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)  # those that the model was trained with; its processor takes no other


class Gemma3(VisionFamily):
    """Every picture is one square of the same number of tokens, between blank lines."""

    tower = "model.vision_tower"
    projector = "model.multi_modal_projector"
    margin = "\n\n"
    type_ids = "token_type_ids"
    two_way_attention = True

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        self.each = self.config.mm_tokens_per_image
        self.longest = self.each + 2 + 2 * len(self.margin)  # a token for each newline, at worst
        self.options = {"do_pan_and_scan": False}  # as the stock processor has it
        if budget and budget < self.each:
            raise UserError(f"--image-tokens {budget}: this model takes {self.each} for every picture")

    def _placeholder_ids(self, width: int, height: int) -> list[int]:
        return [self.config.boi_token_id, *[self.token] * self.each, self.config.eoi_token_id]

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[pictures, patches, width]"""
        return tower(pixel_values=inputs["pixel_values"]).last_hidden_state


class Gemma4(VisionFamily):
    """A picture keeps its proportions, and is resized to fill one of five budgets."""

    tower = "model.vision_tower"
    projector = "model.embed_vision"
    tower_inputs = ("pixel_values", "image_position_ids")
    type_ids = "mm_token_type_ids"

    def __init__(self, source: models.Source, budget: int | None) -> None:
        super().__init__(source, budget)
        budget = budget or self.processor.max_soft_tokens
        if budget < min(_GEMMA4_BUDGETS):
            raise UserError(f"--image-tokens {budget}: this model needs {min(_GEMMA4_BUDGETS)} or more")
        self.budget = max(known for known in _GEMMA4_BUDGETS if known <= budget)
        self.longest = self.budget + 2
        self.options = {"max_soft_tokens": self.budget}
        self.two_way_attention = self.config.text_config.use_bidirectional_attention is not None

    def _placeholder_ids(self, width: int, height: int) -> list[int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch = self.processor.patch_size
        pooled = self.processor.pooling_kernel_size  # patches a token, each way
        height, width = get_aspect_ratio_preserving_size(height, width, patch, self.budget * pooled**2, pooled)
        features = [self.token] * (height * width // (patch * pooled) ** 2)
        return [self.config.boi_token_id, *features, self.config.eoi_token_id]

    def features(self, tower: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """[tokens, width]"""
        return tower(inputs["pixel_values"], pixel_position_ids=inputs["image_position_ids"]).last_hidden_state
