"""A causal LM that returns its summed loss, with logits only where there is a label and only a chunk at a time."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from engine import batches, log, models
from engine.distributed import World
from engine.errors import UserError
from engine.sft.chat import Encoder

import numpy as np
import torch
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 23


def _finish(config: Any, logits: Tensor) -> Tensor:
    """What some families do to their head's output."""
    if (scale := (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)) != 1:
        logits = logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return (logits / cap).tanh() * cap if cap else logits


class _ChunkedLoss(torch.autograd.Function):
    """The weighted sum of the tokens' losses, and each token's. A chunk's gradient is taken while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, mask: Tensor, config: Any, train: bool
    ) -> Any:
        wanted = [train and needed for needed in ctx.needs_input_grad[:3]]
        losses, by_hidden = [], []
        by_weight: Any = 0
        by_bias: Any = 0
        size = max(1, CHUNK_LOGITS * (16 if hidden.is_cuda else 1) // len(weight))
        for rows, labels, kept in zip(hidden.split(size), targets.split(size), mask.split(size), strict=True):
            logits = nn.functional.linear(rows, weight, bias).requires_grad_(any(wanted))
            with torch.enable_grad():
                loss = nn.functional.cross_entropy(_finish(config, logits.float()), labels, reduction="none")
            losses.append(loss.detach())
            if any(wanted):
                (grad,) = torch.autograd.grad(loss, logits, kept)
                by_hidden.append(grad @ weight)
                by_weight = by_weight + (grad.T @ rows).float() if wanted[1] else 0
                by_bias = by_bias + grad.float().sum(0) if wanted[2] else 0
        grads = torch.cat(by_hidden) if by_hidden else None, by_weight, by_bias
        ctx.grads, each = (
            [grad if needed else None for grad, needed in zip(grads, wanted, strict=True)],
            torch.cat(losses),
        )
        ctx.mark_non_differentiable(each)
        return (each * mask).sum(), each

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _: Any) -> tuple[Any, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(grad if grad is None else grad * outer for grad in grads), None, None, None, None


class LanguageModel(nn.Module):
    def __init__(self, model: Any, encoder: Encoder) -> None:
        super().__init__()
        self.model, self.encoder, self.checked = model, encoder, False
        base = models.base(model)
        head = models.active(base.get_output_embeddings())
        self.head_name = next((name for name, child in base.named_children() if models.active(child) is head), "")
        if not self.head_name:
            raise UserError(f"--model {base.name_or_path} is no causal LM with a plain output head")
        if type(head) is not nn.Linear:
            raise UserError("the output head must be a plain linear layer: an adapter on it can't be trained here")
        encoder.packer.install(base)

    def collate(self, batch: batches.MicroBatch) -> dict[str, Any]:
        sequences, targets = zip(*(piece.data for piece in batch.pieces), strict=True)
        tokens, read = self.encoder.packer.collate(sequences)
        mask = np.repeat(np.array([piece.weight > 0 for piece in batch.pieces], np.float32), list(map(len, targets)))
        tensor = self.encoder.packer.tensor
        return {"tokens": tokens, "read": read, "targets": tensor(np.concatenate(targets)), "mask": tensor(mask)}

    def forward(self, tokens: dict[str, Any], read: Any, targets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the losses, and each label's loss without a gradient."""
        base, found = models.base(self.model), []
        head, probe = models.active(base.get_output_embeddings()), mask.new_full((1, 1, 1), 20.0)

        def loss(hidden: Tensor) -> Any:
            return _ChunkedLoss.apply(
                hidden, head.weight, head.bias, targets, mask, base.config, torch.is_grad_enabled()
            )

        def instead_of_head(hidden: Tensor) -> Tensor:
            with models.replaced(head, "forward", loss):  # called as the module, so that ZeRO-3 fetches its weight
                found.extend(head(hidden[read]))
            return probe.clone()

        with models.replaced(base, self.head_name, instead_of_head):
            out = base(**tokens).logits
        if not self.checked and not torch.allclose(out, _finish(base.config, probe)):
            raise UserError(f"{type(base).__name__} changes its logits in a way that this recipe does not know")
        self.checked = True
        return found[0], found[1]


def evaluate(engine: Any, dev: Mapping[str, Sequence[Any]], cfg: Any, world: World, check: Any) -> dict[str, float]:
    """The mean loss over each dev set's taught tokens, and its perplexity."""

    def forward(batch: batches.MicroBatch) -> list[dict[str, float]]:
        each = engine(**engine.module.collate(batch))[1].cpu().split([len(piece.data[1]) for piece in batch.pieces])
        pairs = zip(batch.pieces, each, strict=True)
        return [{"loss": float(x.sum()) * bool(p.weight), "labels": p.weight, **p.counts} for p, x in pairs]

    values: dict[str, float] = {}
    for name, rows in dev.items():
        total = Counter[str]()
        for _, (counts,) in batches.predict(
            engine, rows, engine.module.encoder, forward, cfg.micro_tokens, world, check
        ):
            total.update(counts)
        if not total["labels"]:
            raise UserError(f"--dev {name}: every row is cut to nothing: raise --max-length")
        if total["rows cut"]:
            log.warn_once(
                f"{name}: {total['rows cut']:,} rows are cut, {total['rows cut to nothing']:,} of them to nothing"
            )
        loss = total["loss"] / total["labels"]
        values |= {f"{name}/loss": loss, f"{name}/perplexity": math.exp(min(loss, 700))}
    return values
