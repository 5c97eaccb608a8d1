"""The world of ranks, start-up, stop requests, and how a job ends."""

from engine.distributed.failures import guard
from engine.distributed.host import free_memory, host_memory, usable_cores
from engine.distributed.startup import quiet, seed_everything, seed_torch, start
from engine.distributed.stopping import StopRequests
from engine.distributed.world import T, World, alone, background, current
from engine.launching import free_port

__all__ = [
    "StopRequests",
    "T",
    "World",
    "alone",
    "background",
    "current",
    "free_memory",
    "free_port",
    "guard",
    "host_memory",
    "quiet",
    "seed_everything",
    "seed_torch",
    "start",
    "usable_cores",
]
