"""The chunked loss, against the stock model's own logits."""

from engine.errors import UserError
from engine.packing import Packer, Tokens
from engine.sft import loss
from engine.sft.model import TokenLosses

import numpy as np
import peft
import pytest
import rig
import tiny
import torch
import transformers

IDS = np.array([[11, 250, 13, 4, 77, 300, 4, 18, 19, 20, 4], [11, 250, 9, 9, 4, 31, 32, 33, 4, 50, 60]])


def masked_and_gated(self, **inputs):
    output = transformers.LlamaForCausalLM.forward(self, **inputs)
    logits = output.logits[..., :350]
    logits[:, :, torch.tensor([1, 2])] = torch.finfo(logits.dtype).min
    logits /= 3
    output.logits = logits + torch.sigmoid(logits)
    return output


def scaled_by_a_weight(self, **inputs):
    output = transformers.LlamaForCausalLM.forward(self, **inputs)
    output.logits = output.logits * self.model.norm.weight.mean()
    return output


def made(kind, forward=None):
    model = tiny.build(kind).eval()
    if forward:
        model.forward = forward.__get__(model)
    return model


def with_lora(model, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, **options))
    for name, parameter in model.named_parameters():
        if "trainable_tokens" in name:
            parameter.data += 0.3
    return model


def ours(model):
    packer = Packer(model.config, False, torch.device("cpu"))
    tokens, read = packer.collate([Tokens(ids[:-1], np.arange(len(ids) - 1)) for ids in IDS])
    return TokenLosses(model, packer)(tokens, read, torch.tensor(IDS[:, 1:]).flatten())


def stock(model):
    logits = model(input_ids=torch.tensor(IDS[:, :-1])).logits.float().flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[:, 1:]).flatten(), reduction="none")


def gradients(model, losses):
    """Of a loss that is no weighted sum."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    total = (losses**2 * torch.linspace(0, 1, len(losses))).sum()
    return dict(zip(trained, torch.autograd.grad(total, list(trained.values())), strict=True))


MODELS = {
    "a frozen head": lambda: with_lora(made("llama")),
    "all weights": lambda: made("llama"),
    "a cap": lambda: with_lora(made("gemma2")),
    "a cap and all weights": lambda: made("gemma2"),
    "a slice, a mask and a branch": lambda: with_lora(made("llama", masked_and_gated)),
    "tied rows": lambda: with_lora(made("llama"), trainable_token_indices=[4, 9]),
    "untied rows": lambda: with_lora(made("qwen3"), trainable_token_indices={"lm_head": [4]}),
    "a copy of the head": lambda: with_lora(made("qwen3"), modules_to_save=["lm_head"]),
    "a nested head with a bias": lambda: transformers.BertLMHeadModel(
        transformers.BertConfig(**tiny.build("bert").config.to_diff_dict() | {"is_decoder": True})
    ).eval(),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_are_the_stock_models(name, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 3)
    model = MODELS[name]().to(dtype)
    found = ours(model)
    expected = stock(model)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    rig.assert_close(gradients(model, found), gradients(model, expected), tolerance)


def test_a_change_of_the_logits_that_trains_is_refused():
    with pytest.raises(UserError, match="changes its logits by something that trains"):
        ours(made("llama", scaled_by_a_weight))


def test_a_model_that_sees_its_targets_or_has_a_random_head_is_refused():
    with pytest.raises(UserError, match="is no causal LM: each position sees the tokens after it"):
        ours(transformers.BertLMHeadModel(tiny.build("bert").config))
    headless = made("llama")
    headless.new_modules = ["lm_head"]
    with pytest.raises(UserError, match="no weights for lm_head"):
        ours(headless)


def test_no_more_than_a_chunk_of_logits_exists(monkeypatch):
    class Widest(torch.utils._python_dispatch.TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default  # a GPU would have to wait
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (384,):
                self.rows = max(self.rows, result.numel() // 384)
            return result

    monkeypatch.setattr(loss, "CHUNK_LOGITS", 384 * 20)
    hidden = torch.randn(100, 16, requires_grad=True)
    for trains in (False, True):
        head = loss.OutputHead(torch.randn(384, 16, requires_grad=trains), finish=torch.tanh)
        with Widest() as widest:
            loss.token_losses(hidden, torch.arange(100), head).sum().backward()
        assert widest.rows == 20
