"""A frozen vision tower, out of ZeRO's hands, behind a cache on disk that a host's ranks and runs share."""

import copy
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from engine import files, log, zero
from engine.data.pictures import Picture
from engine.rerank.vision.base import VisionFamily
from engine.rerank.vision.loader import Loaded, Loader

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

_FEATURES = "features"
_MOST_UNWRITTEN = 128  # pictures; beyond that a step waits for the disk


def moved(inputs: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors on a device, with those of floating point in `dtype`. The host does not wait for a GPU."""
    return {
        name: tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=device.type == "cuda")
        for name, tensor in inputs.items()
    }


def _without_projectors(tower: PreTrainedModel, family: VisionFamily, partitioned: bool) -> PreTrainedModel:
    """A copy that shares the tower's weights. Collective where ZeRO-3 has partitioned those: it then has its own."""
    substitutes: dict[int, nn.Module | nn.Parameter] = {}  # for `deepcopy`, by the id of the original
    for name, module in tower.named_modules(prefix=family.tower):
        if name in family.projectors:
            substitutes[id(module)] = family.projector_stand_in()
    for parameter in tower.parameters():
        if partitioned:
            with zero.whole([parameter]):
                substitutes[id(parameter)] = nn.Parameter(parameter.detach().clone(), requires_grad=False)
        else:
            substitutes[id(parameter)] = parameter
    return copy.deepcopy(tower, substitutes)


class FrozenTower:
    """Not a module, so the engine never sees it: a hit on one rank and a miss on another can't hang.

    With `private`, ZeRO-3 partitions the model's own tower, and every rank keeps a whole one here.
    """

    def __init__(
        self, tower: PreTrainedModel, family: VisionFamily, device: torch.device, private: bool, limit_gb: float
    ) -> None:
        self.family = family
        self.device = device
        self.dtype = tower.dtype
        self.tower = _without_projectors(tower, family, private).to(device).eval()
        self.loader = Loader(self._read, device, self.dtype)

        # The thread count changes a CPU's rounding, and a hit has to equal a miss bit for bit.
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
        weights = sorted({str(parameter.dtype) for parameter in self.tower.parameters()})  # tells a quantised tower
        self.key = files.digest(family.source.fingerprint, family.options, weights, machine, torch.__version__)
        self.folder = files.cache_dir("features")
        self.limit = limit_gb * 1e9
        self.unswept = self.limit  # bytes written since the last sweep; the first write brings one
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="features")
        self._writes: deque[Future[None]] = deque()

    def run(self, inputs: dict[str, Tensor]) -> Tensor:
        """The features of one picture's pixels."""
        with torch.no_grad():
            return self.family.features(self.tower, moved(inputs, self.device, self.dtype)).contiguous()

    def __call__(self, picture: Picture) -> Tensor:
        """The picture's features on the device, from the cache or into it."""
        loaded = self.loader.get(picture)
        if _FEATURES in loaded.tensors:
            return moved(loaded.tensors, self.device, self.dtype)[_FEATURES]
        features = self.run(loaded.tensors)  # alone, so that no other picture can change its rounding

        # The host's copy is complete only after `copied`. A later copy back is queued behind it, and needs no wait.
        loaded.tensors = {_FEATURES: features.to("cpu", non_blocking=True)}
        copied = torch.cuda.current_stream(self.device).record_event() if features.is_cuda else None
        self._writes.append(self._writer.submit(self._write, self._path(picture), loaded, copied))
        self.wait_for_writes(leave=_MOST_UNWRITTEN)
        return features

    def wait_for_writes(self, leave: int = 0) -> None:
        """Return when all but the last `leave` pictures' features are in the cache."""
        while len(self._writes) > leave:
            self._writes.popleft().result()

    def _path(self, picture: Picture) -> Path:
        return self.folder / f"{files.digest(self.key, picture.digest)[:40]}.safetensors"

    def _read(self, picture: Picture) -> dict[str, Tensor]:
        """The cached features, or else the tower's inputs."""
        path = self._path(picture)
        with suppress(OSError, SafetensorError):
            os.utime(path)  # it was used last
            return {_FEATURES: load_file(path)[_FEATURES].clone()}  # the clone is read now, and not when first used
        return self.family.load(picture)

    def _write(self, path: Path, loaded: Loaded, copied: torch.cuda.Event | None) -> None:
        """Holds `loaded` until the file is there, so that the features are to be had from one of the two."""
        if copied:
            copied.synchronize()
        try:
            with files.replacing(path) as scratch:
                save_file(loaded.tensors, scratch)
            self._sweep(loaded.tensors[_FEATURES].nbytes)
        except (OSError, SafetensorError):
            log.warn_once(f"can't write to {self.folder}, so pictures' features are computed again")

    def _sweep(self, added: int) -> None:
        """After each hundredth of the limit, delete the least recently used files that are over it."""
        self.unswept += added
        if self.unswept < self.limit / 100:
            return
        self.unswept = 0
        stats = {}
        for path in self.folder.glob("[!.]*.safetensors"):
            with suppress(FileNotFoundError):  # another rank sweeps too
                stats[path] = path.stat()
        held = 0
        for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns, reverse=True):
            held += stats[path].st_size
            if held > self.limit * 0.99:
                path.unlink(missing_ok=True)
