"""What `engine.freeze` had."""

from engine.optim import adamw, set_lr, summary
from engine.patterns import matches, select

__all__ = ["adamw", "matches", "set_lr", "select", "summary"]
