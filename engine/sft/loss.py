"""Each token's cross-entropy from its hidden state, with the logits of only a chunk of tokens in memory at a time."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

CHUNK_LOGITS = 1 << 23  # on a CPU; a GPU takes 16 times as many


class OutputHead(NamedTuple):
    """An output head, and what the model does to its output.

    Where PEFT trains single tokens, `token_rows` stands in for the rows `token_ids` of `weight`.
    """

    weight: Tensor
    bias: Tensor | None = None
    finish: Callable[[Tensor], Tensor] = lambda logits: logits
    token_ids: Tensor | None = None
    token_rows: Tensor | None = None


def token_losses(hidden: Tensor, targets: Tensor, head: OutputHead) -> Tensor:
    """-log p(target) in fp32 for each row of `hidden`. Any function of these may be differentiated."""
    shift = None
    if head.token_rows is not None:
        shift = hidden @ (head.token_rows - head.weight[head.token_ids]).T
    return _Losses.apply(hidden, head.weight, head.bias, shift, targets, head, torch.is_grad_enabled())


class _Chunk(NamedTuple):
    tokens: slice
    losses: Tensor
    grad_output: Tensor  # [tokens, vocabulary]: d(token's loss) / d(head's output), if asked for


def _chunks(
    hidden: Tensor, shift: Tensor | None, targets: Tensor, head: OutputHead, with_grads: bool
) -> Iterator[_Chunk]:
    most_logits = CHUNK_LOGITS * 16 if hidden.is_cuda else CHUNK_LOGITS
    size = max(1, most_logits // len(head.weight))
    for start in range(0, len(hidden), size):
        tokens = slice(start, start + size)
        output = nn.functional.linear(hidden[tokens], head.weight, head.bias)
        if shift is not None and head.token_ids is not None:
            output.index_add_(1, head.token_ids, shift[tokens])
        with torch.enable_grad():
            logits = head.finish(output.requires_grad_(with_grads).float()).float()
        log_probabilities = logits.log_softmax(1)
        wanted = targets[tokens, None]
        losses = -log_probabilities.gather(1, wanted)
        grad_output = output.new_empty(0)
        if with_grads:
            # The gradient of cross-entropy is p, and p - 1 at the target.
            grad_logits = log_probabilities.exp_().scatter_(1, wanted, torch.expm1(-losses))
            (grad_output,) = torch.autograd.grad(logits, output, grad_logits)
        yield _Chunk(tokens, losses[:, 0], grad_output)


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
        head: OutputHead,
        is_training: bool,
    ) -> Tensor:
        head_trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        with_grads = is_training and not head_trains
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden) if with_grads else None
        grad_shift = torch.empty_like(shift) if with_grads and shift is not None else None
        for chunk in _chunks(hidden, shift, targets, head, with_grads):
            losses[chunk.tokens] = chunk.losses
            if grad_hidden is not None:
                grad_hidden[chunk.tokens] = chunk.grad_output @ weight
            if grad_shift is not None:
                grad_shift[chunk.tokens] = chunk.grad_output[:, head.token_ids]
        if head_trains:
            ctx.head = head
            ctx.save_for_backward(hidden, shift, targets)
        else:
            ctx.head = None
            ctx.save_for_backward(grad_hidden, grad_shift)
        return losses

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.head is not None:
            hidden, shift, targets = ctx.saved_tensors
            return *_recomputed_gradients(hidden, shift, targets, ctx.head, scales), None, None, None
        grad_hidden, grad_shift = (None if grad is None else grad * scales[:, None] for grad in ctx.saved_tensors)
        return grad_hidden, None, None, grad_shift, None, None, None


def _recomputed_gradients(
    hidden: Tensor, shift: Tensor | None, targets: Tensor, head: OutputHead, scales: Tensor
) -> tuple[Tensor | None, ...]:
    """The gradients of the hidden states, the head's weight, its bias, and the shift."""
    grad_hidden = torch.empty_like(hidden)
    grad_shift = None if shift is None else torch.empty_like(shift)
    grad_weight = torch.zeros_like(head.weight, dtype=torch.float32) if head.weight.requires_grad else None
    grad_bias = None if head.bias is None else torch.zeros_like(head.bias, dtype=torch.float32)
    for chunk in _chunks(hidden, shift, targets, head, with_grads=True):
        grad_output = chunk.grad_output.mul_(scales[chunk.tokens, None])
        grad_hidden[chunk.tokens] = grad_output @ head.weight
        if grad_shift is not None:
            grad_shift[chunk.tokens] = grad_output[:, head.token_ids]
        if grad_bias is not None:
            grad_bias += grad_output.sum(0, dtype=torch.float32)
        if grad_weight is not None and grad_output.dtype == torch.float32:
            grad_weight.addmm_(grad_output.T, hidden[chunk.tokens])
        elif grad_weight is not None:
            grad_weight += grad_output.T @ hidden[chunk.tokens]
    return grad_hidden, grad_weight, grad_bias, grad_shift
