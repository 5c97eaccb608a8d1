"""Makes every ZeRO stage agree on the optimizer's initial state, on clipping, and on skipping non-finite updates."""

import math
import weakref

from engine.errors import UserError
from engine.zero.fetching import lighten_stage_3, refuse_copies
from engine.zero.gradients import refuse_unreduced_gradients, sum_in_fp32
from engine.zero.masters import inner_optimizer, masters
from engine.zero.reduction import reduce_by_buffer
from engine.zero.weights import unknown_layout

import torch
from deepspeed import DeepSpeedEngine

# These look at a parameter as a whole, and stages 1 to 3 give an optimizer flat slices of many.
_NEED_WHOLE_PARAMETERS = ("Muon", "Adafactor")
_ADOPTED: weakref.WeakSet[DeepSpeedEngine] = weakref.WeakSet()


def _refuse_what_cannot_train(engine: DeepSpeedEngine) -> None:
    stage = engine.zero_optimization_stage()
    name = type(inner_optimizer(engine)).__name__
    if engine.fp16_enabled() and stage == 0:
        raise unknown_layout("stage 0 does not scale the loss in fp16")
    if name in _NEED_WHOLE_PARAMETERS and stage > 0:
        other_way = ", or DeepSpeed's own Muon (see docs/your-own-recipe.md)" if name == "Muon" else ""
        raise UserError(f"{name} needs whole matrices, and ZeRO-{stage} gives it flat slices: use --zero 0{other_way}")


def _undo_the_dummy_step(engine: DeepSpeedEngine) -> None:
    """At stage 0 in half precision DeepSpeed has taken a step with zero gradients, which counts and decays."""
    inner_optimizer(engine).state.clear()
    for master in masters(engine):
        master.tensor.data.copy_(master.members[0].parameter.data)


def _add_clipping_and_skipping(engine: DeepSpeedEngine) -> None:
    """At stage 0 in fp32 DeepSpeed neither reports the norm nor skips an update that is not finite."""
    limit = engine.gradient_clipping() or math.inf
    engine._config.gradient_clipping = 0.0

    def clip_or_skip(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        norm = torch.nn.utils.clip_grad_norm_(parameters, limit)
        engine.optimizer._global_grad_norm = norm
        engine.optimizer.overflow = not norm.isfinite()
        if engine.optimizer.overflow:
            optimizer.zero_grad()  # an optimizer passes over a parameter with no gradient

    engine.optimizer.register_step_pre_hook(clip_or_skip)


def adopt(engine: DeepSpeedEngine) -> None:
    """Make a new engine behave alike at every stage. A second call does nothing."""
    if engine in _ADOPTED:
        return
    _ADOPTED.add(engine)
    _refuse_what_cannot_train(engine)
    stage = engine.zero_optimization_stage()
    if engine.optimizer is inner_optimizer(engine):
        _add_clipping_and_skipping(engine)
    elif stage == 0:
        _undo_the_dummy_step(engine)
    elif stage == 1:
        reduce_by_buffer(engine)
    elif stage == 3:
        refuse_unreduced_gradients(engine)
        refuse_copies(engine.module)
        lighten_stage_3(engine.module)
    if engine.fp16_enabled():  # we count the skips, and end with a message of our own
        engine.optimizer.loss_scaler.raise_error_at_min_scale = False
    sum_in_fp32(engine)


def outcome(engine: DeepSpeedEngine) -> tuple[bool, float]:
    """Whether the last step updated the weights, and its gradient norm before clipping."""
    if not engine.was_step_applied():
        return False, math.nan
    norm = engine.get_global_grad_norm()
    if norm is None:  # stage 0 in fp32
        raise UserError("DeepSpeed reports no gradient norm at this stage: call zero.adopt(engine) before the loop")
    return True, float(norm)
