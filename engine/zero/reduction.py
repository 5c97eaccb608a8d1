"""Stage 1's gradient reduction, once per flat buffer instead of once per tensor.

DeepSpeed walks over every trained tensor several times in `engine.step()`, and the GPU waits for that. A group's
parameters are views of one flat buffer, so their gradients can be reduced as one too.
"""

from engine.zero.masters import Master, inner_optimizer, masters

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch._utils import _flatten_dense_tensors

_NORM_ELEMENTS = 1 << 24


def _flat_gradient(master: Master, length: int) -> Tensor:
    """Take a group's gradients, laid out as its parameters are. Gaps and unused parameters get zeros."""
    parts = []
    end = 0
    for member in sorted(master.members, key=lambda member: member.offset):  # round_robin_gradients reorders them
        parameter = member.parameter
        if parameter.grad is not None:
            if member.offset > end:
                parts.append(parameter.new_zeros(member.offset - end))
            parts.append(parameter.grad)
            parameter.grad = None
            end = member.offset + parameter.numel()
    parts.append(master.members[0].parameter.new_zeros(length - end))
    return _flatten_dense_tensors(parts)


def reduce_by_buffer(engine: DeepSpeedEngine) -> None:
    """Replace stage 1's reduction. Offload, Muon and DeepSpeed's own accumulation keep the stock one."""
    outer = engine.optimizer
    needs_each_tensor = any(group.get("use_muon") for group in inner_optimizer(engine).param_groups)
    if (
        engine.managed_gradient_accumulation()
        or outer.cpu_offload
        or outer.use_grad_accum_attribute
        or needs_each_tensor
    ):
        return
    groups = masters(engine)
    ranks = dist.get_world_size(outer.dp_process_group)
    rank = dist.get_rank(outer.dp_process_group)

    @torch.no_grad()
    def reduce_gradients(pipeline_parallel: bool = False) -> None:
        for master in groups:
            size = master.tensor.numel()
            flat = _flat_gradient(master, size * ranks)
            if ranks > 1:
                flat = flat.to(engine.communication_data_type).div_(ranks)
                dist.all_reduce(flat, group=outer.dp_process_group)
                flat = flat[rank * size : (rank + 1) * size].clone()  # so that the others' parts are freed
            outer.averaged_gradients[master.group] = [flat]

    stock_norm = outer.get_grad_norm_direct

    def norm_by_chunks(gradients: list[Tensor], *args: object, **options: object) -> Tensor:
        """DeepSpeed takes a norm in fp64, for which it would copy the whole buffer."""
        (flat,) = gradients
        norms = [torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in flat.split(_NORM_ELEMENTS)]
        return stock_norm([torch.stack(norms)], *args, **options)

    outer.reduce_gradients = reduce_gradients
    outer.get_grad_norm_direct = norm_by_chunks
    outer._update_model_bit16_weights = lambda group: None  # the parameters stay views of their buffer
    for hook in outer._grad_acc_hooks:  # at this stage they only count
        hook.remove()
    outer._grad_acc_hooks.clear()
