"""A causal LM that gives each target's loss, and never holds the logits of a whole sequence."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from engine import models
from engine.errors import UserError
from engine.packing import Packer, Tokens
from engine.packing.layers import has_users_hook
from engine.sft.loss import OutputHead, token_losses

import deepspeed
import numpy as np
import peft
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.utils import ModelOutput

_PROBE_TOKENS = 12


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


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor | None  # None for an assignment to a part of a tensor


class _Traced(Tensor):
    """A tensor that notes what is done with it."""

    operations: list[_Operation]

    @staticmethod
    def of(tensor: Tensor, operations: list[_Operation]) -> "_Traced":
        traced = tensor.as_subclass(_Traced)
        traced.operations = operations
        return traced

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operations = next(leaf.operations for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Traced))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if func is Tensor.__setitem__:
                operations.append(_Operation(func, args, kwargs, None))
            elif isinstance(result, Tensor):
                result = result if isinstance(result, _Traced) else _Traced.of(result, operations)
                operations.append(_Operation(func, args, kwargs, result))
        return result


class Tape:
    """Records what a model does to its head's output, such as a soft cap or a scale, to replay it on each chunk.

    Give the model `start` in place of its head's output, and `stop` the tape with the logits that it returns.
    """

    def __init__(self, head_output: Tensor) -> None:
        self._noted: list[_Operation] = []
        self.start = _Traced.of(head_output.detach(), self._noted)
        self._end: Tensor = self.start
        self._operations: list[_Operation] = []

    def stop(self, logits: Tensor) -> None:
        """Raises ValueError, with the cause, if what led to `logits` can't be done again."""
        self._operations = list(self._noted)
        self._end = logits
        if not isinstance(logits, _Traced):
            raise ValueError("its logits are not made from its output head's")
        for operation in self._operations:
            for leaf in tree_leaves((operation.args, operation.kwargs)):
                is_other_tensor = isinstance(leaf, Tensor) and not isinstance(leaf, _Traced)
                if is_other_tensor and leaf.requires_grad:
                    raise ValueError("it changes its logits by something that trains")

    def play(self, head_output: Tensor) -> Tensor:
        """The logits for a head's output of shape [positions, vocabulary], which is left as it is."""
        if not self._operations:
            return head_output
        values = {id(self.start): head_output[None].clone()}  # some operations work in place
        for operation in self._operations:
            args, kwargs = tree_map_only(_Traced, lambda old: values[id(old)], (operation.args, operation.kwargs))
            values[id(operation.result)] = operation.function(*args, **kwargs)
        return values[id(self._end)][0]


class TokenLosses(nn.Module):
    """Wraps a model, with its adapter in place. `model` itself can still be called and generate as before."""

    def __init__(self, model: peft.PeftModel | PreTrainedModel, packer: Packer) -> None:
        super().__init__()
        self.model = model
        self._packer = packer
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

    def forward(
        self,
        tokens: dict[str, Any],
        read: tuple[Tensor, Tensor],
        targets: Tensor,
        temperature: float = 1.0,
    ) -> Tensor:
        """-log p(target) at each position that is read. `tokens` and `read` are from `Packer.collate`."""
        base = models.base(self.model)
        if has_users_hook({self.model, base, *base.get_output_embeddings().modules()}):  # it must be shown the logits
            logits = self.model(**tokens).logits[read]
            return nn.functional.cross_entropy(logits.float() / temperature, targets, reduction="none")
        hidden, tape = self._run_up_to_head(tokens)
        linear = self._linear()
        head = OutputHead(linear.weight, linear.bias, tape.play)
        if temperature != 1:
            head = head._replace(finish=lambda output: tape.play(output) / temperature)
        layer = self._token_layer()
        if layer is not None and not layer.disable_adapters:
            rows = layer.trainable_tokens_delta[layer.active_adapters[0]]
            head = head._replace(token_ids=self._token_ids, token_rows=rows)
        return token_losses(hidden[read], targets, head)

    def probe_inputs(self) -> list[int]:
        """Token ids from the common part of the vocabulary, and then a few whose rows train."""
        size = self._packer.config.vocab_size
        drawn = np.random.default_rng(0).integers(size // 8, size // 2, _PROBE_TOKENS).tolist()
        return [*drawn[1:], *self.trained_tokens[:4], drawn[0]]

    def probe_arguments(self, ids: list[int]) -> dict[str, Any]:
        """For the loss of each token after the first."""
        tokens, read = self._packer.collate([Tokens(np.array(ids[:-1]), np.arange(len(ids) - 1))])
        return {"tokens": tokens, "read": read, "targets": self._packer.tensor(ids[1:])}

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
