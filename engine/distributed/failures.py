"""How a job ends when something goes wrong: on all ranks at once, with one message and one exit code."""

import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, NoReturn

from engine.distributed.startup import start
from engine.distributed.stopping import launchers
from engine.distributed.world import World
from engine.errors import BAD_INPUT, STOPPED, Stopped, UserError

import torch
import torch.distributed as dist

_WATCH_SECONDS = 1.0


class _Exit(NamedTuple):
    code: int
    message: str = ""


def _exit(status: _Exit) -> NoReturn:
    """Leave without the interpreter's clean-up, which would wait for collectives that can no longer finish."""
    with suppress(OSError):
        sys.stdout.flush()
        if status.message:
            print(status.message, file=sys.stderr, flush=True)
    os._exit(status.code)


def _describe(error: BaseException) -> _Exit:
    if isinstance(error, Stopped):
        return _Exit(STOPPED, f"{error}; run the same command to go on")
    if isinstance(error, KeyboardInterrupt):
        return _Exit(130, "interrupted")
    if isinstance(error, UserError):
        return _Exit(BAD_INPUT, f"error: {error}")
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        advice = "lower --micro-tokens or --max-length, or try --grad-checkpoint or --zero 3"
        notes = [note for note in getattr(error, "__notes__", ()) if "--micro-tokens" in note]
        return _Exit(1, f"error: out of memory: {notes[0] if notes else advice}")
    if isinstance(error, OSError) and error.errno:
        return _Exit(1, f"error: {error}")
    return _Exit(1, f"rank {os.environ.get('RANK', 0)} failed:\n" + "".join(traceback.format_exception(error)))


def _lost_contact(world: World) -> _Exit:
    return _Exit(1, f"error: rank {world.rank} lost contact with rank 0")


def _watch(world: World, store: dist.Store, done: threading.Event) -> None:
    """End this rank when another has failed: it may be inside a collective that will never return."""
    try:
        while not done.wait(_WATCH_SECONDS):
            if store.check(["failed"]):
                _exit(_Exit(int(store.get("failed"))))
    except dist.DistError:
        if not done.wait(2 * _WATCH_SECONDS):
            _exit(_lost_contact(world))


def _agree(world: World, store: dist.Store, status: _Exit) -> _Exit:
    """The first rank to fail prints its message, and all take its code. Returns this rank's exit."""
    sys.stderr = os.fdopen(os.dup(2), "w")
    with open(os.devnull, "w") as void:  # a store that has gone would log its own stack trace
        os.dup2(void.fileno(), 2)
    try:
        if store.add("failures", 1) == 1:
            print(status.message, file=sys.stderr, flush=True)
            store.set("failed", str(status.code))
        agreed = _Exit(int(store.get("failed")))
    except (dist.DistError, OSError):  # rank 0 has left, and has said why if it could
        agreed = _lost_contact(world) if status.code == 1 else _Exit(status.code)
    if world.rank == 0:
        time.sleep(1.2 * _WATCH_SECONDS)  # the store lives here, and every watcher is due to read it
    return agreed


def _end_groups() -> None:
    """Destroy the process groups, and join gloo's threads, which takes the last reference to each group.

    A gloo thread needs the GIL to free a finished collective's tensors, and aborts a process that is already ending.
    Every `World` holds a group. So do DeepSpeed's optimizers and parameters, which autograd's hooks keep alive.
    """
    groups = {id(group): group for group in dist.distributed_c10d._world.pg_map}
    dist.destroy_process_group()
    gc.collect()  # what is garbage now would be frozen below, and never finalised
    gc.unfreeze()  # else the libraries' own globals are not searched
    for holder in gc.get_referrers(*groups.values()):
        if isinstance(holder, list):
            holder[:] = [None if id(value) in groups else value for value in holder]
        elif holder is not groups:
            entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for name in [name for name, value in entries.items() if id(value) in groups]:
                entries[name] = None
    gc.freeze()
    groups.clear()


@contextmanager
def guard() -> Iterator[World]:
    """Join the job, and turn whatever ends it early into one message and an exit code."""
    launchers()  # while they are still our ancestors
    try:
        world = start()
    except (Exception, KeyboardInterrupt) as error:
        _exit(_describe(error))
    assert world.store is not None
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(world, world.store, done), daemon=True)
    if world.size > 1:
        watcher.start()
    try:
        yield world
        world.gather(None)
    except (Exception, KeyboardInterrupt) as error:
        done.set()
        _exit(_agree(world, world.store, _describe(error)) if world.size > 1 else _describe(error))
    done.set()
    # A thread that is inside torch while the interpreter ends aborts the process.
    if world.size > 1:
        watcher.join()
    _end_groups()
