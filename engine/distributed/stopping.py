"""How a job ends: on request at an agreed step, or on failure, on all ranks at once and with one message."""

import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from engine.distributed.startup import World, start
from engine.errors import BAD_INPUT, STOPPED, Stopped, UserError

import psutil
import torch
import torch.distributed as dist


@functools.cache
def _launchers() -> list[psutil.Process]:
    """Under the `deepspeed` command: its inner launcher and itself. It passes no signal on, so ranks watch it."""
    with suppress(psutil.Error, IndexError):
        ancestors = psutil.Process().parents()
        if "deepspeed.launcher.launch" in ancestors[0].cmdline():
            return ancestors[:2]
    return []


def _launcher_is_gone() -> bool:
    try:
        return any(
            process.status() == psutil.STATUS_ZOMBIE
            # Adopted by init: the command had ended before this rank was up.
            or (process.pid == 1 and "deepspeed" not in " ".join(process.cmdline()))
            for process in _launchers()
        )
    except psutil.NoSuchProcess:
        return True


class StopRequests:
    """Notes signals, the launcher's end and the time limit, for `check` to act on at a point that suits all ranks."""

    def __init__(self, world: World, max_minutes: float | None) -> None:
        self.world, self.reason = world, ""
        self.deadline = psutil.Process().create_time() + 60 * max_minutes if max_minutes else float("inf")
        self.checked, self.longest_gap, self.save_seconds = time.time(), 0.0, 0.0
        self.handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self.handlers = {n: signal.signal(n, self._note) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}

    def _note(self, number: int, _: Any) -> None:
        self.reason = signal.Signals(number).name
        if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def check(self) -> None:
        """Collective. Raises Stopped on every rank if any of them has a reason."""
        now = time.time()
        self.longest_gap, self.checked = max(self.longest_gap, now - self.checked), now
        if now + self.longest_gap + 2 * self.save_seconds > self.deadline:
            self.reason = "--max-minutes"
        if _launcher_is_gone():
            self.reason = "the end of the launcher"
        for reason in filter(None, self.world.gather(self.reason)):
            raise Stopped(f"stopped by {reason}")

    def close(self) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)


def _exit(code: int, message: str = "") -> NoReturn:
    """Leave without the interpreter's clean-up, which would wait for collectives that can no longer finish."""
    with suppress(OSError):
        sys.stdout.flush()
        print(message, end="\n" if message else "", file=sys.stderr, flush=True)
    os._exit(code)


def _describe(error: BaseException) -> tuple[int, str]:
    if isinstance(error, Stopped):
        return STOPPED, f"{error}; run the same command to go on"
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted"
    if isinstance(error, UserError):
        return BAD_INPUT, f"error: {error}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return 1, "error: out of memory: lower --micro-tokens or --max-length, or try --grad-checkpoint or --zero 3"
    if isinstance(error, OSError) and error.errno:
        return 1, f"error: {error}"
    return 1, f"rank {os.environ.get('RANK', 0)} failed:\n" + "".join(traceback.format_exception(error))


def _watch(world: World, done: threading.Event) -> None:
    """End this rank when another has failed: it may be inside a collective that will never return."""
    try:
        while not done.wait(1):
            if world.store.check(["failed"]):
                _exit(int(world.store.get("failed")))
    except dist.DistError:
        if not done.wait(2):
            _exit(1, f"error: rank {world.rank} lost contact with rank 0")


@contextmanager
def guard() -> Iterator[World]:
    """Join the job, and turn whatever ends it early into one message and an exit code."""
    world, done = None, threading.Event()
    try:
        _launchers()
        world = start()
        if world.size > 1:
            threading.Thread(target=_watch, args=(world, done), daemon=True).start()
        yield world
        world.gather(None)
    except (Exception, KeyboardInterrupt) as error:
        done.set()
        code, message = _describe(error)
        if world is not None and world.size > 1:
            with open(os.devnull, "w") as void:  # a store that has gone would log its own stack trace
                sys.stderr, _ = os.fdopen(os.dup(2), "w"), os.dup2(void.fileno(), 2)
            try:
                if world.store.add("failures", 1) == 1:
                    print(message, file=sys.stderr, flush=True)
                    world.store.set("failed", str(code))
                code, message = int(world.store.get("failed")), ""
            except (dist.DistError, OSError):  # rank 0 has left, and has said why if it could
                message = "" if code != 1 else f"error: rank {world.rank} lost contact with rank 0"
            if world.rank == 0:
                time.sleep(1.2)  # the store lives here, and every watcher is due to read it
        _exit(code, message)
    done.set()
    dist.destroy_process_group()
