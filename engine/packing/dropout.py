"""Dropout for the CPU, where torch draws one number at a time and that costs a third of a small encoder's step."""

import numpy as np
import torch
from torch import Tensor, nn


def keep_mask(like: Tensor, p: float) -> Tensor:
    """Ones and zeros, zero with chance `p` to within 2**-17. Its seed is torch's, so recomputation draws it again."""
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(like.numel() // 4 + 1).view(np.int16)
    threshold = min(round(p * 65536), 65535) - 32768
    return torch.from_numpy(bits)[: like.numel()].ge_(threshold).view(like.shape).to(like.dtype)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if self.training and 0 < self.p < 1 and input.is_cpu:
            return input * keep_mask(input, self.p).div_(1 - self.p)
        return super().forward(input)
