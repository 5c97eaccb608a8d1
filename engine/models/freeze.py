"""What trains."""

from collections.abc import Sequence

from engine.patterns import select

from torch import nn


def keep_hot(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze all but what matches."""
    if patterns:
        trainable = [(name, p) for name, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
        hot = set(select((name for name, _ in trainable), patterns, "--hot-modules"))
        kept = {id(p) for name, p in trainable if name in hot}
        for _, parameter in trainable:
            parameter.requires_grad_(id(parameter) in kept)
