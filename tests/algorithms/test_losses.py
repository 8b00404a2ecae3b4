import math

import pytest
import torch

from tailrace.algorithms.losses import (
    cispo_loss,
    gmpo_loss,
    gspo_loss,
    importance_weights,
    ppo_loss,
    response_weights,
    sapo_loss,
    value_loss,
)


def loss_and_slope(logprob, sampler_logprob, advantage):
    leaf = torch.tensor([logprob], requires_grad=True)
    loss, clipped = ppo_loss(
        leaf, torch.tensor([sampler_logprob]), torch.tensor([advantage]), low=0.2, high=0.28, dual=3.0
    )
    return loss.item(), torch.autograd.grad(loss, leaf)[0].item(), clipped.item()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.0, 2.0, -2.0, -2.0),
        (1.25, 2.0, -2.5, -2.5),
        (1.5, 2.0, -2.56, 0),
        (0.5, 2.0, -1.0, -1.0),
        (0.9, -2.0, 1.8, 1.8),
        (0.5, -2.0, 1.6, 0),
        (2.0, -2.0, 4.0, 4.0),
        (5.0, -2.0, 6.0, 0),
        (1e60, -2.0, 6.0, 0),
    ],
)
def test_hand_values(ratio, advantage, loss, slope):
    found = loss_and_slope(-200 + math.log(ratio), -200.0, advantage)
    assert found == (pytest.approx(loss, abs=1e-3), pytest.approx(slope, abs=1e-3), slope == 0)


def losses_and_slopes(function, probabilities, old, advantages, *more, **bounds):
    leaf = torch.tensor(probabilities).log().requires_grad_()
    loss, clipped = function(leaf, torch.tensor(old).log(), torch.tensor(advantages), *more, **bounds)
    return loss.tolist(), torch.autograd.grad(loss.sum(), leaf)[0].tolist(), clipped.tolist()


def test_gspo_by_hand():
    """Ratios 2.42 and 0.5 have a geometric mean of 1.1, so neither is clipped. The others have 2, 0.5 and 2."""
    new, old = [0.242, 0.2, 0.4, 0.1, 0.4], [0.1, 0.4, 0.2, 0.2, 0.2]
    found = losses_and_slopes(gspo_loss, new, old, [2.0, 2, 1, -1, -1], [2, 1, 1, 1], low=0.1, high=0.2)
    assert found[0] == pytest.approx([-2.2, -2.2, -1.2, 0.9, 2])
    assert found[1] == pytest.approx([-2.2, -2.2, 0, 0, 2])
    assert found[2] == [False, False, True, True, False]


def test_cispo_by_hand():
    found = losses_and_slopes(cispo_loss, [0.5, 0.5, 0.1], [0.1, 0.4, 0.5], [2.0, -1, 1], low=0.5, high=1.0)
    assert found[0] == pytest.approx([4 * math.log(2), -1.25 * math.log(2), 0.5 * math.log(10)])
    assert found[1] == pytest.approx([-4, 1.25, -0.5])
    assert found[2] == [True, False, True]


def test_gmpo_by_hand():
    """The first response's ratios 8 and 0.5 count as 2 and 0.5. The second's 0.125 and 8 count as 0.5 and 8."""
    new, old, bound = [0.8, 0.1, 0.1, 0.8], [0.1, 0.2, 0.8, 0.1], math.log(2)
    found = losses_and_slopes(gmpo_loss, new, old, [3.0, 3, -1, -1], [2, 2], low=bound, high=bound)
    assert found == (pytest.approx([-3, -3, 2, 2]), pytest.approx([0, -3, 0, 2]), [True, False, True, False])


def test_sapo_has_the_policy_gradient_on_policy_and_fades_by_the_temperature_of_its_sign():
    leaf = torch.tensor([1.0, 1, 2, 2]).log().requires_grad_()
    loss = sapo_loss(leaf, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), positive=math.log(3), negative=math.log(9))
    assert loss[2].item() == pytest.approx(-3 / math.log(3))
    slopes = [-1, 1, -4 * 2 * 0.75 * 0.25, 4 * 2 * 0.9 * 0.1]
    assert torch.autograd.grad(loss.sum(), leaf)[0].tolist() == pytest.approx(slopes)


def test_importance_weights_by_hand():
    old, sampler = torch.tensor([0.6, 0.1, 0.9]).log(), torch.tensor([0.2, 0.4, 0.3]).log()
    assert importance_weights(old, sampler, 2.0).tolist() == pytest.approx([2, 0.25, 2])
    assert importance_weights(old, sampler, 2.0, [2, 1]).tolist() == pytest.approx([0.75, 0.75, 2])


def test_the_value_loss_by_hand():
    """The second has moved too far towards its return, and the third too far away from it."""
    values = torch.tensor([0.2, 0.9, -0.9], requires_grad=True)
    loss = value_loss(values, torch.zeros(3), torch.ones(3), 0.5)
    assert loss.tolist() == pytest.approx([0.32, 0.125, 1.805])
    assert torch.autograd.grad(loss.sum(), values)[0].tolist() == pytest.approx([-0.8, 0, -1.9])


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token-mean", 1.0),
        ("token-sum", 4.0),
        ("seq-mean-token-sum", 2.0),
        ("seq-mean-token-mean", 2.0),
        ("seq-mean-token-sum-norm", 0.2),
    ],
)
def test_one_token_of_loss_four_and_three_of_none(aggregation, expected):
    assert 4 * response_weights(aggregation, [1, 3], limit=10)[0] == pytest.approx(expected)


@pytest.mark.parametrize("junk", [0.0, math.inf, math.nan])
@pytest.mark.parametrize(
    ("function", "more"),
    [(ppo_loss, {"dual": 3.0}), (cispo_loss, {}), (gspo_loss, {"lengths": [1]}), (gmpo_loss, {"lengths": [1]})],
)
def test_a_masked_token_counts_for_nothing_whatever_it_holds(junk, function, more):
    for new, old in ((junk, 0.5), (0.5, junk)):
        assert losses_and_slopes(function, [new], [old], [0.0], low=0.2, high=0.2, **more) == ([0], [0], [False])
