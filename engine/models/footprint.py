"""What training a model holds in memory, counted by running its first layers on the meta device, where that is free."""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any

from engine import log
from engine.config import DTYPES, Lora, Options
from engine.config.memory import Footprint
from engine.packing import Path, blocks
from engine.patterns import matches

import peft
import torch
import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

_ATTENTION = "zeroloop_counted"
_QUANTISED_BYTES = {"nf4": 0.52, "int8": 1.0}  # of one weight, with its share of the scales


class _Keep(torch.autograd.Function):
    """Gives its first argument back, and saves the others as a fused kernel would."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *kept: Tensor) -> Tensor:
        ctx.save_for_backward(*kept)
        return out.view_as(out)


@dataclass(frozen=True)
class _Kernels:
    """How the real model will run. The meta device has no fused kernels, so stand-ins save what those save."""

    device: torch.device
    packed: bool
    varlen: bool

    def attention(
        self,
        _: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: object,
        dropout: float = 0.0,
        **more: object,
    ) -> tuple[Tensor, None]:
        heads, length = query.shape[1:3]
        out = query.new_empty(1, length, heads, value.shape[-1])
        kept = [query.clone(), key.clone(), value.clone(), out]
        unfused = self.packed and blocks.is_faster_unfused(self.device, query.dtype)
        if unfused and not dropout:  # each head's keys and values, the output, and the attention weights
            kept = [query.clone(), query.clone(), query.clone(), out]
            kept.append(query.new_empty(heads, length, min(length, blocks.LONGEST_UNFUSED)))
        elif not self.varlen:
            if dropout or self.device.type == "cuda":  # each query head gets its own keys and values
                kept[1:3] = [query.clone(), query.clone()]
            if self.packed:  # the blocks' output is copied back into the row
                kept.append(out.clone())
            else:  # the padding mask
                kept.append(query.new_empty(length, length))
            if dropout and self.device.type == "cpu":  # the attention weights, their mask, and the product
                kept.append(query.new_empty(3, heads, length, length))
        return _Keep.apply(out, *kept), None

    def install(self, model: PreTrainedModel) -> None:
        AttentionInterface.register(_ATTENTION, self.attention)
        for part in model.modules():
            if isinstance(part, PreTrainedModel):  # an encoder and a decoder may each have a copy of the config
                part.config._attn_implementation = _ATTENTION


class _Counted(Exception):
    """Ends the forward pass once the layers of interest have run."""


def _skeleton(config: PreTrainedConfig, cfg: Options) -> PreTrainedModel:
    """The model with no data in it."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    model = getattr(transformers, config.architectures[0])(config).to(DTYPES[cfg.precision])
    if cfg.dropout is not None:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = cfg.dropout
            if isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = cfg.dropout
    return model.train()


def _text_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The layers that tokens go through, without those of a vision tower."""
    text = model.get_decoder() if hasattr(model.config, "vision_config") else model
    return [module for module in text.modules() if isinstance(module, GradientCheckpointingLayer)]


def _linear_layers(layer: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in layer.named_modules() if isinstance(module, nn.Linear | Conv1D)}


def _add_adapter(layer: nn.Module, lora: Lora, dropout: float) -> int:
    """Give one layer its adapter, and return how many parameters that has."""
    names = list(_linear_layers(layer))
    chosen = [name for name in names if matches(name, lora.lora_targets)]
    config = peft.LoraConfig(
        r=lora.lora_rank,
        lora_dropout=dropout,
        use_dora=lora.lora_dora,
        target_modules=chosen or names,  # patterns that name whole layers match nothing within one
    )
    dtype = next(layer.parameters()).dtype
    peft.inject_adapter_in_model(config, layer).to(dtype)
    return sum(parameter.numel() for parameter in layer.parameters() if parameter.requires_grad)


def _saved_bytes(model: PreTrainedModel, layer: nn.Module, length: int) -> int:
    """What `layer` saves of one sequence, apart from weights and what earlier layers have saved already."""
    storages = {id(p.untyped_storage()): p.untyped_storage() for p in model.parameters()}
    totals = []

    def note(tensor: Tensor) -> Tensor:
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    def add_up(*_: object) -> None:
        totals.append(sum(storage.nbytes() for storage in storages.values()))
        if len(totals) == 2:
            raise _Counted

    layer.register_forward_pre_hook(add_up)
    layer.register_forward_hook(add_up)
    model.get_input_embeddings().requires_grad_()  # as under a prompt, or above any layer that trains
    ids = torch.zeros(1, length, dtype=torch.long)
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), contextlib.suppress(_Counted):
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **inputs)
    before, after = totals
    return after - before


def _count(config: PreTrainedConfig, parameters: int, cfg: Options, kernels: _Kernels) -> Footprint:
    size = DTYPES[cfg.precision].itemsize
    model = _skeleton(config, cfg)
    kernels.install(model)
    layers = _text_layers(model)
    sample = layers[:2][-1]  # a first layer may differ from the rest

    weights = float(parameters * size)
    if cfg.quantize:
        linear = (module for layer in layers for module in _linear_layers(layer).values())
        weights -= sum(p.numel() for module in linear for p in module.parameters()) * (
            size - _QUANTISED_BYTES[cfg.quantize]
        )

    trained = sum(p.numel() for name, p in model.named_parameters() if matches(name, cfg.hot_modules))
    model.requires_grad_(cfg.full)
    if cfg.full:
        trained = trained or parameters
    elif isinstance(cfg, Lora):
        adapter = _add_adapter(sample, cfg, cfg.dropout or 0.0) * len(layers)
        trained += adapter
        weights += adapter * size

    length = cfg.max_length or 512  # where attention is not fused, a token of the longest sequence costs most
    saved = _saved_bytes(model, sample, length) / length
    return Footprint(weights, trained, len(layers), saved, hidden=config.get_text_config().hidden_size * size)


def count(config: PreTrainedConfig, parameters: int, cfg: Options, device: torch.device) -> Footprint:
    """The footprint of a model with this config and so many parameters, trained as `cfg` says on `device`."""
    text = config.get_text_config()
    can_pack = cfg.fast and isinstance(cfg, Lora)  # prompt tuning pads
    paths = {Path.choose(config, can_pack, device, DTYPES[cfg.precision])}
    if hasattr(config, "vision_config"):  # some pad the rows that hold pictures
        paths.add(Path())
    try:
        with torch.device("meta"), torch.enable_grad():
            counts = [_count(config, parameters, cfg, _Kernels(device, bool(p.family), p.varlen)) for p in paths]
        return max(counts, key=lambda footprint: footprint.saved)
    except Exception as error:  # a model's own code, or one whose path depends on its data, as experts' does
        log.warn_once(f"{text.model_type}'s memory can't be counted ({type(error).__name__}), so the plan estimates it")
        return Footprint.assumed(cfg, parameters, text.hidden_size, text.num_hidden_layers)
