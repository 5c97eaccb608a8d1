"""How a transformer layer runs: compiled as one graph, or eagerly, where the last skips what nobody reads.

Either way it is transformers' own `forward`. A layer with a user's hook in it runs plainly.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from engine import log
from engine.packing import tail

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

_MOST_GRAPHS = 64  # one for each kind of layer, in training and evaluation, with and without the adapter
_OWN_HOOKS = ("deepspeed.", "engine.zero.", "engine.packing.trial", "engine.packing.tail", "engine.packing.packer")


def hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Callable[..., Any]]]:
    """Where these modules keep their hooks, so that `any` of the result tells at little cost whether they have one."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    of_every_module = [getattr(torch.nn.modules.module, f"_global{kind}") for kind in kinds]
    return of_every_module + [getattr(module, kind) for module in modules for kind in kinds]


def has_users_hook(modules: Iterable[nn.Module]) -> bool:
    """Whether any of these modules has a hook that is neither DeepSpeed's nor part of packing."""
    hooks = (hook for table in hook_tables(modules) for hook in table.values())
    return any(not getattr(hook, "__module__", "").startswith(_OWN_HOOKS) for hook in hooks)


def _stock_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class Compiled:
    """`torch.compile` of any layer's `forward`, for any number of tokens. Layers that are alike share one graph."""

    def __init__(self) -> None:
        from torch._functorch import config as autograd_config
        from torch.fx.experimental import _config as shapes_config

        torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_GRAPHS)
        torch._dynamo.config.specialize_float = True  # a scale or an epsilon is a constant, not an input
        shapes_config.use_duck_shape = False  # sizes that are equal in the first call need not stay so
        autograd_config.recompute_views = True  # a saved view of a weight would keep it gathered at ZeRO-3
        # Eager dropout masks, so that a call's two passes draw the same ones.
        self.forward = torch.compile(_stock_forward, dynamic=True, options={"fallback_random": True})
        self.is_on = True

    def give_up(self, cause: str) -> None:
        """Run every layer eagerly from now on."""
        self.is_on = False
        log.warn_once(f"the layers run eagerly, since compiling them failed: {cause}")


class LayerForward:
    """Takes the place of one layer's `forward`.

    The last layer of a packed model names its `per_token` parts, and the modules that `follow` it and see its output.
    """

    def __init__(self, layer: nn.Module, per_token: Sequence[str] = (), follow: Sequence[nn.Module] = ()) -> None:
        self.layer = layer
        self.per_token = per_token
        self.compiled: Compiled | None = None
        self.only_packed = False  # ordinary calls, such as `generate` makes, are not worth a graph of their own
        self.recomputes = False  # here, around the graph: transformers' own checkpoint would break it
        self._hooks_inside = hook_tables(part for part in layer.modules() if part is not layer)
        self._see_output = [layer, *follow]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The layer's output."""
        read = kwargs.pop("tail", None)
        layer = self.layer
        if any(self._hooks_inside):
            return self._run(_stock_forward, layer, args, kwargs)
        if self.compiled and self.compiled.is_on and (read is not None or not self.only_packed):
            try:
                return self._run(self.compiled.forward, layer, *_traceable(args, kwargs))
            except TorchDynamoException as error:
                self.compiled.give_up(str(error).strip().partition("\n")[0])
        if self._can_skip(read):
            layer = tail.skipping_unread(layer, self.per_token, read.wanted)
            kwargs["layout"] = read.layout
        return self._run(_stock_forward, layer, args, kwargs)

    def _run(self, forward: Callable[..., Any], layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.recomputes and layer.training and torch.is_grad_enabled():
            return checkpoint(functools.partial(forward, layer, **kwargs), *args, use_reentrant=False)
        return forward(layer, *args, **kwargs)

    def _can_skip(self, read: object) -> bool:
        if not self.per_token or not isinstance(read, tail.ReadPositions) or len(read.wanted) == read.row.tokens:
            return False
        return not has_users_hook(self._see_output)


def _traceable(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """A layer's arguments, in a form for which one graph serves every layer and every call."""
    hidden, *others = args
    if torch.is_grad_enabled() and not hidden.requires_grad:  # as the first layer's input may not
        hidden = hidden.detach().requires_grad_()
    if "layout" in kwargs:
        kwargs = kwargs | {"layout": kwargs["layout"].traceable(hidden.dtype)}
        kwargs.pop("position_ids", None)  # unused by the layers, and a view whose offset differs by the call
    return (hidden, *others), kwargs


def compile_layers(module: nn.Module, only_packed: bool) -> Compiled | None:
    """Compile each of transformers' layers in `module` at its next call. None if it has no such layer."""
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        return None
    compiled = Compiled()
    for layer in layers:
        if not isinstance(layer.forward, LayerForward):
            layer.forward = LayerForward(layer)
        layer.forward.compiled = compiled
        layer.forward.only_packed = only_packed
        layer.forward.recomputes = layer.gradient_checkpointing
        layer.gradient_checkpointing = False
    return compiled
