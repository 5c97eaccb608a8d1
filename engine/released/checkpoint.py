"""What `engine.checkpoint` had."""

from engine.released.checkpoint_run import Run, origin

__all__ = ["Run", "origin"]
