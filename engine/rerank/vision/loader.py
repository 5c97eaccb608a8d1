"""Pictures are read and decoded while an earlier step runs, into memory from which a GPU copies without a wait."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from engine.data.pictures import Picture

import torch
from torch import Tensor

AHEAD_BYTES = 2 << 30  # a rank holds about this much ahead at most, and reads further pictures when it needs them
_THREADS = 4


class Loaded:
    """One picture's tensors on the host. All who need that picture at the same time share them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.lock = threading.Lock()


class Loader:
    """Calls `read` for a picture unless someone still holds its result. Safe to use from several threads."""

    def __init__(self, read: Callable[[Picture], dict[str, Tensor]], device: torch.device, dtype: torch.dtype) -> None:
        self.read = read
        self.device = device
        self.dtype = dtype
        self._held: WeakValueDictionary[str, Loaded] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, picture: Picture) -> Loaded:
        """The picture's tensors, which are read now if they were not read ahead."""
        with self._lock:
            loaded = self._held.setdefault(picture.digest, Loaded())
        with loaded.lock:
            if not loaded.tensors:
                loaded.tensors = {name: self._ready_to_copy(tensor) for name, tensor in self.read(picture).items()}
        return loaded

    def ahead(self, shown: Sequence[Picture]) -> list[Loaded]:
        """As many of the pictures as there is room for."""
        loaded: list[Loaded] = []
        with ThreadPoolExecutor(_THREADS, thread_name_prefix="pictures") as pool:
            for start in range(0, len(shown), _THREADS):
                if self._bytes_held() >= AHEAD_BYTES:
                    break
                loaded += pool.map(self.get, shown[start : start + _THREADS])
        return loaded

    def _bytes_held(self) -> int:
        with self._lock:
            held = list(self._held.values())
        return sum(tensor.nbytes for loaded in held for tensor in loaded.tensors.values())

    def _ready_to_copy(self, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            tensor = tensor.to(self.dtype)
        if self.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.device):  # a new thread would otherwise take memory on the first GPU
            return tensor.pin_memory()
