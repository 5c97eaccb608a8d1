import itertools

from engine.packing.dropout import Dropout
from engine.rerank import losses

import pytest
import torch

SCORES = torch.randn(9, generator=torch.Generator().manual_seed(0)) * 2
GRADES, OFFSETS = torch.tensor([3.0, 0, 1, 2, 1, 0, 0, 2, 1]), [0, 4, 6, 9]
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


def test_values_match_sentence_transformers(model):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder import losses as theirs

    encoder = CrossEncoder(str(model("bert"))).eval()
    docs, labels = ["cat", "red dog", "a big fish", "tree"], torch.tensor([3.0, 0, 1, 2])
    scores = encoder.predict(
        [("cat", doc) for doc in docs], activation_fn=torch.nn.Identity(), convert_to_tensor=True
    ).clone()
    listed, paired = ([["cat"], [docs]], [labels]), [["cat"] * 4, docs]
    cases = [
        (losses.ranknet, labels, theirs.RankNetLoss(encoder)(*listed)),
        (losses.lambdaloss, labels, theirs.LambdaLoss(encoder)(*listed)),
        (losses.listnet, labels, theirs.ListNetLoss(encoder)(*listed)),
        (losses.listmle, labels, theirs.ListMLELoss(encoder, respect_input_order=False)(*listed)),
        (losses.bce, labels / 3, theirs.BinaryCrossEntropyLoss(encoder)(paired, labels / 3)),
        (losses.mse, labels, theirs.MSELoss(encoder)(paired, labels)),
        (
            losses.margin_mse,
            labels,
            theirs.MarginMSELoss(encoder)([["cat"], *([doc] for doc in docs)], (labels[0] - labels[1:])[None]),
        ),
    ]
    for ours, targets, expected in cases:
        assert ours(scores, targets, [0, 4]).item() == pytest.approx(expected.item(), rel=1e-4), ours


def test_kl_matches_torch():
    expected = torch.nn.functional.kl_div((SCORES / 2).log_softmax(0), (GRADES / 2).softmax(0), reduction="sum") * 4
    assert losses.kl(SCORES, GRADES, [0, 9], temperature=2).item() == pytest.approx(expected.item(), rel=1e-5)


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
