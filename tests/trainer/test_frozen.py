import pytest
import torch

from tailrace.config import load_settings
from tailrace.trainer.frozen import FrozenModel
from tests import tiny
from tests.trainer import plain
from tests.trainer.common import make_group, random_tree

SETTINGS = load_settings("rollout.temperature=0.8", "train.micro_batch_tokens=10")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_and_divergence_are_those_of_transformers(tiny_model, family):
    group, teacher = (
        random_tree(list(tiny.FAMILIES).index(family)),
        FrozenModel(tiny.ours(tiny_model(family, 1)), SETTINGS, 64),
    )
    theirs, own = (
        plain.outputs(tiny.reference(f), [group], 0.8).values() for f in (tiny_model(), tiny_model(family, 1))
    )
    student, expected = (torch.cat([p for p, _, _ in outputs]).detach().float() for outputs in (theirs, own))
    logprobs, ids, buckets = teacher.score(group, 3)
    top = expected.topk(3)
    torch.testing.assert_close(logprobs, torch.cat(list(map(plain.logprobs, own))).float())
    assert ids.tolist() == top.indices.tolist()
    torch.testing.assert_close(buckets.exp(), torch.cat([top.values, 1 - top.values.sum(1, keepdim=True)], 1))
    divergence = teacher.divergence(tiny.ours(tiny_model()), [group])
    assert divergence == pytest.approx(plain.kl(student, expected).sum().item(), rel=1e-5)


@pytest.mark.parametrize("rows", [52, 80])
def test_a_vocabulary_that_is_padded_differently(tiny_model, rows):
    teacher = FrozenModel(tiny.ours(tiny_model(vocab_size=rows)), SETTINGS, 64)
    logprobs, ids, buckets = teacher.score(make_group([1, 5], [[60, 7, 63]], [[0.0] * 3], [None]), 40)
    assert ids.max() < min(rows, 64) and logprobs.min() > -20
    torch.testing.assert_close(buckets.exp().sum(1), torch.ones(3))
