"""Where each stage keeps a parameter's fp32 master and Adam's state."""

from collections.abc import Iterator
from typing import Any

from engine.errors import UserError
from engine.zero.weights import Shard, check_version, unknown_layout, window

import torch
from torch import Tensor

KINDS = ("master", "exp_avg", "exp_avg_sq")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _inner(engine: Any) -> torch.optim.Optimizer:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def _places(engine: Any) -> Iterator[tuple[Any, Tensor, int]]:
    """Each trained parameter, the master tensor that holds it, and its offset in that stage's buffer."""
    check_version()
    outer, kind = engine.optimizer, type(engine.optimizer).__name__
    if not isinstance(_inner(engine), torch.optim.Adam):
        raise unknown_layout(f"the optimizer is {type(_inner(engine)).__name__}, not torch's Adam or AdamW")
    if outer is _inner(engine):
        yield from ((p, p, 0) for group in outer.param_groups for p in group["params"])
    elif kind == "FP16_UnfusedOptimizer":
        for group, masters in zip(outer.fp16_groups, outer.fp32_groups, strict=True):
            yield from ((p, master, 0) for p, master in zip(group, masters, strict=True))
    elif kind == "DeepSpeedZeroOptimizer":
        groups = zip(outer.bit16_groups, outer.bit16_groups_flat, outer.single_partition_of_fp32_groups, strict=True)
        for group, flat, master in groups:
            for p in group:  # the parameters are views of one buffer, which the ranks share equally
                offset = (p.data_ptr() - flat.data_ptr()) // flat.element_size()
                if not 0 <= offset <= flat.numel() - p.numel() or master.numel() * engine.world_size != flat.numel():
                    raise unknown_layout("a parameter lies outside its group's buffer")
                yield p, master, offset
    elif kind == "DeepSpeedZeroOptimizer_Stage3" and not outer.swap_optimizer:
        for group, master in zip(outer.fp16_groups, outer.fp32_partitioned_groups_flat, strict=True):
            yield from ((p, master, outer.grad_position[outer.get_param_id(p)][1]) for p in group)
    else:
        raise unknown_layout(f"its optimizer is a {kind}")


def _state(engine: Any, master: Tensor) -> dict[str, Tensor]:
    """Adam's state for a master, made as Adam would make it at its first step."""
    inner = _inner(engine)
    if not inner.state[master]:
        step = torch.zeros((), device=master.device if inner.defaults.get("fused") else "cpu")
        inner.state[master] = {"step": step, **{kind: torch.zeros_like(master) for kind in KINDS[1:]}}
    return inner.state[master]


def optimizer_shards(engine: Any, kinds: tuple[str, ...] = KINDS) -> dict[str, Shard]:
    """This rank's live part of every master and moment, as `KIND/PARAMETER NAME`, in one order on all ranks."""
    places = {id(p): (master, offset) for p, master, offset in _places(engine)}
    stage, shards = engine.zero_optimization_stage(), {}
    where = engine.global_rank, engine.world_size
    for name, p in engine.module.named_parameters():
        if id(p) not in places:
            continue
        master, offset = places[id(p)]
        for kind in kinds:
            flat = (master if kind == "master" else _state(engine, master)[kind]).detach().view(-1)
            if stage == 3:
                each = p.ds_tensor.ds_numel
                shards[f"{kind}/{name}"] = window(flat[offset : offset + each], p.ds_shape, 0, each, *where)
            else:
                shards[f"{kind}/{name}"] = (
                    window(flat, p.shape, offset, len(flat), *where) if stage else Shard(p.shape, flat)
                )
    return shards


def publish_masters(engine: Any) -> None:
    """Collective. Make the model's weights those of the masters."""
    outer, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 3:
        outer._partition_all_parameters()
        for index in range(len(outer.fp16_groups)):
            outer._reassign_or_swap_out_partitioned_parameters(index)
    elif stage:
        outer.update_lp_params()
    else:
        for p, master, _ in _places(engine):
            p.data.copy_(master.data)


def counters(engine: Any) -> dict[str, Any]:
    """Adam's count of updates and, in fp16, the loss scaler."""
    scaler = vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}
    adam_step = int(_state(engine, next(_places(engine))[1])["step"])
    return {"adam_step": adam_step, "loss_scaler": {key: scaler[key] for key in _SCALER if key in scaler}}


def set_counters(engine: Any, saved: dict[str, Any]) -> None:
    for _, master, _ in _places(engine):
        _state(engine, master)["step"].fill_(saved["adam_step"])
    if engine.fp16_enabled():
        vars(engine.optimizer.loss_scaler).update(saved["loss_scaler"])


def _refuse_unreduced_gradients(outer: Any) -> None:
    step = outer.step

    def checked() -> Any:
        if any(p.grad is not None for group in outer.fp16_groups for p in group):
            raise UserError("a gradient bypassed ZeRO-3, as one through output_hidden_states does: use --zero 2")
        return step()

    outer.step = checked


def adopt(engine: Any) -> None:
    """Make a new engine behave alike at every stage."""
    if engine.fp16_enabled() and not engine.zero_optimization_stage():
        raise unknown_layout("stage 0 does not scale the loss in fp16")
    set_counters(engine, counters(engine) | {"adam_step": 0})  # in bf16, DeepSpeed has taken a dummy step
    if engine.fp16_enabled():  # the run counts the skips, and ends with a message of its own
        engine.optimizer.loss_scaler.raise_error_at_min_scale = False
    if engine.zero_optimization_stage() == 3:
        _refuse_unreduced_gradients(engine.optimizer)
    if engine.optimizer is not _inner(engine):
        return
    # In fp32 DeepSpeed neither reports the norm nor skips a non-finite update, so the clipping moves here.
    limit, engine._config.gradient_clipping = engine.gradient_clipping(), 0.0

    def clip_or_skip(optimizer: Any, *_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        optimizer._global_grad_norm = torch.nn.utils.clip_grad_norm_(parameters, limit or float("inf"))
        optimizer.overflow = not optimizer._global_grad_norm.isfinite()
        if optimizer.overflow:
            optimizer.zero_grad()

    engine.optimizer.register_step_pre_hook(clip_or_skip)


def outcome(engine: Any) -> tuple[bool, float]:
    """Whether the last step updated the weights, and its gradient norm before clipping."""
    applied = engine.was_step_applied()
    return applied, float(engine.get_global_grad_norm()) if applied else float("nan")
