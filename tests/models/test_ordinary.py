"""The model in a recipe behaves as in plain PyTorch: hooks, copies and layers' states."""

import copy

from engine import distributed, models, optim, state, zero
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.packing import Packer, Tokens, layer_states
from engine.sft.model import TokenLosses
from recipes import lora_sft

import deepspeed
import numpy as np
import peft
import pytest
import rig
import tiny
import torch
from transformers import AutoModelForCausalLM

ROWS = [np.arange(20, 31), np.r_[20:25, 60:63], np.arange(20, 23)]  # the last is all a shared prefix


def built(folder, adapter, world, **flags):
    cfg = lora_sft.Config(model=str(folder), precision="fp32", dropout=0.0, clip=0, **{"zero": 1} | flags)
    source = models.fetch(cfg, world)
    adapted = lora.attach(models.load(source, cfg, AutoModelForCausalLM), cfg, models.adapters.read_adapter(adapter))
    packer = Packer(source.config, cfg.fast, world.device, world)
    model = models.ready(TokenLosses(adapted, packer), cfg).train()
    tokens, read = packer.collate([Tokens(ids, np.array([len(ids) - 1])) for ids in ROWS])
    return cfg, model, {"tokens": tokens, "read": read, "targets": torch.full((len(ROWS),), 9)}


def stock_model(folder, adapter):
    return peft.PeftModel.from_pretrained(tiny.stock(folder), adapter, is_trainable=True).eval()


def stock_losses(stock):
    return torch.stack([-stock(torch.tensor(ids)[None]).logits[0, -1].log_softmax(0)[9] for ids in ROWS])


@pytest.mark.parametrize("part", ["lora_A.default", "lora_B.default", "base_layer"])
def test_a_hook_within_a_lora_layer_acts_as_in_stock_peft(model, adapter, part):
    _, ours, inputs = built(model("llama"), adapter("llama"), distributed.alone("cpu"))
    stock = stock_model(model("llama"), adapter("llama"))
    before = ours(**inputs)
    for each in (ours.model, stock):
        module = each.get_submodule(f"base_model.model.model.layers.1.mlp.up_proj.{part}")
        module.register_forward_hook(lambda _, args, out: out * 0.1)
    torch.testing.assert_close(ours(**inputs), stock_losses(stock))
    assert not before.allclose(stock_losses(stock))


def _copies(folder, adapter):
    _, model, inputs = built(folder, adapter, distributed.start())
    expected = model(**inputs).tolist()
    twins = copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(0.5)
    return expected, [twin(**inputs).tolist() for twin in twins], model(**inputs).tolist()


def test_a_copy_and_an_average_have_weights_of_their_own(model, adapter):
    ((expected, found, changed),) = rig.on_ranks(1, _copies, model("llama"), adapter("llama"))
    assert found == [expected, expected] and changed != expected


def auxiliary(states):
    return sum((at + 1) * own.square().mean() for at, own in enumerate(states))


CASES = [(-1, {}), (0, {"zero": 3}), (-1, {"zero": 3, "grad_checkpoint": True}), (-1, {"fast": False, "zero": 2})]


def _auxiliary_gradients(folder, adapter):
    found = []
    for layer, flags in CASES:
        cfg, model, inputs = built(folder, adapter, distributed.start(), **flags)
        optimizer = torch.optim.AdamW(optim.groups(model, 1e-3), betas=(0.0, 0.9))
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(cfg, model))
        zero.adopt(engine)
        with layer_states(engine, layer) as states:
            losses = engine(**inputs)
        engine.backward(losses.sum() + auxiliary(states), scale_wrt_gas=False)
        engine.step()
        moments = state.gather(zero.live_state(engine))
        found.append({n.removeprefix("exp_avg/model."): t.numpy() for n, t in moments.items() if "exp_avg/" in n})
    return found


def test_a_loss_on_any_layers_states_has_the_stock_gradient_at_any_stage(model, adapter):
    gradients = rig.on_ranks(2, _auxiliary_gradients, model("llama"), adapter("llama"))[0]
    for (layer, flags), found in zip(CASES, gradients, strict=True):
        stock, states = stock_model(model("llama"), adapter("llama")), []
        stock.model.model.layers[layer].register_forward_hook(lambda _, args, out, states=states: states.append(out[0]))
        (stock_losses(stock).sum() + auxiliary(states)).backward()
        rig.assert_close(found, {n: p.grad for n, p in stock.named_parameters() if p.requires_grad}, 1e-4, flags)
