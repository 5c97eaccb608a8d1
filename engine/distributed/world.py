"""This process's rank, and the host-side collectives that the engine uses. Nothing here changes global state."""

import functools
import os
import pickle
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def _picklable(error: Exception, rank: int) -> Exception:
    """A copy of `error` that other ranks can raise, with a note of where it began."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"It began on rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return copy


@dataclass(frozen=True)
class World:
    """Every method is collective: all ranks call it, in the same order."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    store: dist.Store | None
    control: dist.ProcessGroup | None  # on the host, so that waiting on it never stalls a GPU
    _names: dict[str, int] = field(default_factory=dict, compare=False, repr=False)  # the keys that `total` has seen

    def __deepcopy__(self, memo: dict[int, object]) -> "World":
        return self  # a copy of a model is on the same ranks

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It pickles, so for each step's numbers use `total` or `reduce`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def reduce(self, numbers: Tensor, how: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        """Sum a tensor in host memory over the ranks, in place, and return it."""
        if self.size > 1:
            dist.all_reduce(numbers, how, group=self.control)
        return numbers

    def greatest(self, number: float) -> float:
        """The greatest of the ranks' numbers."""
        return self.reduce(torch.tensor(number, dtype=torch.float64), dist.ReduceOp.MAX).item()

    def agree(self, number: float) -> bool:
        """Whether every rank has the same number."""
        most, minus_least = self.reduce(torch.tensor([number, -number], dtype=torch.float64), dist.ReduceOp.MAX)
        return bool(most == -minus_least)

    def total(self, values: Mapping[str, float]) -> dict[str, float]:
        """The sums over the ranks, under every name that any of them gives. Only new names are sent as text."""
        if self.size == 1:
            return dict(values)
        rows = [(values.get(name, 0), name in values) for name in self._names]
        new_names = len(values.keys() - self._names.keys())
        *rows, (new_names, _) = self.reduce(torch.tensor([*rows, (new_names, 0)], dtype=torch.float64)).tolist()
        if not new_names:
            return {name: value for name, (value, present) in zip(self._names, rows, strict=True) if present}
        for names in self.gather(list(values)):
            for name in names:
                self._names.setdefault(name, len(self._names))
        return self.total(values)

    def each(self, work: Callable[[], T], here: bool = True) -> T | None:
        """Run `work` on the ranks where `here` holds, while the others wait. An error anywhere is raised everywhere."""
        result = None
        failure = None
        try:
            result = work() if here else None
        except Exception as error:
            failure = error
        if self.greatest(failure is not None):
            failures = self.gather(None if failure is None else _picklable(failure, self.rank))
            raise failure or next(error for error in failures if error is not None)
        return result

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and give its result to all."""
        box = [self.each(work, self.rank == 0)]
        if self.size > 1:
            dist.broadcast_object_list(box, 0, group=self.control)
        return cast(T, box[0])

    def host_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each host, then on the rest, which find the caches filled."""
        first = self.each(work, self.local_rank == 0)
        rest = self.each(work, self.local_rank != 0)
        return cast(T, rest if self.local_rank else first)


def alone(device: str | torch.device) -> World:
    """A world of one process, with no process group: for scoring from Python."""
    return World(0, 1, 0, torch.device(device), None, None)


def _host_group() -> dist.ProcessGroup:
    # A download or an index may keep the others waiting for hours. `StopRequests` is what notices a stuck rank.
    backend = "fake" if dist.get_backend() == "fake" else "gloo"
    return dist.new_group(backend=backend, timeout=timedelta(days=30))


@functools.cache
def _of_group(_: weakref.ref[dist.ProcessGroup]) -> World:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", torch.cuda.current_device()) if "nccl" in dist.get_backend() else torch.device("cpu")
    return World(dist.get_rank(), dist.get_world_size(), local_rank, device, None, _host_group())


def current() -> World:
    """Collective. The world of the process group that there is, whoever started it; without one, this process alone."""
    return _of_group(weakref.ref(dist.group.WORLD)) if dist.is_initialized() else alone("cpu")


@functools.cache
def _background_of_group(_: weakref.ref[dist.ProcessGroup]) -> World:
    return replace(current(), control=_host_group(), _names={})


def background() -> World:
    """Collective. The same ranks on a group of their own, for a thread whose collectives run beside the loop's."""
    return _background_of_group(weakref.ref(dist.group.WORLD)) if dist.is_initialized() else alone("cpu")
