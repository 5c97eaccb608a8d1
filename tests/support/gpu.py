"""What a GPU changes, brought about on a CPU. Where there is a GPU, these leave the real thing alone."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from engine.packing import varlen

import torch

CUDA = torch.cuda.is_available()


def on_another_thread(function, *args, **options):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args, **options).result()


@contextlib.contextmanager
def backward_on_another_thread():
    """CUDA's autograd engine runs backward, and so recomputation, on a thread that has no ContextVars."""
    backward = torch.autograd.backward
    with patch.object(torch.autograd, "backward", lambda *a, **k: on_another_thread(backward, *a, **k)):
        yield


def _weights(q, k, scale, causal, left, right):
    """[heads, queries, keys]. A sequence's last query is level with its last key, and -1 is no limit."""
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    left, right = (math.inf if reach in (None, -1) else reach for reach in (left, 0 if causal else right))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return scores.masked_fill((behind > left) | (-behind > right), -torch.inf).softmax(-1)


def _sequences(q, k, v, q_offsets, k_offsets, max_q, max_k):
    assert q_offsets.dtype == k_offsets.dtype == torch.int32
    assert q_offsets.diff().max() <= max_q and k_offsets.diff().max() <= max_k
    assert q_offsets[-1] == len(q) and k_offsets[-1] == len(k)  # the kernel gives NaN for rows past the last offset
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).split(k_offsets.diff().tolist()) for x in (k, v))
    return zip(q.split(q_offsets.diff().tolist()), k, v, strict=True)


def _flash(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, _, *, scale=None, **window):
    assert not dropout
    reach = window.get("window_size_left"), window.get("window_size_right")
    outputs = [
        torch.einsum("hqk,khd->qhd", _weights(q, k, scale or q.shape[-1] ** -0.5, causal, *reach), v)
        for q, k, v in _sequences(q, k, v, q_offsets, k_offsets, max_q, max_k)
    ]
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return torch.cat(outputs).contiguous(), torch.zeros(q.shape[1], len(q)), seed, offset, q.new_empty(0)


def _flash_backward(
    grad, q, k, v, _out, _sums, q_offsets, k_offsets, max_q, max_k, _p, causal, *_, scale=None, **window
):
    reach = window.get("window_size_left"), window.get("window_size_right")
    scale = scale or q.shape[-1] ** -0.5
    found = []
    sequences = _sequences(q, k, v, q_offsets, k_offsets, max_q, max_k)
    for (own_q, own_k, own_v), outer in zip(sequences, grad.split(q_offsets.diff().tolist()), strict=True):
        weights = _weights(own_q, own_k, scale, causal, *reach)
        of_weights = torch.einsum("qhd,khd->hqk", outer, own_v)
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * scale
        of_q = torch.einsum("hqk,khd->qhd", of_scores, own_k)
        found.append(
            (of_q, torch.einsum("hqk,qhd->khd", of_scores, own_q), torch.einsum("hqk,qhd->khd", weights, outer))
        )
    of_q, of_k, of_v = map(torch.cat, zip(*found, strict=True))
    of_k, of_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (of_k, of_v))
    return of_q.contiguous(), of_k.contiguous(), of_v.contiguous()


@contextlib.contextmanager
def flash_kernel():
    """torch's flash operators get a CPU kernel, so that its own autograd and tracing of them are what is tested."""
    if CUDA:
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library, patch.object(varlen, "can_run", lambda *_: True):
        library.impl("_flash_attention_forward", _flash, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield


@contextlib.contextmanager
def hub_kernels():
    """Gives the models for which transformers has gone to the hub for kernels, as it does where it finds CUDA."""
    fetched = []
    with patch("transformers.modeling_utils.kernelize", lambda model, **_: fetched.append(type(model).__name__)):
        yield fetched
