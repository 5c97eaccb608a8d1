"""A watchdog that ends a job in which a rank hangs."""

import os
import sys
import threading
import time
from typing import Any

from engine.distributed.world import World

import torch.distributed as dist

REPORT_SECONDS = 5.0  # how long the ranks have to say how far they got
_POLL_SECONDS = 5.0


def _collectives_entered() -> int:
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)  # DeepSpeed has some of its own
    return sum(group._get_sequence_number_for_group() for group in groups)


class StallWatch:
    """A thread that ends this process once `minutes` pass with no collective. Without `minutes` it does nothing.

    Each rank then reports how many collectives it has entered. The stuck ones have entered the fewest, or are silent.
    """

    def __init__(self, world: World, minutes: float | None) -> None:
        self._world = world
        self._seconds = 60 * (minutes or 0)
        self._closed = threading.Event()
        self._stuck = [0]  # the store lives on rank 0, so if that does not answer, it is the one
        self._thread = threading.Thread(target=self._watch, daemon=True)
        if minutes and world.size > 1 and world.store is not None:
            self._thread.start()

    def close(self) -> None:
        """Stop watching."""
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _find_stuck_ranks(self) -> None:
        store = self._world.store
        assert store is not None
        store.set(f"entered/{self._world.rank}", str(_collectives_entered()))
        time.sleep(REPORT_SECONDS)
        keys = [f"entered/{rank}" for rank in range(self._world.size)]
        counts = [int(store.get(key)) if store.check([key]) else -1 for key in keys]
        self._stuck = [rank for rank, count in enumerate(counts) if count == min(counts)]

    def _stalls(self) -> bool:
        """Wait until no collective has been entered for too long, or until the watch is closed."""
        entered = _collectives_entered()
        since = time.monotonic()
        while not self._closed.wait(min(_POLL_SECONDS, self._seconds / 10)):
            if _collectives_entered() != entered:
                entered = _collectives_entered()
                since = time.monotonic()
            elif time.monotonic() - since > self._seconds:
                return True
        return False

    def _watch(self) -> None:
        if not self._stalls():
            return
        inquiry = threading.Thread(target=self._find_stuck_ranks, daemon=True)
        inquiry.start()
        inquiry.join(2 * REPORT_SECONDS)
        others = [rank for rank in range(self._world.size) if rank not in self._stuck]
        who = f"rank {', '.join(map(str, self._stuck[:8]))} is stuck" if others else "every rank is at the same point"
        if self._world.rank == min(others, default=0):
            advice = "the last checkpoint is whole, so run the same command again, or raise --stall-minutes"
            print(
                f"error: no progress in {self._seconds / 60:g} minutes, and {who}: {advice}",
                file=sys.stderr,
                flush=True,
            )
        else:
            time.sleep(
                REPORT_SECONDS
            )  # the launcher ends all ranks once one has gone, so the one that prints exits first
        os._exit(1)
