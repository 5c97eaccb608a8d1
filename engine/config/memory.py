"""The memory plan: the stage, recomputation and token budget that fit on a device."""

from dataclasses import dataclass
from typing import Literal

from engine.config.options import DTYPES, Options

Stage = Literal[0, 1, 2, 3]

USABLE = 0.9  # of a device's memory; the rest is lost between the allocator's blocks
SCRATCH = 3e9  # bytes set aside: CUDA's context, its kernels' workspaces, and a chunk of a language model's logits
STATE_SHARE = 0.45  # weights, gradients and optimizer may take this much of a device before they are sharded further
MIN_TOKENS = 4096  # a GPU idles on smaller micro-batches, and recomputing is then the lesser cost
TOKEN_STEP = 512  # budgets are multiples of this
_FP32 = 4


@dataclass(frozen=True)
class Footprint:
    """What training a model takes, whatever the layout. `engine.models.footprint` counts it."""

    weights: float  # bytes
    trained: float  # how many parameters train
    layers: int
    saved: float  # the bytes that one layer keeps of one token for the backward pass
    hidden: float  # the bytes of one token's hidden state, which is all that a recomputed layer keeps

    @classmethod
    def assumed(cls, cfg: Options, parameters: int, width: int, layers: int) -> "Footprint":
        """For a model that can't be counted: an estimate a little above the largest measured family."""
        size = DTYPES[cfg.precision].itemsize
        trained = parameters if cfg.full else parameters / 100
        return cls(parameters * size, trained, layers, saved=45 * width * size, hidden=width * size)

    def activations(self, recompute: bool) -> float:
        """The bytes of one token at the peak, when the backward pass works on the last layer."""
        backward = self.saved  # a layer's gradients in flight take no more than what it saved
        if recompute:
            return self.layers * self.hidden + self.saved + backward
        return self.layers * self.saved + backward


@dataclass(frozen=True)
class MemoryPlan:
    """A layout, and the bytes that it takes on each rank."""

    zero: Stage
    grad_checkpoint: bool
    micro_tokens: int
    by_kind: dict[str, float]
    memory: float  # what the device has

    @property
    def total(self) -> float:
        """The planned peak."""
        return sum(self.by_kind.values())


def _state(cfg: Options, footprint: Footprint, stage: Stage, ranks: int) -> dict[str, float]:
    """The bytes on one rank that do not depend on the micro-batch."""
    size = DTYPES[cfg.precision].itemsize
    weights = footprint.weights
    gradients = footprint.trained * (size + _FP32)  # a micro-batch's, and their sum over the step
    optimizer = footprint.trained * 3 * _FP32  # master weights and AdamW's two moments
    if stage >= 1:
        optimizer /= ranks
    if stage >= 2:
        gradients /= ranks
    if stage == 3:
        gathered = 2 * footprint.weights / footprint.layers  # the layer that runs and the next
        weights = gathered if cfg.offload else weights / ranks + gathered
    return {"weights": weights, "gradients": gradients, "optimizer": 0 if cfg.offload else optimizer}


def _lowest_stage(cfg: Options, footprint: Footprint, ranks: int, memory: float) -> Stage:
    """Stage 1 is the fastest: it reduces gradients once a step, where 2 and 3 do so after every micro-batch."""
    if ranks == 1 and not cfg.offload:  # sharding saves nothing
        return 1
    stages: list[Stage] = [1, 2] if cfg.quantize else [1, 2, 3]
    fitting = (s for s in stages if sum(_state(cfg, footprint, s, ranks).values()) < STATE_SHARE * memory)
    return next(fitting, stages[-1])


def plan(cfg: Options, footprint: Footprint, ranks: int, memory: float, most_tokens: int | None = None) -> MemoryPlan:
    """What fits in `memory` bytes a rank, for the flags that are not set. `cfg.precision` must not be auto."""
    stage = _lowest_stage(cfg, footprint, ranks, memory) if cfg.zero is None else cfg.zero
    state = _state(cfg, footprint, stage, ranks)
    room = USABLE * memory - min(SCRATCH, memory / 4) - sum(state.values())

    recompute = cfg.grad_checkpoint
    if recompute is None:
        wanted = max(cfg.micro_tokens or MIN_TOKENS, cfg.max_length or 0)  # a sequence is never split
        recompute = wanted * footprint.activations(recompute=False) > room
    bytes_per_token = footprint.activations(recompute)

    tokens = cfg.micro_tokens
    if tokens is None:
        fitting = max(1, int(room / bytes_per_token) // TOKEN_STEP) * TOKEN_STEP
        tokens = min(fitting, most_tokens or fitting)
    activations = max(tokens, cfg.max_length or 0) * bytes_per_token
    return MemoryPlan(stage, recompute, tokens, state | {"activations": activations}, memory)
