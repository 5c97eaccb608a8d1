"""What `engine.rerank.scorers` held about pictures, which is in `engine.rerank.vision` now."""

from typing import Any

from engine.rerank.inputs import InputBuilder
from engine.rerank.vision.parts import Mode, Vision, choose_parts, part_rates
from engine.rerank.vision.scorer import VisionYesNo

__all__ = ["Mode", "Vision", "VisionYesNo", "parts", "rates"]


def parts(model: Any, builder: InputBuilder, cfg: Any) -> tuple[list[str], list[str]]:
    """The modules of a vision-language model that train fully beside an adapter, and those that are frozen."""
    return choose_parts(model, builder.family, cfg, cfg.full)


def rates(builder: InputBuilder, cfg: Any) -> dict[str, float | None]:
    """Each part's own learning rate, by pattern."""
    return part_rates(builder.family, cfg)
