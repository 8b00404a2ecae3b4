"""Clip-cov and KL-cov choose their tokens over a whole update, so no division of it may change the choice."""

import pytest
import torch

from tests.comm.common import found, together
from tests.trainer.common import backward, make_group, make_trainer, stale_groups

RATIO = "algorithm.correction=ratio"


def with_twins(folder):
    """Equal responses have equal covariances, and share their rows whenever they are in one micro-batch."""
    responses, logprobs = [[5, 6, 2]] * 3 + [[7, 2]], [[-4.0, -9.0, -4.0]] * 3 + [[-4.0, -4.0]]
    return [*stale_groups(folder), make_group([1, 3], responses, logprobs, [0, 0, 0, 1])]


@pytest.mark.parametrize("loss", ["clip_cov algorithm.cov_bounds=[0,9]", "kl_cov algorithm.cov_kl_coef=5"])
def test_the_same_tokens_are_restrained_however_the_update_is_divided(tiny_model, address, loss):
    words, groups = [*f"algorithm.loss={loss}".split(), RATIO, "algorithm.cov_fraction=0.02"], with_twins(tiny_model())
    _, whole = backward(make_trainer(tiny_model(), *words), groups)
    trainers = [make_trainer(tiny_model(), *words, "train.micro_batch_tokens=4") for _ in range(3)]
    for _, divided in together(lambda each, peers: backward(each, groups, peers), trainers, found(address, 3)):
        torch.testing.assert_close(divided, whole, atol=1e-5, rtol=0)
    _, with_more = backward(make_trainer(tiny_model(), *words, "algorithm.cov_fraction=0.2"), groups)
    assert max((with_more[name] - whole[name]).abs().max() for name in whole) > 1e-3


def test_clip_cov_draws_by_the_seed_and_not_by_what_the_trainer_has_done(tiny_model):
    """A resumed trainer has done nothing, and must draw as the one before it would have."""
    words = ["algorithm.loss=clip_cov", "algorithm.cov_bounds=[0,9]", "algorithm.cov_fraction=0.1"]
    groups, trainer = stale_groups(tiny_model()), make_trainer(tiny_model(), *words)
    first, again = trainer.step(groups, 0), trainer.step(groups, 0)
    assert first["loss"] == again["loss"] != make_trainer(tiny_model(), *words, "seed=1").step(groups, 0)["loss"]
    assert first["clip_fraction"] > 0


def test_kl_cov_has_no_penalty_before_the_policy_has_moved(tiny_model):
    """The measured p_old differs from the training pass's p by rounding alone, and |x| has its full slope there."""
    trainer = make_trainer(tiny_model(), "algorithm.loss=kl_cov", "train.passes=2")
    marked, backward_pass = [], trainer.backward

    def count_marks(parts, peers):
        marked.append(sum(int(part.group.per_token["restrained"].sum()) for part in parts))
        return backward_pass(parts, peers)

    trainer.backward = count_marks
    trainer.step(stale_groups(tiny_model()), 1e-3)
    assert marked == [0, 1]
