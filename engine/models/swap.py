"""Calling a model with one of its parts exchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def replaced(owner: nn.Module, name: str, value: object) -> Iterator[None]:
    """Give a module another attribute, a `forward` or a submodule say, for the length of the block."""
    vars(owner)[name] = value  # found before the class's methods and the registered submodules
    try:
        yield
    finally:
        del vars(owner)[name]
