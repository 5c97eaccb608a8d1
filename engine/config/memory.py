"""The memory plan: the stage, recomputation and token budget that fit on a device."""

from typing import Any

from engine.config.options import Options
from engine.config.settings import DTYPES


def memory_plan(cfg: Options, parameters: int, width: int, layers: int, ranks: int, memory: int) -> dict[str, Any]:
    """The stage, gradient checkpointing and token budget that fit in `memory` bytes a rank, where flags are silent."""
    size = DTYPES[cfg.precision].itemsize
    weights, trained = parameters * size, parameters * (1 if cfg.full else 0.01)
    gradients, optimizer = trained * size, 0 if cfg.offload else trained * 12
    held = [weights + gradients + optimizer, weights + gradients + optimizer / ranks]
    held += [weights + (gradients + optimizer) / ranks, (weights + gradients + optimizer) / ranks]
    # Stage 1 is the fastest: it reduces gradients once a step, where 2 and 3 do so after every micro-batch.
    stage = cfg.zero if cfg.zero is not None else next((s for s in (1, 2) if held[s] < 0.45 * memory), 3)
    room, per_layer = 0.8 * memory - held[stage], 24 * width * size  # activation bytes of one token
    recompute = room / (per_layer * layers) < 4096 if cfg.grad_checkpoint is None else cfg.grad_checkpoint
    fitting = room / (2 * per_layer + layers * width * size if recompute else per_layer * layers)
    return {"zero": stage, "grad_checkpoint": recompute, "micro_tokens": max(512, int(fitting) // 512 * 512)}
