"""What `engine.zero.optimizer` had, when the optimizer was always Adam."""

from engine.zero import Shard, adopt, live_state, outcome, publish_masters
from engine.zero.masters import inner_optimizer, masters

import torch
from deepspeed import DeepSpeedEngine

__all__ = ["KINDS", "adopt", "optimizer_shards", "outcome", "publish_masters"]

KINDS = ("master", "exp_avg", "exp_avg_sq")


def optimizer_shards(engine: DeepSpeedEngine, kinds: tuple[str, ...] = KINDS) -> dict[str, Shard]:
    """This rank's live part of every master and moment. Before the first update, Adam's state is made here."""
    inner = inner_optimizer(engine)
    for master in masters(engine):
        if kinds != KINDS[:1] and not inner.state[master.tensor]:
            step = torch.zeros((), device=master.tensor.device if inner.defaults.get("fused") else "cpu")
            inner.state[master.tensor] = {"step": step, **{kind: torch.zeros_like(master.tensor) for kind in KINDS[1:]}}
    return {name: shard for name, shard in live_state(engine).items() if name.partition("/")[0] in kinds}
