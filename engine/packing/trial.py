"""Running a model once before DeepSpeed has it, to see whether two ways to call it agree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from engine import zero

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

# Above what rounding adds up to over dozens of layers, and below what a token seen or missed does.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Within the block the model runs with no dropout and no graph, even if it is partitioned (then on every rank)."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        if any(zero.shape(parameter) != parameter.shape for parameter in model.parameters()):
            for unit in _holders_of_weights(model):
                _gather_while_running(unit, undo)
        yield


def _holders_of_weights(module: nn.Module) -> Iterator[nn.Module]:
    """The smallest modules that read no weight but their own. An adapter's layer reads those of its parts."""
    if hasattr(module, "base_layer") or hasattr(module, "original_module") or list(module.parameters(recurse=False)):
        yield module
    else:
        for child in module.children():
            yield from _holders_of_weights(child)


def _gather_while_running(module: nn.Module, undo: ExitStack) -> None:
    held = undo.enter_context(ExitStack())

    def gather(*_: object) -> None:
        held.enter_context(zero.whole(module.parameters()))

    undo.enter_context(module.register_forward_pre_hook(gather))
    undo.enter_context(module.register_forward_hook(lambda *_: held.close(), always_call=True))


def disagreement(model: PreTrainedModel, found: Tensor, expected: Tensor) -> str | None:
    """How two sets of hidden states, [positions, width] each, differ by more than rounding; None if they don't."""
    if found.shape != expected.shape:
        return f"its output has shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    expected = expected.float()
    error = float(((found.float() - expected).norm(dim=1) / expected.norm(dim=1)).mean())
    # 8-bit layers round their inputs too, in a way that depends on the whole batch.
    rounds_like = torch.bfloat16 if getattr(model, "is_loaded_in_8bit", False) else model.dtype
    if error <= _TOLERANCE.get(rounds_like, _TOLERANCE[torch.float32]):
        return None
    return f"its output is off by {error:.1%}"
