"""Choosing a scorer: the model that a `Spec` needs, and the module that goes around it."""

from engine import models
from engine.errors import UserError
from engine.models.loading import AutoClass, LoadConfig
from engine.rerank.inputs import InputBuilder
from engine.rerank.model import CrossEncoder, Pooled, Scorer, YesNo
from engine.rerank.picture_model import PictureSettings, VisionYesNo
from engine.rerank.spec import Spec
from engine.retrieval import pooled, sbert

import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto


def auto_class(source: models.Source, spec: Spec) -> AutoClass:
    """The class of transformers that loads a model to score as `spec` says."""
    config = source.config
    if spec.head:
        return pooled.auto_class(source)
    if spec.scorer == "cross-encoder":
        return transformers.AutoModelForSequenceClassification
    has_text_only_class = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if spec.scorer == "vision" or (hasattr(config, "vision_config") and not has_text_only_class):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load_base(source: models.Source, spec: Spec, cfg: LoadConfig) -> PreTrainedModel:
    """The model with the head that `spec` scores by. A cross-encoder that has none gets a new one."""
    if spec.head:
        return sbert.load_backbone(source, spec.head, cfg)
    auto = auto_class(source, spec)
    if spec.scorer != "cross-encoder":
        return models.load(source, cfg, auto)
    if source.has_classifier and source.config.num_labels > 2:
        raise UserError(f"--model {source.name} has {source.config.num_labels} labels, and a reranker needs 1 or 2")
    return models.load(source, cfg, auto, labels=() if source.has_classifier else ["relevant"])


def wrap(model: nn.Module, builder: InputBuilder, cfg: PictureSettings) -> Scorer:
    """The scorer that the builder's spec names, around a model with any adapter in place."""
    if builder.spec.head:
        return Pooled(model, builder)
    if builder.spec.scorer == "cross-encoder":
        return CrossEncoder(model, builder)
    if builder.spec.scorer == "vision":
        return VisionYesNo(model, builder, cfg)
    return YesNo(model, builder)
