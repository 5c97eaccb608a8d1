"""Each way of packed attention against one sequence at a time. Without a GPU, a loop stands in for the kernel."""

from engine.packing import attention, blocks
from engine.packing.blocks import Span

import gpu
import numpy as np
import pytest
import torch

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")


def plain(q, k, v, seen, scale):
    """[tokens, heads, size] inputs, and which keys each query sees."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen.to(q.device), -torch.inf).softmax(-1), v)


@pytest.fixture
def flash_kernel():
    with gpu.flash_kernel():
        yield


def spans_of(lengths, shared, asks):
    spans, used, path = [], 0, np.arange(0)
    for length, skip in zip(lengths, shared, strict=True):
        path = np.concatenate([path[:skip], used + np.arange(length - skip)])
        spans.append(Span(path, np.arange(skip, length)[asks]))
        used += length - skip
    return spans, used


@pytest.mark.usefixtures("flash_kernel")
@pytest.mark.parametrize("way", ["varlen", "blocks", "traced varlen", "traced block"])
@pytest.mark.parametrize("asks", [np.s_[:], np.s_[:1], np.s_[-1:], np.s_[1:-1:2]], ids=["all", "first", "last", "some"])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize(
    ("causal", "shared"), [(False, [0] * 5), (True, [0] * 5), (True, [0, 4, 6, 0, 1])], ids=["both", "causal", "prefix"]
)
def test_outputs_and_gradients_are_those_of_each_sequence_alone(way, asks, window, causal, shared):
    spans, tokens = spans_of([7, 11, 6, 1, 150], shared, asks)  # with a prefix, the third is a part of the second
    torch.manual_seed(0)
    exact = [torch.randn(tokens, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, 2, 2)]
    given = [x.to(torch.float16 if CUDA else torch.float32).transpose(0, 1)[None] for x in exact]
    layout = attention.Layout(spans, tokens, causal, DEVICE, varlen="varlen" in way)
    layout = layout.traceable(given[0].dtype) if "traced" in way else layout
    out = attention.packed_attention(None, *given, None, layout=layout, scaling=0.3, sliding_window=window)[0][0]

    expected = []
    for path, asking in spans:
        behind = torch.tensor(asking[:, None] - np.arange(len(path)))
        seen = (behind.abs() < (window or np.inf)) & ((behind >= 0) | (not causal))
        expected.append(plain(exact[0][path[asking]], exact[1][path], exact[2][path], seen, 0.3))
    expected = torch.cat(expected)
    found = out[np.concatenate([path[asking] for path, asking in spans])].float()
    outer = torch.randn_like(expected)
    results = [(x, *torch.autograd.grad(x, exact, outer)) for x in (found, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=2e-2 if CUDA else 1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_in_bf16_on_a_cpu_short_and_long_sequences_are_right(monkeypatch, causal):
    monkeypatch.setattr(blocks, "LONGEST_UNFUSED", 100)
    spans, tokens = spans_of([7, 11, 150], [0, 4 * causal, 0], np.s_[:])
    torch.manual_seed(0)
    exact = [torch.randn(tokens, heads, 16, requires_grad=True) for heads in (4, 2, 2)]
    outer = torch.randn(tokens, 4, 16)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        layout = attention.Layout(spans, tokens, causal, torch.device("cpu"), varlen=False)
        given = [x.to(dtype).transpose(0, 1)[None] for x in exact]
        out = attention.packed_attention(None, *given, None, layout=layout, scaling=0.3)[0][0].float()
        results.append((out, *torch.autograd.grad(out, exact, outer)))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.04)
