"""The state that a user's loop adds to a checkpoint, as JSON and tensors, with no pickle.

It may hold numbers, text, None, tensors and arrays; lists, tuples and dicts of those; and anything with `state_dict`
and `load_state_dict`.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.errors import UserError

import numpy as np
import torch
from torch import Tensor

ENGINE = "zeroloop.engine"  # the name under which a snapshot's scheduler and buffers are kept
_TAG = "__kind__"  # marks a value that JSON can't represent


@dataclass
class Serialized:
    """A copy of some state, as JSON plus tensors."""

    tree: dict[str, Any] = field(default_factory=dict)  # JSON
    tensors: dict[str, Tensor] = field(default_factory=dict)  # in host memory

    def add(self, name: str, value: object) -> None:
        """Copy `value` in."""
        self.tree[name] = self._encode(value, name)

    def _encode(self, value: object, where: str) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Tensor | np.ndarray):
            return self._encode_tensor(value, where)
        if isinstance(value, list | tuple):
            items = [self._encode(item, f"{where}/{at}") for at, item in enumerate(value)]
            return items if isinstance(value, list) else {_TAG: "tuple", "items": items}
        if isinstance(value, Mapping) and all(isinstance(key, str) and key != _TAG for key in value):
            return {key: self._encode(item, f"{where}/{key}") for key, item in value.items()}
        if isinstance(value, Mapping):
            return {_TAG: "dict", "items": [self._encode([key, item], f"{where}/{key}") for key, item in value.items()]}
        if hasattr(value, "state_dict"):
            return self._encode(value.state_dict(), where)
        raise UserError(f"{where} is a {type(value).__name__}, which can't be saved: use a list, a dict or a tensor")

    def _encode_tensor(self, value: Tensor | np.ndarray, where: str) -> dict[str, Any]:
        tensor = torch.as_tensor(value).detach()
        if tensor.shape == (0,) and tensor.is_floating_point() and isinstance(value, Tensor):
            raise UserError(f"{where} is empty, as a copy of a ZeRO-3 parameter is: take it from state.gather_trained")
        if where in self.tensors:
            raise UserError(f"two tensors of the loop's own state are both named {where}")
        self.tensors[where] = tensor.to("cpu", copy=True).contiguous()
        return {_TAG: "tensor" if isinstance(value, Tensor) else "array", "name": where, "on_host": tensor.is_cpu}

    def get(self, name: str, device: torch.device) -> Any:
        """A new copy of what was added. Tensors that were on a GPU go to `device`."""
        return self._decode(self.tree[name], device)

    def _decode(self, node: Any, device: torch.device) -> Any:
        if isinstance(node, list):
            return [self._decode(item, device) for item in node]
        if not isinstance(node, dict):
            return node
        if _TAG not in node:
            return {key: self._decode(item, device) for key, item in node.items()}
        if node[_TAG] in ("tuple", "dict"):
            items = self._decode(node["items"], device)
            return tuple(items) if node[_TAG] == "tuple" else dict(items)
        tensor = self.tensors[node["name"]].to("cpu" if node["on_host"] else device, copy=True)
        return tensor if node[_TAG] == "tensor" else tensor.numpy()

    def equals(self, other: "Serialized") -> bool:
        """Whether both hold the same."""
        return self.tree == other.tree and all(torch.equal(t, other.tensors[name]) for name, t in self.tensors.items())


def check_fillable(name: str, target: object) -> None:
    """Refuse what `fill` can't change in place."""
    if not isinstance(target, dict | list | Tensor | np.ndarray) and not hasattr(target, "load_state_dict"):
        raise UserError(f"{name} is a {type(target).__name__}, which can't be restored in place: put it in a dict")


def fill(target: Any, saved: Any) -> None:
    """Restore `target` from `saved`, in place. A key that was not saved keeps its value."""
    filled: set[int] = set()
    if hasattr(target, "load_state_dict"):
        target.load_state_dict(saved)
    elif isinstance(target, dict):
        for key, value in saved.items():
            target[key] = _restored(target.get(key), value, filled)
    elif isinstance(target, Tensor):
        target.data.copy_(saved)
    elif isinstance(target, list):
        target[:] = _restored(target, saved, filled)
    else:
        target[:] = saved


def _restored(old: Any, saved: Any, filled: set[int]) -> Any:
    """`saved`, copied into `old` where possible, since the loop may hold another reference to `old`."""
    if hasattr(old, "load_state_dict"):
        old.load_state_dict(saved)
        return old
    if id(old) in filled:  # one object was used in several places, whose saved values differ
        return saved
    filled.add(id(old))
    if isinstance(old, dict) and isinstance(saved, dict):
        values = {key: _restored(old.get(key), value, filled) for key, value in saved.items()}
        old.clear()
        old.update(values)
        return old
    if isinstance(old, list | tuple) and isinstance(saved, list | tuple):
        olds = itertools.chain(old, itertools.repeat(None))
        items = [_restored(item, value, filled) for item, value in zip(olds, saved, strict=False)]
        if isinstance(old, tuple) or isinstance(saved, tuple):
            return type(saved)(items)
        old[:] = items
        return old
    if _is_array_like(old, saved):
        fill(old, saved)
        return old
    return saved


def _is_array_like(old: Any, saved: Any) -> bool:
    """Whether both are tensors, or both arrays, with one shape and dtype."""
    is_same_kind = any(isinstance(old, kind) and isinstance(saved, kind) for kind in (Tensor, np.ndarray))
    return is_same_kind and old.shape == saved.shape and old.dtype == saved.dtype


def holds_tensors(value: object) -> bool:
    """Whether it needs packing, and can't go into a manifest as it is."""
    if isinstance(value, Mapping):
        return any(map(holds_tensors, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_tensors, value))
    return isinstance(value, Tensor | np.ndarray) or hasattr(value, "state_dict")
