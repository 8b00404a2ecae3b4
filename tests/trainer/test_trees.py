"""Training on any tree of segments, against a plain loop over its root-to-leaf paths."""

import pytest

from tailrace.config import load_settings
from tailrace.trainer.advantages import Advantages
from tests.trainer.common import make_trainer, make_tree, random_tree
from tests.trainer.comparison import assert_equals_the_plain_loop

CASES = [
    "algorithm=grpo",
    "algorithm.correction=ratio algorithm.aggregation=seq-mean-token-mean algorithm.entropy_coef=0.1",
    "algorithm=gspo algorithm.correction=sequence train.mini_batches=2",
    "algorithm=ppo algorithm.gamma=0.9 algorithm.gae_lambda=0.8 algorithm.kl_reward_coef=0.1",
    "distill.teacher=t distill.top_k=5 algorithm.kl_coef=0.2 algorithm.aggregation=seq-mean-token-sum",
]
FORKED = [(4, None, None), (3, 0, 0), (2, 0, None), (5, 2, 0), (2, 0, 1)]
"""Response 0 has two branches, and response 1 has one."""


@pytest.mark.parametrize("case", CASES)
def test_on_random_trees_loss_and_gradient_equal_a_loop_over_the_paths(attention_path, tiny_model, address, case):
    """The model has one layer with a window of four tokens, and one with none."""
    first = 4 * CASES.index(case)
    groups = [random_tree(seed) for seed in range(first, first + 4)]
    words = [*case.split(), "train.micro_batch_tokens=12"]
    assert_equals_the_plain_loop(tiny_model, "qwen2", address, words, groups, budget=12, tolerance=1e-5)


def test_two_ranks_share_a_single_tree(tiny_model, address):
    assert_equals_the_plain_loop(tiny_model, "qwen2", address, [], [make_tree(FORKED, [1.0, 0.5])], 1000, 1e-5)


def test_a_response_counts_once_however_many_branches_it_has(tiny_model):
    """The mean is 0.75, where a mean over the three branches would be 0.83."""
    group, words = make_tree(FORKED, [1.0, 0.5]), ["algorithm=dr_grpo", "algorithm.correction=none"]
    Advantages(load_settings(*words)).assign([group])
    assert group.per_token["advantage"].tolist() == [1.0 - 0.75] * 8 + [0.5 - 0.75] * 2
    trainer = make_trainer(tiny_model(), *words, "algorithm.aggregation=seq-mean-token-sum")
    assert trainer.step([group], 0)["loss"] == pytest.approx(-(8 * 0.25 - 2 * 0.25) / 2)


def test_each_token_that_leads_to_a_loss_is_computed_once(tiny_model):
    """Of 16 tokens, the last of each of the three leaves is only a target. A tool's last word leads to nothing."""
    trainer, computed = make_trainer(tiny_model()), []
    trainer.policy.model.network.model.embed_tokens.register_forward_hook(
        lambda _, ids, __: computed.append(ids[0].numel())
    )
    assert trainer.step([make_tree([*FORKED, (9, 4, None)], [1.0, 0.5])], 0)["computed_tokens"] == 10
    assert computed == [13]


def test_a_step_with_nothing_to_train_on_is_refused(tiny_model):
    with pytest.raises(ValueError, match="no response of this step can be trained on"):
        make_trainer(tiny_model()).step([make_tree(FORKED, [None, None, 1.0])], 0)
