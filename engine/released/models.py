"""What `engine.models` had."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.packing import first_position

from torch import nn

__all__ = ["first_position", "replaced"]


@contextmanager
def replaced(owner: nn.Module, name: str, value: object) -> Iterator[None]:
    """Give a module another attribute, a `forward` or a submodule say, for the length of the block."""
    vars(owner)[name] = value  # found before the class's methods and the registered submodules
    try:
        yield
    finally:
        del vars(owner)[name]
