"""A frozen vision tower, out of ZeRO's hands, behind a cache on disk that a host's ranks and runs share."""

import os
from contextlib import suppress
from typing import Any

from engine import files, log, zero
from engine.data.pictures import Picture
from engine.rerank.vision import Family

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor


def moved(inputs: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}


class FrozenTower:
    """Not a module, so the engine never sees it: a hit on one rank and a miss on another can't hang."""

    def __init__(self, tower: Any, family: Family, device: torch.device, private: bool, limit_gb: float) -> None:
        self.tower, self.family, self.device, self.dtype = tower, family, device, tower.dtype
        if private:  # ZeRO-3 partitions the model's own tower, which is then never called
            self.tower = type(tower)(tower.config)
            ours = dict(self.tower.named_parameters())
            for name, parameter in tower.named_parameters():
                with zero.whole([parameter]):
                    if name in ours:  # all but a projector that lies inside the tower and has an adapter
                        ours[name].data = parameter.detach().clone()
            self.tower.to(device).requires_grad_(False)
        # The thread count changes a CPU's rounding, and a hit has to equal a miss bit for bit.
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
        self.key = files.digest(family.source.fingerprint, family.options, self.dtype, machine, torch.__version__)
        self.folder, self.limit = files.cache_dir("features"), limit_gb * 1e9
        self.unswept = self.limit

    def run(self, inputs: dict[str, Tensor]) -> Tensor:
        with torch.no_grad():
            return self.family.features(self.tower.eval(), moved(inputs, self.device, self.dtype)).contiguous()

    def __call__(self, picture: Picture) -> Tensor:
        path = self.folder / f"{files.digest(self.key, picture.digest)[:40]}.safetensors"
        with suppress(OSError, SafetensorError):
            os.utime(path)
            return load_file(path)["features"].to(self.device, copy=True)
        features = self.run(self.family.load(picture))  # alone, so that no other picture can change its rounding
        try:
            with files.replacing(path) as scratch:
                save_file({"features": features}, scratch)
            self._sweep(features.nbytes)
        except (OSError, SafetensorError):
            log.warn_once(f"can't write to {self.folder}, so pictures' features are computed again")
        return features

    def _sweep(self, added: int) -> None:
        """After each hundredth of the limit, delete the least recently used files that are over it."""
        self.unswept += added
        if self.unswept < self.limit / 100:
            return
        self.unswept, entries = 0, []
        for path in self.folder.glob("[!.]*.safetensors"):
            with suppress(FileNotFoundError):  # another rank sweeps too
                entries.append((-path.stat().st_mtime_ns, path.stat().st_size, path))
        held = 0
        for _, size, path in sorted(entries):
            if (held := held + size) > self.limit * 0.99:
                path.unlink(missing_ok=True)
