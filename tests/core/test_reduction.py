"""Stage 1's reduction by the buffer, against plain PyTorch."""

from engine import distributed, optim, zero
from engine.config import Options
from engine.config.ds_config import deepspeed_config

import deepspeed
import pytest
import rig
import torch


class Branches(torch.nn.Module):
    """Each rank uses a branch of its own, and nobody the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = torch.nn.Linear(3, 5)
        self.branches = torch.nn.ModuleList(torch.nn.Linear(5, size) for size in (1, 7, 2))

    def forward(self, rank):
        return self.branches[rank](self.trunk(torch.arange(3.0) + rank).tanh()).square().sum()


def sgd(model):
    return torch.optim.SGD(optim.groups(model, 0.1, weight_decay=0.5))


def _two_steps(round_robin):
    rank, model = distributed.start().rank, Branches()
    config = deepspeed_config(Options(zero=1, precision="fp32", clip=0.5), model)
    config["zero_optimization"]["round_robin_gradients"] = round_robin
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=config)
    zero.adopt(engine)
    for _ in range(2):
        engine.backward(engine(rank), scale_wrt_gas=False)
        engine(rank).backward()  # torch's own backward counts too
        engine.step()
    return optim.report(engine)["grad_norm"], {name: weight.tolist() for name, weight in model.named_parameters()}


def _both_orders():
    return [_two_steps(round_robin) for round_robin in (False, True)]


def test_ranks_that_use_different_parameters_in_any_order_of_the_buffer():
    model = Branches()
    optimizer = sgd(model)
    for _ in range(2):
        optimizer.zero_grad()
        (model(0) + model(1) + 0 * model(2)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    for results in rig.on_ranks(2, _both_orders):
        for found_norm, weights in results:
            assert found_norm == pytest.approx(float(norm), rel=1e-5)
            rig.assert_close(weights, {name: weight.detach() for name, weight in model.named_parameters()})
