"""What `engine.stopping` had."""

from engine.distributed.failures import guard

__all__ = ["guard"]
