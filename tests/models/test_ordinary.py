"""The model in a recipe behaves as in plain PyTorch: hooks, copies and layers' states."""

import contextlib
import copy
import functools
from dataclasses import replace

from engine import distributed, models, optim, state, zero
from engine.config.ds_config import deepspeed_config
from engine.errors import UserError
from engine.models import lora
from engine.packing import Packer, Tokens, layer_states
from engine.packing.layers import has_users_hook
from engine.rerank import Reranker
from engine.sft.model import TokenLosses
from recipes import lora_sft

import deepspeed
import numpy as np
import peft
import pytest
import rig
import tiny
import torch
from torch.nn.modules.module import register_module_forward_hook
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


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("way", ["head", "before the head", "adapted model", "backbone", "every module"])
def test_a_hook_around_the_head_acts_as_in_stock_peft(model, adapter, way, fast):
    _, ours, inputs = built(model("llama"), adapter("llama"), distributed.alone("cpu"), fast=fast)
    stock = stock_model(model("llama"), adapter("llama"))
    before, positions = ours(**inputs), []

    def flattened(_, args, output):
        return replace(output, logits=output.logits.tanh())

    def scaled(chosen, module, args, output):
        return output * 9 if module is chosen else None

    def halved(_, args, output):
        positions.append(output.last_hidden_state.shape[:2].numel())
        return replace(output, last_hidden_state=output.last_hidden_state / 2)

    with contextlib.ExitStack() as hooks:
        for each in (ours.model, stock):
            lm, low_rank = each.get_base_model(), each.model.model.layers[0].mlp.up_proj.lora_B.default
            register, hook = {
                "head": (lm.lm_head.register_forward_hook, lambda _, args, out: out.tanh()),
                "before the head": (lm.lm_head.register_forward_pre_hook, lambda _, args: args[0] / 3),
                "adapted model": (each.register_forward_hook, flattened),
                "backbone": (lm.model.register_forward_hook, halved),
                "every module": (register_module_forward_hook, functools.partial(scaled, low_rank)),
            }[way]
            hooks.enter_context(register(hook))
        found, expected = ours(**inputs), stock_losses(stock)
    torch.testing.assert_close(found, expected)
    assert not before.allclose(expected) and all(count > len(ROWS) for count in positions[:1])


def test_a_hook_on_a_yes_no_scorers_head_acts(model):
    reranker = Reranker(model("qwen3"), template=tiny.TEMPLATE)
    before = torch.tensor(reranker.score("a cat", tiny.WORDS[:3]))
    reranker.scorer.base.lm_head.register_forward_hook(lambda _, args, out: out * 3)
    torch.testing.assert_close(torch.tensor(reranker.score("a cat", tiny.WORDS[:3])), before * 3)


def _at_stage_3(folder, adapter):
    world = distributed.start()
    cfg, model, inputs = built(folder, adapter, world, zero=3)
    optimizer = torch.optim.AdamW(optim.groups(model, 1e-3))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=deepspeed_config(cfg, model))
    zero.adopt(engine)
    base = models.base(model.model)
    assert not has_users_hook([model.model, base, base.lm_head, base.model, *base.model.layers])
    with pytest.raises(UserError, match="a copy would hold no weights"):
        torch.optim.swa_utils.AveragedModel(model)
    with base.lm_head.register_forward_hook(lambda _, args, out: out * 2):
        losses = engine(**inputs)
    engine.backward(losses.sum())
    prompt = torch.tensor(ROWS[world.rank])[None]
    return losses.tolist(), model.model.generate(prompt, max_new_tokens=2 + 6 * world.rank).tolist()


def test_at_stage_3_ranks_generate_to_their_own_lengths_and_a_copy_is_refused(model, adapter):
    stock = stock_model(model("llama"), adapter("llama"))
    found = rig.on_ranks(2, _at_stage_3, model("llama"), adapter("llama"), seconds=60)
    for rank, (_, ids) in enumerate(found):
        assert ids == stock.generate(torch.tensor(ROWS[rank])[None], max_new_tokens=2 + 6 * rank).tolist()
    stock.get_base_model().lm_head.register_forward_hook(lambda _, args, out: out * 2)
    torch.testing.assert_close(torch.tensor(found[0][0]), stock_losses(stock))


def test_an_adapter_that_trains_the_bases_biases_cannot_be_disabled():
    adapted = peft.get_peft_model(tiny.build("bert"), peft.LoraConfig(bias="all"))
    with pytest.raises(UserError, match="--lora-bias"), lora.disabled(adapted):
        pass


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
