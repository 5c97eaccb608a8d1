"""Gradients between the first `backward` of a step and its update."""

from collections.abc import Callable

from engine.errors import UserError
from engine.zero.masters import masters

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero import parameter_offload
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

_CHUNK_ELEMENTS = 1 << 26  # gradients are summed in chunks of this size, which bounds the temporary copies


def refuse_unreduced_gradients(engine: DeepSpeedEngine) -> None:
    """At stage 3, a gradient that is still on its parameter at the update was never summed over the ranks."""
    outer = engine.optimizer
    update = outer.step

    def checked_update() -> None:
        if any(p.grad is not None for group in outer.fp16_groups for p in group):
            raise UserError("a gradient bypassed ZeRO-3, as one through output_hidden_states does: use --zero 2")
        update()

    outer.step = checked_update


def _take_gradients(parameters: list[nn.Parameter]) -> Tensor:
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return _flatten_dense_tensors(gradients)


class _Fp32Sums:
    """Wraps an engine's `backward`. After each call, a parameter's gradient is the fp32 sum, rounded once.

    A step of one micro-batch costs nothing.
    """

    def __init__(self, backward: Callable[..., Tensor], parameters: list[nn.Parameter]) -> None:
        self.backward = backward
        self.chunks: list[list[nn.Parameter]] = []
        held = _CHUNK_ELEMENTS
        for parameter in parameters:
            if held >= _CHUNK_ELEMENTS:
                self.chunks.append([])
                held = 0
            self.chunks[-1].append(parameter)
            held += parameter.numel()
        self.calls = 0
        self.sums: list[Tensor] = []

    def reset(self) -> None:
        self.calls = 0
        self.sums = []

    def __call__(self, *args: object, **options: object) -> Tensor:
        if self.calls == 1:
            self.sums = [_take_gradients(chunk).float() for chunk in self.chunks]
        elif self.calls > 1:
            for chunk in self.chunks:
                for parameter in chunk:
                    parameter.grad = None
        loss = self.backward(*args, **options)
        self.calls += 1
        for chunk, total in zip(self.chunks, self.sums, strict=False):
            latest = _take_gradients(chunk)
            rounded = latest.copy_(total.add_(latest))
            for parameter, gradient in zip(chunk, _unflatten_dense_tensors(rounded, chunk), strict=True):
                parameter.grad = gradient.detach()
        return loss


def sum_in_fp32(engine: DeepSpeedEngine) -> None:
    """At stages 0 and 1, sum the micro-batches' half-precision gradients in fp32. At 2 and 3 DeepSpeed does."""
    is_half = engine.bfloat16_enabled() or engine.fp16_enabled()
    if not is_half or engine.zero_optimization_stage() > 1 or engine.managed_gradient_accumulation():
        return
    sums = _Fp32Sums(engine.backward, [member.parameter for master in masters(engine) for member in master.members])
    update = engine.step

    def update_and_reset(*args: object, **options: object) -> None:
        sums.reset()
        update(*args, **options)

    engine.backward = sums
    engine.step = update_and_reset


def _reset_stage_3(engine: DeepSpeedEngine) -> None:
    outer = engine.optimizer
    for bucket in outer.ipg_buckets.values():
        bucket.clear_params()
    outer.params_already_reduced = dict.fromkeys(outer.params_already_reduced, False)
    outer._overflow_clean_up(outer.loss_scale)
    for buffer in outer.grad_partitions_flat_buffers.values():
        buffer.zero_()
    for module in engine.module.modules():
        module.applied_pre_backward_ref_cnt = 0
    running = parameter_offload.FWD_MODULE_STACK  # the engine's module, and then those whose forward was cut short
    del running[running.index(engine.module) + 1 :]
    coordinator = outer.parameter_offload.get_param_coordinator()
    coordinator.release_backward_leftovers()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    outer._partition_all_parameters()


def _reset_stages_1_and_2(engine: DeepSpeedEngine) -> None:
    outer = engine.optimizer
    for bucket in outer.ipg_buckets.values():
        bucket.clear()
    outer.extra_large_param_to_reduce.clear()
    outer.params_already_reduced = [False] * len(outer.params_already_reduced)
    outer._release_ipg_buffers()
    outer.all_grad_tensors = {}
    outer.averaged_gradients = {}
    if outer.cpu_offload:
        outer._offload_accumulated_param_ids = set()
        outer._offload_partition_only_param_ids = set()
        outer._offload_unpublished_param_ids = set()
        outer.reset_cpu_buffers()


def drop_gradients(engine: DeepSpeedEngine) -> None:
    """Reset a step that failed in any forward or backward call, so that it can be retried."""
    stage = engine.zero_optimization_stage()
    if isinstance(engine.backward, _Fp32Sums):
        engine.backward.reset()
    engine.zero_grad()
    if stage == 0:
        return
    hooks = engine.optimizer._backward_hook_state
    hooks.backward_active_depth = 0
    hooks.remaining_grad_acc_hooks = 0
    hooks.reset_for_new_step()
    if stage == 3:
        _reset_stage_3(engine)
    else:
        _reset_stages_1_and_2(engine)
