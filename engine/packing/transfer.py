"""Arrays to the device without making the host wait."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """The arrays as tensors on the device, in their order."""
    tensors = [torch.as_tensor(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    moved: dict[int, Tensor] = {}
    for dtype in {tensor.dtype for tensor in tensors}:
        places = [at for at, tensor in enumerate(tensors) if tensor.dtype == dtype]
        moved.update(zip(places, _in_one_copy([tensors[at] for at in places], device), strict=True))
    return [moved[at] for at in range(len(tensors))]


def _in_one_copy(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    # Only a copy from pinned memory lets the host go on. torch keeps the buffer until the copy is done.
    buffer = torch.empty(sum(sizes), dtype=tensors[0].dtype, pin_memory=device.type == "cuda")
    torch.cat([tensor.reshape(-1) for tensor in tensors], out=buffer)
    parts = buffer.to(device, non_blocking=True).split(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
