"""A causal LM that gives each target's loss, and never holds the logits of a whole sequence."""

from typing import Any, cast

from engine import models
from engine.errors import UserError
from engine.packing import Packer
from engine.sft.logits import Tape
from engine.sft.loss import Head, token_losses

import deepspeed
import peft
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ModelOutput


def _sees_later_tokens(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config()
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:  # BERT and its kin, and XLM
        return not (getattr(config, "is_decoder", False) or getattr(config, "causal", False))
    return (
        getattr(config, "use_bidirectional_attention", False) in (True, "all")
        or getattr(config, "is_causal", True) is False
        or getattr(config, "attn_type", None) == "bi"
    )


def _require_causal_lm(model: PreTrainedModel) -> None:
    refusal = f"--model {model.name_or_path} is no causal LM"
    if _sees_later_tokens(model):
        raise UserError(f"{refusal}: each position sees the tokens after it, and so the one that it should predict")
    if model.get_output_embeddings() is None:
        raise UserError(f"{refusal} with a plain output head")
    if getattr(model, "new_modules", None):
        raise UserError(f"{refusal}: it has no weights for {model.new_modules[0]}, which would start at random")


class TokenLosses(nn.Module):
    """Wraps a model, with its adapter in place. `model` itself can still be called and generate as before."""

    def __init__(self, model: peft.PeftModel | PreTrainedModel, packer: Packer) -> None:
        super().__init__()
        self.model = model
        base = models.base(model)
        _require_causal_lm(base)
        if type(self._linear()) is not nn.Linear:
            raise UserError("the output head must be a plain linear layer: an adapter on it can't be trained here")

        head_parameters = list(self._linear().parameters())
        token_ids = None
        tokens = self._token_layer()
        if tokens is not None:
            (name,) = tokens.active_adapters
            head_parameters.append(tokens.trainable_tokens_delta[name])
            token_ids = packer.tensor(tokens.token_indices[name])
        self._token_ids = token_ids
        for parameter in head_parameters:  # `forward` reads them, so ZeRO-3 must have them whole here
            deepspeed.zero.register_external_parameter(self, parameter)
        packer.install(base)

    def forward(self, tokens: dict[str, Any], read: tuple[Tensor, Tensor], targets: Tensor) -> Tensor:
        """-log p(target) at each position that is read. `tokens` and `read` are from `Packer.collate`."""
        hidden, tape = self._run_up_to_head(tokens)
        linear = self._linear()
        head = Head(linear.weight, linear.bias, tape.play)
        layer = self._token_layer()
        if layer is not None and not layer.disable_adapters:
            rows = layer.trainable_tokens_delta[layer.active_adapters[0]]
            head = head._replace(token_ids=self._token_ids, token_rows=rows)
        return token_losses(hidden[read], targets, head)

    @property
    def trains_head(self) -> bool:
        """Whether the whole output head trains."""
        return self._linear().weight.requires_grad

    @property
    def trained_tokens(self) -> list[int]:
        """The tokens whose rows of the head train on their own."""
        layer = self._token_layer()
        if layer is None:
            return []
        (name,) = layer.active_adapters
        return list(layer.token_indices[name]) if layer.trainable_tokens_delta[name].requires_grad else []

    def _run_up_to_head(self, tokens: dict[str, Any]) -> tuple[Tensor, Tape]:
        """The head's input, and what the model does to its output. The head itself gets no positions."""
        base = models.base(self.model)
        head = base.get_output_embeddings()
        inputs: list[Tensor] = []
        tapes: list[Tape] = []

        def before_head(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            inputs.append(args[0])
            return args[0].detach()[:, :0]

        def after_head(_: nn.Module, args: object, output: Tensor) -> Tensor:
            tapes.append(Tape(output))
            return tapes[-1].start

        def after_model(_: nn.Module, args: object, output: ModelOutput) -> tuple[()]:
            try:
                if len(tapes) != 1:
                    raise ValueError(f"it calls its output head {len(tapes)} times")
                tapes[0].stop(output.logits)
            except ValueError as error:
                raise UserError(f"{type(base).__name__} can't be fine-tuned here: {error}") from None
            return ()

        with (
            head.register_forward_pre_hook(before_head, prepend=True),
            head.register_forward_hook(after_head),
            base.register_forward_hook(after_model, prepend=True),
        ):
            base(**tokens)
        return inputs[0], tapes[0]

    def _token_layer(self) -> TrainableTokensLayer | None:
        """PEFT's layer that trains single rows of the head."""
        return getattr(models.base(self.model).get_output_embeddings(), "token_adapter", None)

    def _linear(self) -> nn.Linear:
        tokens = self._token_layer()
        if tokens is not None:
            return tokens.base_layer
        return cast(nn.Linear, models.active(models.base(self.model).get_output_embeddings()))
