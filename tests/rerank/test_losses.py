import functools
import itertools

from engine.packing.dropout import Dropout
from engine.rerank import losses

import pytest
import torch

# Ragged groups with widely spread scores, in no label's order. Near-equal scores would hide a wrong formula.
SCORES = torch.tensor([-1.5, 2.7, 0.3, -3.9, 4.1, -0.8, 1.9, -2.6, 0.6, 3.3, -4.4, 1.2, -0.1, 2.2])
TEACHER = torch.tensor([6.0, -2.5, 1.0, 3.5, -1.0, 2.0, -4.0, 5.5, 0.5, -3.0, 2.5, 7.0, -6.0, 1.5])
GRADES = torch.tensor([3.0, 0, 1, 2, 0, 1, 0, 2, 1, 0, 3, 1, 0, 2])
OFFSETS = [0, 4, 6, 9, 14]
GROUPS = [slice(*ends) for ends in itertools.pairwise(OFFSETS)]


@pytest.mark.parametrize("name", losses.LOSSES)
def test_a_group_has_the_same_loss_and_gradient_alone_and_among_ragged_others(name):
    loss, scores = losses.LOSSES[name].function, SCORES.clone().requires_grad_()
    together = loss(scores, GRADES / 3, OFFSETS)
    alone = torch.cat([loss(scores[g], GRADES[g] / 3, [0, g.stop - g.start]) for g in GROUPS])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), scores) for value in (together, alone)))
    for labels in (torch.zeros(1), torch.ones(1)):  # filler can be a lone candidate
        assert torch.autograd.grad(loss(scores[:1], labels, [0, 1]).sum(), scores)[0].isfinite().all()


def assert_same_values_and_gradients(ours, theirs, targets):
    """`ours` takes all the groups at once, and `theirs` one group's scores and targets."""
    scores = SCORES.clone().requires_grad_()
    found = ours(scores, targets, OFFSETS)
    expected = torch.stack([theirs(scores[group], targets[group]) for group in GROUPS])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(values.sum(), scores) for values in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def cross_encoder(model):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(model("bert"))).eval()


@pytest.mark.parametrize(
    ("name", "their_name", "options", "targets"),
    [
        ("ranknet", "RankNetLoss", {}, GRADES),
        ("lambdaloss", "LambdaLoss", {"eps": 1e-30}, GRADES),  # its default caps a badly ordered pair's loss
        ("listnet", "ListNetLoss", {}, GRADES),
        ("listmle", "ListMLELoss", {"respect_input_order": False}, TEACHER + 6),  # it has no rule for equal labels
        ("bce", "BinaryCrossEntropyLoss", {}, GRADES / 3),
        ("mse", "MSELoss", {}, TEACHER),
    ],
)
def test_losses_match_sentence_transformers(cross_encoder, name, their_name, options, targets):
    from sentence_transformers.cross_encoder import losses as their_losses

    ours = losses.LOSSES[name]
    their_loss = getattr(their_losses, their_name)(cross_encoder, **options)
    their_loss.mini_batch_size = -1  # a group in one call

    def theirs(scores, labels):
        docs = ["dog"] * len(scores)
        with cross_encoder.register_forward_hook(lambda *_: {"scores": scores[:, None]}):
            if ours.pointwise:
                return their_loss([["cat"] * len(docs), docs], labels)
            return their_loss([["cat"], [docs]], [labels])

    assert_same_values_and_gradients(ours.function, theirs, targets)


@pytest.mark.parametrize(
    ("name", "their_name", "options"),
    [
        ("margin-mse", "MarginMSELoss", {}),
        ("kl", "DistillKLDivLoss", {}),
        ("kl", "DistillKLDivLoss", {"temperature": 3}),
    ],
)
def test_distillation_matches_sentence_transformers(name, their_name, options):
    from sentence_transformers.sentence_transformer import losses as their_losses

    their_loss = getattr(their_losses, their_name)(None, **options)

    def theirs(scores, teacher):
        # In one dimension, a document's product with a query of 1 is its score.
        embeddings = [torch.ones(1, 1), *scores[:, None, None]]
        return their_loss.compute_loss_from_embeddings(embeddings, teacher[None])

    assert_same_values_and_gradients(functools.partial(losses.LOSSES[name].function, **options), theirs, TEACHER)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_no_loss_reads_a_value_back_from_the_device(name):
    scores = SCORES.to("meta").requires_grad_()  # it holds no values, so reading one raises
    values = losses.LOSSES[name].function(scores, GRADES.to("meta"), OFFSETS)
    values.sum().backward()
    assert values.shape == (len(GROUPS),)
    assert scores.grad.shape == scores.shape


def test_our_dropout_has_the_stated_rate_and_follows_the_seed():
    torch.manual_seed(0)
    first, second = (Dropout(0.1)(torch.ones(400_001)) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(Dropout(0.1)(torch.ones(400_001)), first)
    assert float(first.mean()) == pytest.approx(1, abs=0.003) and float((first == 0).float().mean()) == pytest.approx(
        0.1, abs=0.002
    )
    assert float(((first == 0) & (second == 0)).float().mean()) == pytest.approx(0.01, abs=0.001)


def test_lambdaloss_takes_large_grades():
    assert losses.lambdaloss(torch.tensor([0.0, 1.0]), torch.tensor([300.0, 0.0]), [0, 2]).item() == pytest.approx(
        losses.lambdaloss(torch.tensor([0.0, 1.0]), torch.tensor([1.0, 0.0]), [0, 2]).item()
    )
