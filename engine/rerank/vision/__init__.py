"""Vision-language models as rerankers.

Such a model has three parts: a *tower* that turns pixels into features, a *projector* that turns those into
embeddings, and the *language* model. A `VisionFamily` holds what is particular to one kind of model.
"""

from engine import models
from engine.errors import UserError
from engine.rerank.vision.base import VisionFamily, key, locate
from engine.rerank.vision.gemma import Gemma3, Gemma4
from engine.rerank.vision.llava import Llava
from engine.rerank.vision.qwen import LaterQwen, Qwen2VL
from engine.rerank.vision.smolvlm import Idefics3

__all__ = [
    "FAMILIES",
    "Gemma3",
    "Gemma4",
    "Idefics3",
    "LaterQwen",
    "Llava",
    "Qwen2VL",
    "VisionFamily",
    "family",
    "key",
    "locate",
]

# The model types that take pictures. The tests hold each to its stock processor's ids and its stock model's scores.
FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "llava": Llava,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": LaterQwen,
    "qwen3_vl": LaterQwen,
    "qwen3_vl_moe": LaterQwen,
    "qwen3_5": LaterQwen,
    "qwen3_5_moe": LaterQwen,
    "smolvlm": Idefics3,
}


def family(source: models.Source, budget: int | None) -> VisionFamily:
    """The model's family, for pictures of at most `budget` tokens. None is the family's default."""
    model_type = source.config.model_type
    if model_type not in FAMILIES:
        raise UserError(
            f"--model {source.name} is a {model_type}, whose picture tokens zeroloop does not know; "
            f"pictures work with {', '.join(FAMILIES)}"
        )
    if source.config.vision_config is None:
        raise UserError(f"--model {source.name} was saved without its vision tower, so it takes no pictures")
    return FAMILIES[model_type](source, budget)
