"""Each token's cross-entropy from its hidden state, with the logits of only a chunk of tokens in memory at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 23  # on a CPU; a GPU takes 16 times as many


class Head(NamedTuple):
    """An output head, and what the model does to its output.

    Where PEFT trains single tokens, `token_rows` stands in for the rows `token_ids` of `weight`.
    """

    weight: Tensor
    bias: Tensor | None = None
    finish: Callable[[Tensor], Tensor] = lambda logits: logits
    token_ids: Tensor | None = None
    token_rows: Tensor | None = None


def token_losses(hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
    """-log p(target) in fp32 for each row of `hidden`. Any function of these may be differentiated."""
    shift = None
    if head.token_rows is not None:
        shift = hidden @ (head.token_rows - head.weight[head.token_ids]).T
    return _Losses.apply(hidden, head.weight, head.bias, shift, targets, head, torch.is_grad_enabled())


class _Chunk(NamedTuple):
    tokens: slice
    losses: Tensor
    slopes: Tensor  # [tokens, vocabulary]: the gradient of each token's loss by the head's output, if asked for


def _chunks(hidden: Tensor, shift: Tensor | None, targets: Tensor, head: Head, with_slopes: bool) -> Iterator[_Chunk]:
    most_logits = CHUNK_LOGITS * 16 if hidden.is_cuda else CHUNK_LOGITS
    size = max(1, most_logits // len(head.weight))
    for start in range(0, len(hidden), size):
        tokens = slice(start, start + size)
        output = nn.functional.linear(hidden[tokens], head.weight, head.bias)
        if shift is not None and head.token_ids is not None:
            output.index_add_(1, head.token_ids, shift[tokens])
        with torch.enable_grad():
            logits = head.finish(output.requires_grad_(with_slopes).float()).float()
        log_probabilities = logits.log_softmax(1)
        wanted = targets[tokens, None]
        losses = -log_probabilities.gather(1, wanted)
        slopes = output.new_empty(0)
        if with_slopes:
            by_logits = log_probabilities.exp_().scatter_(1, wanted, torch.expm1(-losses))  # p, and p - 1 at the target
            (slopes,) = torch.autograd.grad(logits, output, by_logits)
        yield _Chunk(tokens, losses[:, 0], slopes)


class _Losses(torch.autograd.Function):
    """A token's loss depends on its own hidden state alone, so that gradient is taken while its logits exist, and only
    scaled in the backward pass. A head that trains needs the scales first: its logits are computed again then.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        shift: Tensor | None,
        targets: Tensor,
        head: Head,
        is_training: bool,
    ) -> Tensor:
        head_trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        with_slopes = is_training and not head_trains
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        by_hidden = torch.empty_like(hidden) if with_slopes else None
        by_shift = torch.empty_like(shift) if with_slopes and shift is not None else None
        for chunk in _chunks(hidden, shift, targets, head, with_slopes):
            losses[chunk.tokens] = chunk.losses
            if by_hidden is not None:
                by_hidden[chunk.tokens] = chunk.slopes @ weight
            if by_shift is not None:
                by_shift[chunk.tokens] = chunk.slopes[:, head.token_ids]
        if head_trains:
            ctx.head = head
            ctx.save_for_backward(hidden, shift, targets)
        else:
            ctx.head = None
            ctx.save_for_backward(by_hidden, by_shift)
        return losses

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.head is not None:
            hidden, shift, targets = ctx.saved_tensors
            return *_recomputed_gradients(hidden, shift, targets, ctx.head, scales), None, None, None
        by_hidden, by_shift = (None if slopes is None else slopes * scales[:, None] for slopes in ctx.saved_tensors)
        return by_hidden, None, None, by_shift, None, None, None


def _recomputed_gradients(
    hidden: Tensor, shift: Tensor | None, targets: Tensor, head: Head, scales: Tensor
) -> tuple[Tensor | None, ...]:
    """By the hidden states, the head's weight, its bias, and the shift."""
    by_hidden = torch.empty_like(hidden)
    by_shift = None if shift is None else torch.empty_like(shift)
    by_weight = torch.zeros_like(head.weight, dtype=torch.float32) if head.weight.requires_grad else None
    by_bias = None if head.bias is None else torch.zeros_like(head.bias, dtype=torch.float32)
    for chunk in _chunks(hidden, shift, targets, head, with_slopes=True):
        slopes = chunk.slopes.mul_(scales[chunk.tokens, None])
        by_hidden[chunk.tokens] = slopes @ head.weight
        if by_shift is not None:
            by_shift[chunk.tokens] = slopes[:, head.token_ids]
        if by_bias is not None:
            by_bias += slopes.sum(0, dtype=torch.float32)
        if by_weight is not None and slopes.dtype == torch.float32:
            by_weight.addmm_(slopes.T, hidden[chunk.tokens])
        elif by_weight is not None:
            by_weight += slopes.T @ hidden[chunk.tokens]
    return by_hidden, by_weight, by_bias, by_shift
