"""The only code that touches DeepSpeed's private attributes.

Two words recur. A *master* is the fp32 tensor that the optimizer updates: at stage 0 one for each parameter, and at the
other stages one flat slice of many parameters on each rank. A *shard* is this rank's part of one named tensor.
"""

import logging


def _is_not_import_banner(record: logging.LogRecord) -> bool:
    return "Setting accelerator to CPU" not in str(record.msg)


# Every rank would print that line while DeepSpeed is imported. Recipes state the device themselves.
logging.getLogger("DeepSpeed").addFilter(_is_not_import_banner)

from engine.zero.fetching import fetch_as_one, gather_without_copies, within_forward
from engine.zero.gradients import drop_gradients
from engine.zero.masters import publish_masters
from engine.zero.optimizer import (
    blank_state,
    counters,
    live_state,
    master_shards,
    optimizer_kind,
    set_counters,
    state_buffers,
)
from engine.zero.updates import adopt, outcome
from engine.zero.weights import (
    Shard,
    shape,
    skip_compiled_ops,
    weight_shards,
    whole,
)

logging.getLogger("DeepSpeed").removeFilter(_is_not_import_banner)

__all__ = [
    "Shard",
    "adopt",
    "blank_state",
    "counters",
    "drop_gradients",
    "fetch_as_one",
    "gather_without_copies",
    "live_state",
    "master_shards",
    "optimizer_kind",
    "outcome",
    "publish_masters",
    "set_counters",
    "shape",
    "skip_compiled_ops",
    "state_buffers",
    "weight_shards",
    "whole",
    "within_forward",
]
