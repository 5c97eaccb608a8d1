"""What `engine.models` had."""

from engine.packing import first_position

__all__ = ["first_position"]
