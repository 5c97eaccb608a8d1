"""A few outputs of the live model. They are stored with its weights, and an export must give them again.

A module takes part by having `probe_inputs()`, which gives JSON, and `probe_arguments(inputs)`, which makes the
arguments of `forward` from that.
"""

import inspect
import json
from pathlib import Path
from typing import Any, NamedTuple

from engine.batches import evaluating

import torch
from torch import Tensor, nn

FILE = "probe.json"


class LiveProbe(NamedTuple):
    """What the file holds."""

    inputs: Any
    outputs: list[float]


def outputs(model: nn.Module, inputs: Any) -> Tensor | None:
    """Collective. Flat and on the host, from a module or its engine. None where a recipe has changed what it is."""
    module: Any = getattr(model, "module", model)
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    # Nothing is compiled for this one call, and training draws as if it had never been made.
    with evaluating(model), torch.compiler.set_stance("force_eager"), torch.random.fork_rng(devices):
        arguments = module.probe_arguments(inputs)
        try:
            inspect.signature(module.forward).bind(**arguments)
        except TypeError:
            return None
        result = model(**arguments)
    return result.float().flatten().cpu() if isinstance(result, Tensor) else None


def take(engine: nn.Module) -> dict[str, bytes]:
    """Collective. The file for a checkpoint of the engine as it is now; {} for a module that has no probe."""
    module: Any = engine.module
    if not hasattr(type(module), "probe_inputs"):  # a wrapper may hand the attribute on, and yet compute otherwise
        return {}
    inputs = module.probe_inputs()
    found = outputs(engine, inputs)
    return {} if found is None else {FILE: json.dumps(LiveProbe(inputs, found.tolist())._asdict()).encode()}


def read(folder: Path) -> LiveProbe | None:
    """The one that was stored in `folder`, if any was."""
    return LiveProbe(**json.loads((folder / FILE).read_bytes())) if (folder / FILE).is_file() else None
