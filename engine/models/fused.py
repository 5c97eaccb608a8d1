"""LoRA's linear layer in fewer passes over the activations."""

from typing import Any, NamedTuple

from engine.packing.layers import hook_tables

import peft
import torch
from torch import Tensor, nn
from torch.nn.functional import linear  # torch's own: ZeRO-3 later puts an autograd function under that name


class _Fused(torch.autograd.Function):
    """x Wᵀ + b + s (x Aᵀ) Bᵀ for a frozen W and b. The low-rank term is added inside a matrix product, both ways."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        low = rows.mm(a.t())
        ctx.save_for_backward(rows, weight, a, b, low)
        ctx.scale = scale
        out = linear(x, weight, bias)
        out.view(-1, out.shape[-1]).addmm_(low, b.t(), alpha=scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, a, b, low = ctx.saved_tensors
        grad_rows = grad.reshape(-1, grad.shape[-1])
        grad_low = torch.addmm(low, grad_rows, b, beta=0, alpha=ctx.scale)  # scaled within the product
        grad_a = grad_low.t().mm(rows)
        grad_b = torch.addmm(b, grad_rows.t(), low, beta=0, alpha=ctx.scale)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad_rows.mm(weight).addmm_(grad_low, a).view(*grad.shape[:-1], weight.shape[1])
        return grad_x, None, None, grad_a, grad_b, None


def _merging_pays(x: Tensor, weight: Tensor) -> bool:
    """With no graph and many rows, the low-rank term is cheaper to add to W. Half precision would round it away."""
    return not torch.is_grad_enabled() and weight.dtype == torch.float32 and x.shape[:-1].numel() > min(weight.shape)


class _Plain(NamedTuple):
    """A layer's parts, looked up once: that would cost the host more than a call's arithmetic."""

    name: str
    base: nn.Linear
    a: nn.Linear
    b: nn.Linear
    dropout: nn.Module
    hooks: list[dict[int, Any]]  # a user's hook on a part must fire, so the part is then called
    is_dora: bool


def _dora(x: Tensor, plain: _Plain, scale: float, magnitude: Tensor) -> Tensor:
    """PEFT's DoRA, whose own code can't be traced. The norm counts as a constant, as in the paper."""
    weight = plain.base.weight
    gain = magnitude / (weight + scale * plain.b.weight @ plain.a.weight).detach().norm(dim=1)
    dropped = plain.dropout(x)
    unbiased = nn.functional.linear(x, weight)
    of_dropped = unbiased if dropped is x else nn.functional.linear(dropped, weight)
    out = unbiased + (gain - 1) * of_dropped + gain * plain.b(plain.a(dropped) * scale)
    return out if plain.base.bias is None else out + plain.base.bias


class FusedLinear(peft.tuners.lora.Linear):
    """PEFT's layer, with its weights and its results. Whatever is not plain LoRA is left to PEFT's own code."""

    fused = True
    _plain: _Plain | None = None

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        """Add an adapter. The fused path is for a layer with one, that has no bias, and no variant but DoRA."""
        super().update_layer(*args, **kwargs)
        self._plain = None
        name, *others = self.lora_A
        is_known = not self.lora_variant or self.use_dora[name]
        if type(self.base_layer) is nn.Linear and not others and is_known and not self.lora_bias[name]:
            parts = self.base_layer, self.lora_A[name], self.lora_B[name], self.lora_dropout[name]
            self._plain = _Plain(name, *parts, hook_tables(parts), self.use_dora[name])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The base layer's output plus the adapter's."""
        plain = self._plain
        if args or kwargs or plain is None or not self._is_active(plain):
            return super().forward(x, *args, **kwargs)
        scale = self.scaling[plain.name]
        if torch.compiler.is_compiling():  # the compiler fuses what it can
            if plain.is_dora:
                return _dora(x, plain, scale, self.lora_magnitude_vector[plain.name].weight)
            return plain.base(x) + plain.b(plain.a(plain.dropout(x)) * scale)

        weight, bias, a, b = plain.base.weight, plain.base.bias, plain.a.weight, plain.b.weight
        base_trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        drops = self.training and type(plain.dropout) is not nn.Identity and plain.dropout.p
        if plain.is_dora or base_trains or drops or any(plain.hooks):
            return super().forward(x)
        if _merging_pays(x, weight):
            return nn.functional.linear(x, weight.addmm(b, a, alpha=scale), bias)
        return _Fused.apply(x, weight, bias, a, b, scale)

    def _is_active(self, plain: _Plain) -> bool:
        """Whether that adapter is on and not merged, and the layer under it has not been replaced."""
        is_on = not self._disable_adapters and self._active_adapter in (plain.name, [plain.name])
        return is_on and not self.merged_adapters and self._modules["base_layer"] is plain.base
