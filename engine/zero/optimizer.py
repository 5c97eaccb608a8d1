"""Any torch optimizer's state, by parameter name and whatever the stage.

Tensors are named `KEY/PARAMETER`, as in `exp_avg/head.weight`, and the key `master` is the fp32 weight itself. What is
one number for a whole master, such as Adam's `step`, is a counter.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import UserError
from engine.zero.masters import Master, inner_optimizer, masters, shard_of
from engine.zero.weights import Shard, shape, unknown_layout

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

_ENGINE_COUNTS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_LOSS_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_SWITCHES = ("amsgrad", "centered", "momentum")  # settings with which an optimizer keeps more state


def _is_counter(key: str, value: object, master: Master) -> bool:
    if not isinstance(value, Tensor) or key == "step":
        return True
    return value.ndim == 0 and master.tensor.ndim > 0


def _tensors(engine: DeepSpeedEngine, master: Master) -> dict[str, Tensor]:
    state = inner_optimizer(engine).state.get(master.tensor, {})
    return {key: value for key, value in sorted(state.items()) if not _is_counter(key, value, master)}


def _muon_matrices(engine: DeepSpeedEngine, master: Master) -> list[Tensor] | None:
    """At stages 1 and 2, Muon's momentum holds the whole of each matrix that this rank has any part of."""
    if engine.zero_optimization_stage() not in (1, 2) or engine.optimizer.cpu_offload:
        return None
    if not inner_optimizer(engine).param_groups[master.group].get("use_muon"):
        return None
    return engine.optimizer.params_in_partition[master.group]


def _muon_shards(engine: DeepSpeedEngine, master: Master, momentum: Tensor, whole: bool) -> dict[str, Shard]:
    matrices = _muon_matrices(engine, master) or []
    parts = momentum.split([matrix.numel() for matrix in matrices])
    held = {id(matrix): part for matrix, part in zip(matrices, parts, strict=True)}
    shards = {}
    for member in master.members:
        part = held.get(id(member.parameter), momentum[:0])
        place = shard_of(engine, member, master.tensor)
        start = sum((place.sizes or ())[: engine.global_rank])
        own = place._replace(local=part[start : start + len(place.local)])
        shards[member.name] = Shard(place.shape, part) if whole else own
    return shards


def _shards(engine: DeepSpeedEngine, master: Master, key: str, tensor: Tensor, to_fill: bool) -> dict[str, Shard]:
    if engine.zero_optimization_stage() == 0:  # a master is one whole parameter, so its state may have any shape
        by_name = {master.members[0].name: Shard(tensor.shape, tensor.detach().view(-1))}
    elif key != "master" and _muon_matrices(engine, master) is not None:
        by_name = _muon_shards(engine, master, tensor, whole=to_fill)
    elif tensor.shape == master.tensor.shape:
        by_name = {member.name: shard_of(engine, member, tensor) for member in master.members}
    else:
        raise UserError(
            f"the optimizer's {key} is not one number for each weight, so it can't be sharded: use --zero 0"
        )
    return {f"{key}/{name}": shard for name, shard in by_name.items()}


def master_shards(engine: DeepSpeedEngine) -> dict[str, Shard]:
    """This rank's live part of every trained parameter's fp32 weight, as `master/PARAMETER`."""
    shards: dict[str, Shard] = {}
    for master in masters(engine):
        shards |= _shards(engine, master, "master", master.tensor, to_fill=False)
    return shards


def state_buffers(engine: DeepSpeedEngine) -> list[Tensor]:
    """The tensors that `live_state` gives views of. While these stay the same objects, so do the views."""
    return [tensor for master in masters(engine) for tensor in (master.tensor, *_tensors(engine, master).values())]


def live_state(engine: DeepSpeedEngine) -> dict[str, Shard]:
    """This rank's live part of the masters and of every tensor that the optimizer keeps, in one order on all ranks."""
    shards = master_shards(engine)
    for master in masters(engine):
        for key, tensor in _tensors(engine, master).items():
            shards |= _shards(engine, master, key, tensor, to_fill=False)
    return shards


def _blank(engine: DeepSpeedEngine, master: Master, key: str, saved_shape: Sequence[int]) -> Tensor:
    if engine.zero_optimization_stage() == 0:
        return master.tensor.new_zeros(tuple(saved_shape))
    if tuple(saved_shape) != tuple(shape(master.members[0].parameter)):
        raise UserError(
            f"the optimizer's {key} is not one number for each weight, so it can't be sharded: use --zero 0"
        )
    matrices = _muon_matrices(engine, master)
    if matrices is not None:
        return master.tensor.new_zeros(sum(matrix.numel() for matrix in matrices))
    if engine.zero_optimization_stage() == 3 and inner_optimizer(engine).param_groups[master.group].get("use_muon"):
        return torch.zeros_like(master.tensor, dtype=engine.communication_data_type)
    return torch.zeros_like(master.tensor)


def blank_state(engine: DeepSpeedEngine, saved_shapes: Mapping[str, Sequence[int]]) -> dict[str, Shard]:
    """Replace the optimizer's state with zeros shaped as in a checkpoint, and return the shards to fill."""
    keys = sorted({name.partition("/")[0] for name in saved_shapes} - {"master"})
    inner = inner_optimizer(engine)
    shards: dict[str, Shard] = {}
    for master in masters(engine):
        inner.state.pop(master.tensor, None)
        for key in keys:
            saved_shape = saved_shapes.get(f"{key}/{master.members[0].name}")
            if saved_shape is not None:
                inner.state[master.tensor][key] = _blank(engine, master, key, saved_shape)
                shards |= _shards(engine, master, key, inner.state[master.tensor][key], to_fill=True)
    return shards


def optimizer_kind(engine: DeepSpeedEngine) -> str:
    """Optimizers of one kind can load each other's state."""
    inner = inner_optimizer(engine)
    name = "Adam" if isinstance(inner, torch.optim.Adam) else type(inner).__name__
    return " with ".join([name, *(switch for switch in _SWITCHES if inner.param_groups[0].get(switch))])


def _optimizer_counters(engine: DeepSpeedEngine) -> dict[str, dict[str, Any]]:
    """Under "" those of the first master, and by parameter name any that differ. A tensor is a list of one number."""
    by_name: dict[str, dict[str, Any]] = {}
    for master in masters(engine):
        own = {}
        for key, value in inner_optimizer(engine).state.get(master.tensor, {}).items():
            if not _is_counter(key, value, master):
                continue
            if not isinstance(value, Tensor | int | float | None):
                raise unknown_layout(f"the optimizer's {key} is a {type(value).__name__}, not a tensor or a number")
            own[key] = [value.item()] if isinstance(value, Tensor) else value
        if own != by_name.setdefault("", own):
            by_name |= {member.name: own for member in master.members}
    return by_name


def counters(engine: DeepSpeedEngine) -> dict[str, Any]:
    """As JSON: the engine's counts of steps, the optimizer's own counters and, in fp16, the loss scaler."""
    scaler = vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}
    own = _optimizer_counters(engine)
    step = own[""].get("step", engine.global_steps - engine.skipped_steps)
    return {
        "adam_step": int(step[0] if isinstance(step, list) else step),  # the updates that were applied
        "skips_in_a_row": getattr(engine, "skips_in_a_row", 0),  # which optim.report keeps
        "loss_scaler": {key: scaler[key] for key in _LOSS_SCALER if key in scaler},
        "optimizer": {"kind": optimizer_kind(engine), "counters": own},
        "engine": {name: getattr(engine, name) for name in _ENGINE_COUNTS},
    }


def set_counters(engine: DeepSpeedEngine, saved: Mapping[str, Any]) -> None:
    """Restore what `counters` gave."""
    inner = inner_optimizer(engine)
    by_name = saved["optimizer"]["counters"]
    for master in masters(engine):
        settings = inner.param_groups[master.group]
        for key, value in by_name.get(master.members[0].name, by_name[""]).items():
            is_on_host = key == "step" and not (settings.get("fused") or settings.get("capturable"))
            if isinstance(value, list):
                value = torch.tensor(
                    value[0], dtype=torch.float32, device="cpu" if is_on_host else master.tensor.device
                )
            inner.state[master.tensor][key] = value
    if engine.fp16_enabled():
        vars(engine.optimizer.loss_scaler).update(saved["loss_scaler"])
    engine.skips_in_a_row = saved.get("skips_in_a_row", 0)
    for name, count in saved["engine"].items():
        setattr(engine, name, count)
