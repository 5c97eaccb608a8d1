"""What `engine.sft.model` had."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine import batches, models
from engine.config import Options
from engine.distributed import World
from engine.released.sft_chat import Encoder
from engine.sft.evaluation import mean_losses
from engine.sft.loss import CHUNK_LOGITS
from engine.sft.model import TokenLosses
from engine.sft.rows import Row

import numpy as np
from deepspeed import DeepSpeedEngine
from torch import Tensor, nn

__all__ = ["CHUNK_LOGITS", "LanguageModel", "evaluate"]


class LanguageModel(TokenLosses):
    """A causal LM that returns its summed loss."""

    def __init__(self, model: nn.Module, encoder: Encoder) -> None:
        super().__init__(model, encoder.packer)
        self.encoder = encoder
        self.checked = True
        base = models.base(model)
        self.head_name = next(name for name, part in base.named_modules() if part is base.get_output_embeddings())

    def collate(self, batch: batches.MicroBatch[Any]) -> dict[str, Any]:
        """The arguments of `forward`."""
        packer = self.encoder.packer
        sequences, targets = zip(*(piece.data for piece in batch.pieces), strict=True)
        tokens, read = packer.collate(sequences)
        counts = np.array([piece.weight > 0 for piece in batch.pieces], np.float32)
        mask = packer.tensor(np.repeat(counts, [len(own) for own in targets]))
        return {"tokens": tokens, "read": read, "targets": packer.tensor(np.concatenate(targets)), "mask": mask}

    def forward(  # type: ignore[override]
        self, tokens: dict[str, Any], read: tuple[Tensor, Tensor], targets: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The sum of the losses, and each label's loss without a gradient."""
        losses = super().forward(tokens, read, targets)
        return (losses * mask).sum(), losses.detach()


def evaluate(
    engine: DeepSpeedEngine, dev: Mapping[str, Sequence[Row]], cfg: Options, world: World, check: Callable[[], None]
) -> dict[str, float]:
    """The mean loss over each dev set's taught tokens, and its perplexity."""

    def piece_losses(batch: batches.MicroBatch[Any]) -> list[float]:
        sizes = [len(piece.data[1]) for piece in batch.pieces]
        losses = engine(**engine.module.collate(batch))[1].cpu().split(sizes)
        return [float(own.sum()) if piece.weight else 0.0 for piece, own in zip(batch.pieces, losses, strict=True)]

    return mean_losses(engine, dev, engine.module.encoder, piece_losses, cfg.micro_tokens, world, check)
