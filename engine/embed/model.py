"""A backbone with all that turns a micro-batch into fp32 vectors, one for each text."""

from pathlib import Path
from typing import Any

from engine import models
from engine.batches import MicroBatch
from engine.config import Options
from engine.embed.inputs import TextEncoder
from engine.embed.spec import Spec
from engine.errors import UserError
from engine.models.loading import AutoClass
from engine.packing import Tokens
from engine.rerank import layouts
from engine.retrieval import pooled

import numpy as np
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

_POOLER = "pooler"  # BERT's own, which is never read


def auto_class(source: models.Source) -> AutoClass:
    """The class of transformers that loads the model's backbone."""
    if source.config.model_type in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    if source.config.is_encoder_decoder:
        raise UserError(f"--model {source.name} has an encoder and a decoder, and of those only T5's kin can embed")
    return transformers.AutoModel


def load_head(folder: Path, spec: Spec, allow_pickle: bool = False) -> pooled.Head:
    """The pooling and the layers around it, with any weights that they have in `folder`."""
    empty = pooled.Head(spec.head)
    return layouts.load_head(folder, spec.head, allow_pickle) if empty.state_dict() else empty


def load_base(source: models.Source, spec: Spec, cfg: Options) -> PreTrainedModel:
    """The backbone. If the head has weights the backbone holds it, so that the two train and are saved together."""
    model = models.load(source, cfg, auto_class(source), read_elsewhere=[pooled.ATTRIBUTE, _POOLER])
    head = load_head(source.folder, spec, cfg.allow_pickle)
    if head.state_dict():
        model.add_module(pooled.ATTRIBUTE, head.to(model.device, model.dtype))
    return model


def unread(base: PreTrainedModel) -> list[str]:
    """The backbone's modules that no vector depends on, and that therefore must not train."""
    return [name for name, _ in base.named_children() if name == _POOLER]


class Vectorizer(nn.Module):
    """Call it with what `collate` gives. `model` is from `load_base`, with any adapter in place."""

    def __init__(self, model: nn.Module, encoder: TextEncoder) -> None:
        super().__init__()
        self.model = model
        self.encoder = encoder
        self.spec = encoder.spec
        self.weightless_head = None if hasattr(self.base, pooled.ATTRIBUTE) else pooled.Head(self.spec.head)
        for name in unread(self.base):  # it would run over every position of a packed row
            self.base.get_submodule(name).register_forward_pre_hook(lambda _, args: (args[0][:1], *args[1:]))
        encoder.packer.install(self.base)

    @property
    def base(self) -> PreTrainedModel:
        """The transformers model, with any adapter's layers in place."""
        return models.base(self.model)

    def collate(self, batch: MicroBatch[Tokens]) -> dict[str, Any]:
        """The arguments of `forward`: the model's own `tokens`, which hidden states to `read`, and whose those are."""
        sequences = [piece.data for piece in batch.pieces]
        packer = self.encoder.packer
        tokens, read = packer.collate(sequences)
        reads = [sequence.read for sequence in sequences]
        lengths, positions = packer.tensors([len(own) for own in reads], np.concatenate(reads))
        return {"tokens": tokens, "read": read, "stretches": pooled.Stretches(lengths, positions)}

    def forward(self, tokens: dict[str, Any], read: tuple[Tensor, Tensor], stretches: pooled.Stretches) -> Tensor:
        """[texts, width]."""
        head = self.weightless_head or self.base.get_submodule(pooled.ATTRIBUTE)
        states = self.base(**tokens).last_hidden_state[read]
        return head(states, stretches)[:, : self.spec.width]
