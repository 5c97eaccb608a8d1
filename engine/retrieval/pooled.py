"""A bare backbone with the head that sentence-transformers puts after it: pooling, then a few small layers.

Each layer has the name, the settings and the weights of that library's module. All compute in fp32.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine import models
from engine.errors import UserError
from engine.models.loading import AutoClass
from engine.packing import Packer, Tokens

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

ATTRIBUTE = "score"  # under which the backbone holds its head, so that the two train and are saved together
POOLER = "pooler"  # BERT's own, which is never read
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

Layer = Mapping[str, Any]  # {"type": …, "config": …}, as in `Spec.head`
Index = tuple[Tensor, Tensor]  # into the first two axes of a tensor
Inputs = dict[str, Any]  # the keyword arguments of a call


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
class Segments:
    """Which rows of a flat list of hidden states belong to each sequence."""

    lengths: Tensor  # [sequences]
    positions: Tensor  # [rows]: each one's place in its sequence, from 0


class _Pooling(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.modes = _modes(config)

    def forward(self, states: Tensor, segments: Segments) -> Tensor:
        return torch.cat([_pool(mode, states, segments) for mode in self.modes], dim=1)


def _modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named
    if not modes or not set(modes) <= set(MODES):
        raise UserError(f"its pooling mode is {named}, and zeroloop knows {', '.join(MODES)}")
    return list(modes)


def _pool(mode: str, states: Tensor, segments: Segments) -> Tensor:
    lengths = segments.lengths

    def reduce(rows: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(rows, how, lengths=lengths, unsafe=True)  # its checks would wait for the device

    if mode == "cls":
        return states[lengths.cumsum(0) - lengths]
    if mode == "lasttoken":
        return states[lengths.cumsum(0) - 1]
    if mode == "weightedmean":
        weights = segments.positions[:, None] + 1.0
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

    def forward(self, states: Tensor, segments: Segments) -> Tensor:
        """[sequences, labels]."""
        states = states.float()
        for layer in self.layers:
            states = layer(states, segments) if isinstance(layer, _Pooling) else layer(states)
        return states

    def pool_one(self, hidden: Tensor, sequence: Tokens) -> Tensor:
        """The output for one sequence, from all its hidden states as [length, width]."""
        read = torch.tensor(sequence.read)
        return self(hidden[read], Segments(torch.tensor([len(read)]), read))[0]


class PackedModel(nn.Module):
    """A model that takes its batches from a `Packer`. The attribute `model` is in stored weights' names."""

    def __init__(self, model: nn.Module, packer: Packer) -> None:
        super().__init__()
        self.model = model
        self.packer = packer
        packer.install(self.base)

    @property
    def base(self) -> PreTrainedModel:
        """The transformers model, with any adapter's layers in place."""
        return models.base(self.model)

    def inputs(self, sequences: list[Tokens]) -> Inputs:
        """The arguments of `forward`: the model's own `tokens`, and which of its hidden states to `read`."""
        tokens, read = self.packer.collate(sequences)
        return {"tokens": tokens, "read": read}


class PooledModel(PackedModel):
    """A bare backbone and a `Head` over its hidden states: an embedder, or a reranker whose head ends in a score."""

    @property
    def head(self) -> nn.Module:
        """The backbone holds it, so that the two train and are saved together."""
        return self.base.get_submodule(ATTRIBUTE)

    def inputs(self, sequences: list[Tokens]) -> Inputs:
        """Adds which of the states that are read belong to each sequence."""
        reads = [sequence.read for sequence in sequences]
        lengths, positions = self.packer.tensors([len(read) for read in reads], np.concatenate(reads))
        return super().inputs(sequences) | {"segments": Segments(lengths, positions)}

    def forward(self, tokens: Inputs, read: Index, segments: Segments) -> Tensor:
        """[sequences, the head's outputs]."""
        return self.head(self.base(**tokens).last_hidden_state[read], segments)


def auto_class(source: models.Source) -> AutoClass:
    """The class of transformers that loads the model's backbone."""
    if source.config.model_type in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    if source.config.is_encoder_decoder:
        raise UserError(f"--model {source.name} has an encoder and a decoder, and of those only T5's kin can embed")
    return transformers.AutoModel


def modes(layers: Sequence[Layer]) -> list[str]:
    """The ways in which a head pools, in the order of their outputs."""
    return _modes(pooling(layers))


def pooling(layers: Sequence[Layer]) -> Mapping[str, Any]:
    """The settings of a head's one pooling layer."""
    return next(layer["config"] for layer in layers if layer["type"] == "Pooling")


def labels(layers: Sequence[Layer]) -> int | None:
    """How many logits a head gives for a sequence."""
    return next((layer["config"]["out_features"] for layer in reversed(layers) if layer["type"] == "Dense"), None)


def positions_read(layers: Sequence[Layer], first: int, length: int) -> np.ndarray:
    """Those that a head needs of a sequence of `length` tokens, of which it pools from `first` on."""
    used = modes(layers)
    first = min(first, length - 1)
    if used == ["cls"]:
        return np.array([first])
    if used == ["lasttoken"]:
        return np.array([length - 1])
    return np.arange(first, length)
