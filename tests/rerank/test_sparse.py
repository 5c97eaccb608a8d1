"""--sparse-backward: right on average, the same on any layout, and less work."""

import contextlib
import functools
from unittest.mock import patch

from engine.rerank import scorers, sparse

import numpy as np
import pytest
import reference
import rig
import tiny
import torch

SPARSE = {"sparse_backward": True}
ROWS = tiny.groups(5)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_keeps_each_mean_and_a_sum_of_zero(seed):
    gradients = np.random.default_rng(seed).normal(size=9) ** 3
    gradients -= gradients.mean()
    each_draw = np.array([sparse.rounded(gradients, 2.0, draw) for draw in (np.arange(4000) + 0.5) / 4000])
    np.testing.assert_allclose(each_draw.mean(0), gradients, atol=1e-3)
    assert not each_draw.sum(1).any()
    np.testing.assert_allclose((each_draw != 0).mean(0), np.minimum(1, abs(gradients) / 2), atol=1e-3)


@contextlib.contextmanager
def pairs_with_a_graph():
    seen, forward = [], scorers.CrossEncoder.forward

    def watched(self, **inputs):
        scores = forward(self, **inputs)
        seen.extend(scores.tolist() if torch.is_grad_enabled() else [])
        return scores

    with patch.object(scorers.CrossEncoder, "forward", watched):
        yield seen


@contextlib.contextmanager
def every_other(first):
    """A rounding with two outcomes, whose mean is exact."""

    def rounded(gradients, grain, draw):
        return 2 * gradients * (np.arange(len(gradients)) % 2 == first)

    with patch.object(sparse, "rounded", rounded):
        yield


@pytest.fixture
def options(model, adapter, tmp_path):
    data = tiny.write(tmp_path / "rows", ROWS)

    def made(kind, name, **more):
        template = tiny.TEMPLATE if kind in tiny.DECODERS else None
        paths = {"model": model(kind), "init_from": adapter(kind), "train": data, "out": tmp_path / f"{kind}-{name}"}
        return rig.GRADIENTS | SPARSE | paths | {"template": template} | more

    return made


def test_the_mean_over_the_draws_is_the_references_gradient_and_the_loss_is_exact(options):
    cases = [("bert", "softmax", 3, 24), ("bert", "bce", 2, 24), ("llama", "softmax", 3, 70)]
    many = [
        options(kind, f"{loss}-{first}", loss=loss, zero=stage, micro_tokens=budget)
        | {"patches": functools.partial(every_other, first)}
        for kind, loss, stage, budget in cases
        for first in (0, 1)
    ]
    rig.launch(2, *many)
    for even, odd in zip(many[::2], many[1::2], strict=True):
        loss, expected = reference.reranking(even["model"], even["init_from"], ROWS, even["loss"])
        one, other = rig.gradients(even["out"]), rig.gradients(odd["out"])
        rig.assert_close({name: (one[name] + other[name]) / 2 for name in one}, expected, note=even)
        assert not all(torch.allclose(one[name], other[name]) for name in one)
        assert rig.history(even["out"])[0]["loss"] == pytest.approx(loss, rel=3e-5)


def test_the_same_few_pairs_are_drawn_on_any_layout(options):
    losses = ("softmax", "bce")
    alone = rig.launch(1, *(options("bert", f"1-{loss}", loss=loss, patches=pairs_with_a_graph) for loss in losses))
    shared = rig.launch(2, *(options("bert", f"2-{loss}", loss=loss, zero=3, micro_tokens=24) for loss in losses))
    for one, two in zip(alone, shared, strict=True):
        rig.assert_close(rig.gradients(two.out), rig.gradients(one.out))
    assert 0 < len(alone[0].seen) < sum(len(row["pos"] + row["neg"]) for row in ROWS)


@pytest.mark.slow
def test_a_resume_an_idle_rank_listwise_prompts_and_dropout(model, rows, tmp_path):
    run = {"model": model("llama"), "train": rows[0], "batch_size": 4, "epochs": 2, "listwise": 3, "zero": 3} | SPARSE
    stopped = run | {"out": tmp_path / "stopped"}
    *_, refused = rig.launch(
        2,
        run | {"out": tmp_path / "unbroken"},  # the last step of an epoch has one row
        stopped | {"stop_at": 2},
        stopped | {"sparse_backward": None},
        run | {"out": tmp_path / "refused", "dropout": 0.1},
        ok=False,
    )
    rig.assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
    assert "use --dropout 0" in refused.error
