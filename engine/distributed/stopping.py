"""Requests to stop: a signal, the launcher's end, or the time limit. All ranks act on one at the same step."""

import functools
import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol, Self

from engine.distributed.stalls import StallWatch
from engine.distributed.world import World
from engine.errors import Stopped

import psutil

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_Handler = Callable[[int, FrameType | None], object] | int | None


@functools.cache
def launchers() -> list[psutil.Process]:
    """Under the `deepspeed` command: its inner launcher and itself. It passes no signal on, so ranks watch it."""
    with suppress(psutil.Error, IndexError):
        ancestors = psutil.Process().parents()
        if "deepspeed.launcher.launch" in ancestors[0].cmdline():
            return ancestors[:2]
    return []


def _is_gone(launcher: psutil.Process) -> bool:
    try:
        # If the command had ended before this rank was up, init has become our ancestor instead.
        is_init = launcher.pid == 1 and "deepspeed" not in " ".join(launcher.cmdline())
        return is_init or launcher.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Saver(Protocol):
    """What a stop needs of `checkpoint.Checkpoints`."""

    save_seconds: float

    @property
    def has_failed(self) -> bool:
        """Whether the last write has ended in an error, which `save_now` then raises."""

    @property
    def is_at_end(self) -> bool:
        """Whether the run's last step has been taken."""

    def save_now(self) -> int:
        """Collective. Put the last whole step on disk, and return its number."""


class StopRequests:
    """Records stop requests, for `check` to act on at the same step on all ranks.

    With `checkpoints`, a stop first saves the last whole step, and the time limit leaves room for that. With
    `stall_minutes`, the job is ended after so long with no collective, and the stuck rank is named.
    """

    def __init__(
        self,
        world: World,
        max_minutes: float | None,
        checkpoints: Saver | None = None,
        stall_minutes: float | None = None,
    ) -> None:
        self.world = world
        self.checkpoints = checkpoints
        self.reason = ""
        self.deadline = psutil.Process().create_time() + 60 * max_minutes if max_minutes else math.inf
        self.checked = time.time()
        self.longest_gap = 0.0
        self.save_seconds = 0.0
        self._has_advanced = False
        self._stalls = StallWatch(world, stall_minutes)
        self.handlers: dict[int, _Handler] = {}
        if threading.current_thread() is threading.main_thread():
            self.handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self.reason = signal.Signals(number).name
        if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def check(self) -> None:
        """Collective, between two steps. If any rank has a reason, all save and raise `Stopped`.

        After the last step there is nothing left to stop, so the run is allowed to finish.
        """
        self._has_advanced = True
        if not (self.checkpoints and self.checkpoints.is_at_end):
            self.check_midway()

    def check_midway(self) -> None:
        """`check` for the middle of an evaluation, which a stop throws away.

        The time limit waits until this job has taken a step, so that a run advances however short its jobs are.
        """
        now = time.time()
        self.longest_gap = max(self.longest_gap, now - self.checked)
        self.checked = now
        if self.checkpoints:
            self.save_seconds = self.checkpoints.save_seconds
            if self.checkpoints.has_failed:
                self.reason = "a failed save"
        if self._has_advanced and now + self.longest_gap + 2 * self.save_seconds > self.deadline:
            self.reason = "--max-minutes"
        if any(map(_is_gone, launchers())):
            self.reason = "the end of the launcher"
        if self.world.greatest(bool(self.reason)):
            reason = next(reason for reason in self.world.gather(self.reason) if reason)
            saved = f", with step {self.checkpoints.save_now()} saved" if self.checkpoints else ""
            raise Stopped(f"stopped by {reason}{saved}")

    def close(self) -> None:
        """Restore the previous signal handlers."""
        self._stalls.close()
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
