import math

import pytest
import torch

from tailrace.algorithms.selection import covariances, largest, rejected_tokens, some_within


@pytest.mark.parametrize(
    ("bounds", "rejected"),
    [
        ({"token_k1": 3.0}, "..x."),
        ({"token_k1": (0.6, 5.0)}, "x..."),  # these are on the sampler's probability over the trainer's
        ({"token_k2": 0.2}, "x.x."),  # the values are 0.24, 0, 0.96 and 0.08
        ({"token_k3": 0.5}, "..x."),  # 0.31, 0, 0.64 and 0.09
        ({"seq_sum_k1": (0.6, 3.0)}, "xx.."),  # 0.5 and 2.67
        ({"seq_mean_k1": (0.6, 1.5)}, "..xx"),  # 0.71 and 1.63
        ({"seq_sum_k3": 0.5}, "..xx"),
        ({"seq_mean_k3": 0.5}, "...."),
        ({"seq_max_k2": 0.9}, "..xx"),
        ({"token_k1": (0.6, 5.0), "seq_max_k3": 0.5}, "x.xx"),
    ],
)
def test_rejection_by_hand(bounds, rejected):
    old, sampler = torch.tensor([0.4, 0.3, 0.1, 0.3]).log(), torch.tensor([0.2, 0.3, 0.4, 0.2]).log()
    assert rejected_tokens(old, sampler, [2, 2], bounds).tolist() == [mark == "x" for mark in rejected]


def test_covariances_by_hand():
    assert covariances(torch.tensor([-1.0, -2, -6]), torch.tensor([3.0, 0, 0])).tolist() == [4, -1, 3]


@pytest.mark.parametrize(("fraction", "places"), [(1e-9, [1]), (0.5, [1, 3]), (0.6, [1, 2, 3])])
def test_the_largest_are_at_least_one_and_of_equals_the_first(fraction, places):
    assert largest(torch.tensor([0.0, 5, 2, 5, 2]), fraction).nonzero()[:, 0].tolist() == places


def test_a_draw_is_within_the_bounds_and_follows_its_seed():
    values = torch.arange(100.0)
    draws = [some_within(values, 0.1, (20, 60), seed).nonzero()[:, 0].tolist() for seed in "aab"]
    assert draws[0] == draws[1] != draws[2]
    assert all(len(draw) == 10 and min(draw) > 20 and max(draw) < 60 for draw in draws)
    assert some_within(values, 0.1, (20, 23), "a").nonzero()[:, 0].tolist() == [21, 22]
    assert not some_within(values, 0.1, (100, math.inf), "a").any()
