"""The kinds of model that can take packed rows, where their layers are, and the path that a model takes."""

import re
from typing import NamedTuple

from engine.packing import varlen

import torch
from transformers import PreTrainedConfig, PreTrainedModel


class Family(NamedTuple):
    """Models whose layers are laid out alike."""

    layers: str  # the list of layers, from the backbone
    causal: bool
    per_token: tuple[str, ...]  # parts of a layer that no other position depends on once it is the last

    def backbone(self, model: PreTrainedModel) -> PreTrainedModel:
        """The model without its head and its towers."""
        return model.get_decoder() if self.causal else model.base_model


_BERT = Family("encoder.layer", False, ("attention.self.query", "attention.output", "intermediate", "output"))
_LLAMA = Family("layers", True, ("self_attn.q_proj", "self_attn.o_proj", "mlp"))
_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "electra")
_LIKE_LLAMA = (
    *("llama", "mistral", "ministral", "mixtral", "gemma", "gemma3_text", "smollm3", "granite", "cohere"),
    *("olmo2", "olmo3", "starcoder2", "glm4", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
)

# An entry says only what to try: the start-up comparison decides. Any other model is padded, as what packing would
# break in it (a cap on attention, chunks, a recurrence) need not show on a few short rows.
FAMILIES = {
    **dict.fromkeys(_LIKE_BERT, _BERT),
    **dict.fromkeys(_LIKE_LLAMA, _LLAMA),
    "phi3": Family("layers", True, ("self_attn.o_proj", "mlp")),
    "modernbert": Family("layers", False, ("attn.Wo", "mlp")),
}


class Path(NamedTuple):
    """How a model's calls are computed. The memory plan and the packer both get it from `choose`."""

    family: Family | None = None  # None where rows are padded
    varlen: bool = False  # attention is flash attention's variable-length kernel

    @classmethod
    def choose(cls, config: PreTrainedConfig, fast: bool, device: torch.device, dtype: torch.dtype) -> "Path":
        """The fastest that this model, device and precision allow. The start-up check may yet reject it."""
        family = family_of(config) if fast else None
        if family is None:
            return cls()
        text = config.get_text_config()
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        dropout = getattr(text, "attention_dropout", 0) or getattr(text, "attention_probs_dropout_prob", 0)
        return cls(family, varlen.can_run(device, dtype, head_size, float(dropout)))


def family_of(config: PreTrainedConfig) -> Family | None:
    """The model's family, or None where it has none or is set up otherwise than packing assumes."""
    text = config.get_text_config()
    family = FAMILIES.get(text.model_type)
    if family is None or getattr(config, "auto_map", None) or _rotation_follows_length(text):
        return None
    if text.model_type == "qwen2_moe" and text.use_sliding_window:  # it does not tell the attention of its window
        return None
    if family.causal:
        is_flipped = getattr(text, "use_bidirectional_attention", False) or not getattr(text, "is_causal", True)
    else:
        is_flipped = getattr(text, "is_decoder", False)
    return None if is_flipped else family


def _rotation_follows_length(config: PreTrainedConfig) -> bool:
    """Then a sequence's positions would be encoded by how long its neighbours are."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_kind_of_layer = [value for value in rope.values() if isinstance(value, dict)]
    return any(each.get("rope_type") in ("dynamic", "longrope") for each in (rope, *by_kind_of_layer))


def first_position(config: PreTrainedConfig) -> int:
    """The RoBERTa family counts positions from after its padding id."""
    return config.pad_token_id + 1 if re.search("roberta|camembert|mpnet", config.model_type) else 0
