"""`map` on several cores, for a stream too long to hold.

`Pool.imap` won't do: it reads its whole input ahead, on another thread, and hangs if a worker is killed.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from engine.distributed import usable_cores

T = TypeVar("T")
R = TypeVar("R")
SERIAL_ITEMS = 1000  # so many items are done in this process, so that short streams start no other
_CHUNK = 500
_MOST_WORKERS = 6  # one process takes in the results, and can't keep up with more
_function: Callable[[Any], Any]  # set in a worker


def ordered_map(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """The results in order. Workers are forked, so `function` may be a closure, but what it changes there is lost."""
    items = iter(items)
    yield from map(function, itertools.islice(items, SERIAL_ITEMS))
    workers = min(usable_cores(), _MOST_WORKERS)
    if workers == 1 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,)) as pool:
        pending: deque[Future[list[R]]] = deque()
        while chunk := list(itertools.islice(items, _CHUNK)):
            pending.append(pool.submit(_work, chunk))
            if len(pending) > 3 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The workers of a killed job would otherwise wait for ever, holding its port."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(chunk: list[Any]) -> list[Any]:
    return list(map(_function, chunk))
