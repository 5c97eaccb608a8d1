"""The head that sentence-transformers puts after a bare backbone: pooling, then small layers down to a score.

Each layer has the name, the settings and the weights of that library's module. All compute in fp32.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import UserError

import numpy as np
import torch
from torch import Tensor, nn

ATTRIBUTE = "score"  # under which the backbone holds its head, so that the two train and are saved together
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

Layer = Mapping[str, Any]  # {"type": …, "config": …}, as in `Spec.head`


def linear32(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer in fp32. In bf16, scores that differ would round to ties."""
    return nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear32(input, self.weight, self.bias)


class _Norm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.layer_norm(input, self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)


@dataclass(frozen=True)
class Stretches:
    """Which rows of a flat list of hidden states belong to each sequence."""

    lengths: Tensor  # [sequences]
    positions: Tensor  # [rows]: each one's place in its sequence, from 0


class _Pooling(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.modes = _modes(config)

    def forward(self, states: Tensor, stretches: Stretches) -> Tensor:
        return torch.cat([_pool(mode, states, stretches) for mode in self.modes], dim=1)


def _modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named
    if not modes or not set(modes) <= set(MODES):
        raise UserError(f"its pooling mode is {named}, and zeroloop knows {', '.join(MODES)}")
    return modes


def _pool(mode: str, states: Tensor, stretches: Stretches) -> Tensor:
    lengths = stretches.lengths

    def reduce(rows: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(rows, how, lengths=lengths, unsafe=True)  # its checks would wait for the device

    if mode == "cls":
        return states[lengths.cumsum(0) - lengths]
    if mode == "lasttoken":
        return states[lengths.cumsum(0) - 1]
    if mode == "weightedmean":
        weights = stretches.positions[:, None] + 1.0
        return reduce(states * weights, "sum") / reduce(weights, "sum")
    if mode == "mean_sqrt_len_tokens":
        return reduce(states, "sum") / lengths[:, None].sqrt()
    if mode == "mean":
        return reduce(states, "sum") / lengths[:, None]
    return reduce(states, "max")


class _Dense(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = _Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = _activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else _Linear(*sizes, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        out = self.activation_function(self.linear(states))
        return out if self.residual is None else out + self.residual(states)


def _activation(path: str) -> nn.Module:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *nn.modules.activation.__all__):
        raise UserError(f"its activation function is {path}, and zeroloop runs only those of torch.nn")
    return getattr(nn, name)()


class _LayerNorm(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.norm = _Norm(config["dimension"])

    def forward(self, states: Tensor) -> Tensor:
        return self.norm(states)


class _Normalize(nn.Module):
    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.normalize(states, dim=-1)


def _build(layer: Layer) -> nn.Module:
    match layer["type"]:
        case "Pooling":
            return _Pooling(layer["config"])
        case "Dense":
            return _Dense(layer["config"])
        case "LayerNorm":
            return _LayerNorm(layer["config"])
        case "Dropout":
            return nn.Dropout(layer["config"]["dropout"])
        case "Normalize":
            return _Normalize()
    raise UserError(f"it has a {layer['type']} module, and zeroloop runs Pooling, Dense, LayerNorm, Dropout, Normalize")


class Head(nn.Module):
    """From the hidden states that are read, as [rows, width], to each sequence's logits. Its weights start empty."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        with torch.device("meta"):
            self.layers = nn.ModuleList(map(_build, layers))

    def forward(self, states: Tensor, stretches: Stretches) -> Tensor:
        """[sequences, labels]."""
        states = states.float()
        for layer in self.layers:
            states = layer(states, stretches) if isinstance(layer, _Pooling) else layer(states)
        return states


def pooling(layers: Sequence[Layer]) -> Mapping[str, Any]:
    """The settings of a head's one pooling layer."""
    return next(layer["config"] for layer in layers if layer["type"] == "Pooling")


def labels(layers: Sequence[Layer]) -> int | None:
    """How many logits a head gives for a sequence."""
    return next((layer["config"]["out_features"] for layer in reversed(layers) if layer["type"] == "Dense"), None)


def positions_read(layers: Sequence[Layer], first: int, length: int) -> np.ndarray:
    """Those that a head needs of a sequence of `length` tokens, of which it pools from `first` on."""
    modes = _modes(pooling(layers))
    first = min(first, length - 1)
    if modes == ["cls"]:
        return np.array([first])
    if modes == ["lasttoken"]:
        return np.array([length - 1])
    return np.arange(first, length)
