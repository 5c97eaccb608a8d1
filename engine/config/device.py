"""The flags that fit a run to its hardware."""

from dataclasses import dataclass
from typing import Literal

from engine.config.settings import POSITIVE, Settings, flag


@dataclass(frozen=True, kw_only=True)
class Device(Settings):
    """How one rank computes, in training and in scoring."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "auto: bf16 on a GPU that has it.")
    micro_tokens: int | None = flag(None, "Token budget of a forward call. None: by memory.", POSITIVE, free=True)
    threads: int | None = flag(None, "CPU threads a rank. None: an equal share of the cores.", POSITIVE, free=True)
    fast: bool = flag(True, "Take the fast paths: no padding, shared prefixes, fused LoRA.", free=True)


@dataclass(frozen=True, kw_only=True)
class Sharding(Settings):
    """How training is laid out over the ranks and their memory."""

    zero: Literal[0, 1, 2, 3] | None = flag(None, "ZeRO stage. None: the lowest of 1 to 3 that fits.", free=True)
    offload: bool = flag(False, "Keep the optimizer, and at stage 3 the weights, in host memory.", free=True)
    grad_checkpoint: bool | None = flag(None, "Recompute activations. None: where memory is short.", free=True)
    compile: bool | None = flag(None, "torch.compile each layer. None: on a GPU, if the run repays it.", free=True)
    deterministic: bool = flag(False, "Use deterministic CUDA kernels, for bit-identical runs.", free=True)
    ds_config: str | None = flag(None, "A DeepSpeed JSON file; flags win over it.", path=True)
