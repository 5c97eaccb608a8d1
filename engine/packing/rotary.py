"""Attention modules whose rotary embedding takes three kernels each way, and a fifth of transformers' memory traffic.

transformers has no hook for the rotation alone, so these classes stand in for the modules around it, with the same
parts under the same names.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

Angles = tuple[Tensor, Tensor]  # cosines and sines, [1, tokens, size], of which the second half repeats the first


def _turn(states: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Turn each pair of an element in a head's first half and its fellow in the second."""
    half = states.shape[-1] // 2
    out = states * cos
    out[..., :half].addcmul_(states[..., half:], sin[..., :half], value=-direction)
    out[..., half:].addcmul_(states[..., :half], sin[..., half:], value=direction)
    return out


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(states, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


class _Attention(nn.Module):
    config: PreTrainedConfig
    head_dim: int
    attention_dropout: float

    def _window(self) -> int | None:
        return getattr(self, "sliding_window", None)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, angles: Angles, kwargs: dict[str, Any]) -> Tensor:
        """From [1, tokens, heads, size] inputs to [1, tokens, width]."""
        cos, sin = (values.to(query.dtype).unsqueeze(2) for values in angles)
        query = _Rotation.apply(query, cos, sin)
        key = _Rotation.apply(key, cos, sin)
        out, _ = AttentionInterface()[self.config._attn_implementation](
            self,
            *(states.transpose(1, 2) for states in (query, key, value)),
            dropout=self.attention_dropout if self.training else 0.0,
            sliding_window=self._window(),
            **kwargs,
        )
        return out.flatten(2)


class _Llama(_Attention):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module

    def _heads(self, hidden: Tensor) -> list[Tensor]:
        return [part(hidden).unflatten(-1, (-1, self.head_dim)) for part in (self.q_proj, self.k_proj, self.v_proj)]

    def forward(self, hidden_states: Tensor, position_embeddings: Angles, **kwargs: Any) -> tuple[Tensor, None]:
        query, key, value = self._heads(hidden_states)
        return self.o_proj(self._attend(query, key, value, position_embeddings, kwargs)), None


class _Mistral(_Llama):
    def _window(self) -> int | None:
        return self.config.sliding_window


class _Qwen3(_Llama):
    q_norm: nn.Module
    k_norm: nn.Module

    def _heads(self, hidden: Tensor) -> list[Tensor]:
        query, key, value = super()._heads(hidden)
        return [self.q_norm(query), self.k_norm(key), value]


class _ModernBert(_Attention):
    Wqkv: nn.Module
    Wo: nn.Module
    out_drop: nn.Module

    def forward(self, hidden_states: Tensor, position_embeddings: Angles, **kwargs: Any) -> tuple[Tensor, None]:
        query, key, value = self.Wqkv(hidden_states).unflatten(-1, (3, -1, self.head_dim)).unbind(2)
        return self.out_drop(self.Wo(self._attend(query, key, value, position_embeddings, kwargs))), None


_STAND_INS = {
    "LlamaAttention": _Llama,
    "Qwen2Attention": _Llama,
    "MistralAttention": _Mistral,
    "Qwen3Attention": _Qwen3,
    "ModernBertAttention": _ModernBert,
}


def fuse_rotations(model: nn.Module, device: torch.device) -> None:
    """Switch the attention modules of a model that takes packed rows to these, if it is to run on a GPU."""
    if device.type != "cuda":
        return
    for module in model.modules():
        module.__class__ = _STAND_INS.get(type(module).__name__, type(module))
