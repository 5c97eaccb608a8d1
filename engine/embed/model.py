"""A backbone with all that turns a micro-batch into fp32 vectors, one for each text."""

from engine import models
from engine.batches import MicroBatch
from engine.embed.inputs import Text, TextEncoder
from engine.embed.spec import Spec
from engine.models.loading import LoadConfig
from engine.packing import Tokens
from engine.retrieval import pooled, probe, sbert

from torch import Tensor, nn
from transformers import PreTrainedModel


def load_base(source: models.Source, spec: Spec, cfg: LoadConfig) -> PreTrainedModel:
    """The backbone. If the head has weights the backbone holds it, so that the two train and are saved together."""
    return sbert.load_backbone(source, spec.head, cfg)


def unread(base: PreTrainedModel) -> list[str]:
    """The backbone's modules that no vector depends on, and that therefore must not train."""
    return [name for name, _ in base.named_children() if name == pooled.POOLER]


class Vectorizer(pooled.PooledModel):
    """Call it with what `collate` gives. `model` is from `load_base`, with any adapter in place."""

    def __init__(self, model: nn.Module, encoder: TextEncoder) -> None:
        base = models.base(model)
        for name in unread(base):  # it would run over every position of a packed row
            base.get_submodule(name).register_forward_pre_hook(lambda _, args: (args[0][:1], *args[1:]))
        super().__init__(model, encoder.packer)
        self.encoder = encoder
        self.spec = encoder.spec
        self.weightless_head = None if hasattr(base, pooled.ATTRIBUTE) else pooled.Head(self.spec.head)

    @property
    def head(self) -> nn.Module:
        """The pooling, and the layers after it."""
        return self.weightless_head or super().head

    def collate(self, batch: MicroBatch[Tokens]) -> pooled.Inputs:
        """The arguments of `forward`."""
        return self.inputs([piece.data for piece in batch.pieces])

    def probe_inputs(self) -> list[str]:
        """A query and a document."""
        return list(probe.LIVE_TEXTS[:2])

    def probe_arguments(self, texts: list[str]) -> pooled.Inputs:
        """For their vectors."""
        query, document = texts
        return self.inputs([self.encoder.tokens(Text(query, "query")), self.encoder.tokens(Text(document, "document"))])

    def forward(self, tokens: pooled.Inputs, read: pooled.Index, segments: pooled.Segments) -> Tensor:
        """[texts, width]."""
        return super().forward(tokens, read, segments)[:, : self.spec.width]
