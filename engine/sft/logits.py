"""Whatever a model does to its head's output, such as a cap, a scale or a mask, recorded so that it can be done again.

The model's own forward runs with no positions at the head. What it then does to those empty logits goes on a *tape*.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Tensor | None  # None for an assignment to a part of a tensor


class _Traced(Tensor):
    """A tensor that notes what is done with it."""

    operations: list[_Operation]

    @staticmethod
    def of(tensor: Tensor, operations: list[_Operation]) -> "_Traced":
        traced = tensor.as_subclass(_Traced)
        traced.operations = operations
        return traced

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operations = next(leaf.operations for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Traced))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if func is Tensor.__setitem__:
                operations.append(_Operation(func, args, kwargs, None))
            elif isinstance(result, Tensor):
                result = result if isinstance(result, _Traced) else _Traced.of(result, operations)
                operations.append(_Operation(func, args, kwargs, result))
        return result


class Tape:
    """Give the model `start` in place of its head's output, and `stop` the tape with the logits that it returns."""

    def __init__(self, head_output: Tensor) -> None:
        self._noted: list[_Operation] = []
        self.start = _Traced.of(head_output.detach(), self._noted)
        self._end: Tensor = self.start
        self._operations: list[_Operation] = []

    def stop(self, logits: Tensor) -> None:
        """Raises ValueError, with the cause, if what led to `logits` can't be done again."""
        self._operations = list(self._noted)
        self._end = logits
        if not isinstance(logits, _Traced):
            raise ValueError("its logits are not made from its output head's")
        for operation in self._operations:
            for leaf in tree_leaves((operation.args, operation.kwargs)):
                is_other_tensor = isinstance(leaf, Tensor) and not isinstance(leaf, _Traced)
                if is_other_tensor and leaf.requires_grad:
                    raise ValueError("it changes its logits by something that trains")

    def play(self, head_output: Tensor) -> Tensor:
        """The logits for a head's output of shape [positions, vocabulary], which is left as it is."""
        if not self._operations:
            return head_output
        values = {id(self.start): head_output[None].clone()}  # some operations work in place
        for operation in self._operations:
            args, kwargs = tree_map_only(_Traced, lambda old: values[id(old)], (operation.args, operation.kwargs))
            values[id(operation.result)] = operation.function(*args, **kwargs)
        return values[id(self._end)][0]
