"""RMS normalisation in one CUDA kernel, where transformers takes eight and keeps an fp32 copy of the input."""

import torch
from torch import Tensor, nn

# transformers' classes that compute weight * x / rms(x). Gemma's adds 1 to its weight, and is left alone.
_PLAIN = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen2VLRMSNorm")


class FusedRMSNorm(nn.Module):
    """Stands in for one of transformers' RMS norms, with its weight under the same name."""

    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Normalise the last axis. The kernel computes in fp32."""
        return nn.functional.rms_norm(hidden_states, hidden_states.shape[-1:], self.weight, self.variance_epsilon)


def fuse_norms(model: nn.Module, device: torch.device) -> None:
    """Switch the model's RMS norms to the fused kernel, if it is to run on a device that has one."""
    if device.type != "cuda":
        return
    for module in model.modules():
        if type(module).__name__ in _PLAIN:
            module.__class__ = FusedRMSNorm
