"""What trains."""

from collections.abc import Sequence

from engine.patterns import select

from torch import nn


def keep_hot(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze all but the *hot* parameters, those that match a pattern. With no patterns, nothing changes."""
    if not patterns:
        return
    named = model.named_parameters(remove_duplicate=False)
    trainable = {name: parameter for name, parameter in named if parameter.requires_grad}
    hot = select(trainable, patterns, "--hot-modules")
    for parameter in trainable.values():
        parameter.requires_grad_(False)
    for name in hot:  # a tied parameter trains if any of its names matches
        trainable[name].requires_grad_(True)
