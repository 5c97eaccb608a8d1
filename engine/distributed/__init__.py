"""The world of ranks, start-up, and stop requests."""

from engine.distributed.startup import T, World, alone, free_port, quiet, seed_everything, start, usable_cores

__all__ = ["T", "World", "alone", "free_port", "quiet", "seed_everything", "start", "usable_cores"]
