import pytest
import torch

from tailrace.algorithms.advantages import (
    centred,
    discounted_sums,
    gae,
    leave_one_out,
    overlong_penalty,
    standardised,
    whitened,
)


def test_bfloat16_rewards_keep_their_small_differences():
    found = standardised(torch.tensor([2, 2, 2, 2.015625], dtype=torch.bfloat16))
    assert found.tolist() == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-3)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("baseline", [standardised, centred, leave_one_out])
def test_no_difference_gives_exact_zeros(rewards, dtype, baseline):
    assert baseline(torch.tensor(rewards, dtype=dtype)).tolist() == [0] * len(rewards)


def test_a_group_of_one_is_refused():
    with pytest.raises(ValueError, match="at least two responses"):
        standardised(torch.ones(1))


def test_the_other_baselines_by_hand():
    rewards = torch.tensor([1, 0, 0.5])
    assert centred(rewards).tolist() == [0.5, -0.5, 0]
    assert leave_one_out(rewards).tolist() == [1 - 0.25, 0 - 0.75, 0.5 - 0.5]


@pytest.mark.parametrize("factor", [0, 0.5, 0.99, 1])
@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 3000])
def test_discounted_sums_equal_a_loop(factor, length):
    rewards, expected = torch.randn(length, dtype=torch.float64, generator=torch.Generator().manual_seed(0)), [0]
    for reward in reversed(rewards.tolist()):
        expected.append(reward + factor * expected[-1])
    assert discounted_sums(rewards, factor).tolist() == pytest.approx(expected[:0:-1])


def test_gae_by_hand():
    """The errors are 0.9 * 0.2 - 0.5, 0.9 * 0.8 - 0.2 and 1 - 0.8, and each sum takes 0.45 of the next."""
    found = gae(torch.tensor([0, 0, 1.0]), torch.tensor([0.5, 0.2, 0.8]), gamma=0.9, lam=0.5)
    assert found.tolist() == pytest.approx([-0.0455, 0.61, 0.2], abs=1e-6)


def test_whitening_by_hand():
    assert whitened(torch.tensor([1.0, 2, 3])).tolist() == pytest.approx([-1, 0, 1])
    assert whitened(torch.tensor([0.35])).tolist() == [0]
    assert whitened(torch.full((7,), 0.35, dtype=torch.float64)).tolist() == pytest.approx([0] * 7, abs=1e-9)


def test_the_overlong_penalty():
    assert [overlong_penalty(length, 20, 4, 1.0) for length in (1, 16, 18, 20)] == [0, 0, -0.5, -1]
