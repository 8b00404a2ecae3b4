import random

import pytest
import torch

from tailrace.group import Segment
from tailrace.kernels.scores import Scores
from tailrace.model.packed import PackedLayout
from tailrace.model.runs import lay_out
from tests import tiny


def packed_logprobs(model, groups):
    forest = []
    for prompt, responses in groups:
        root = len(forest)
        forest += [Segment(torch.tensor(prompt)), *(Segment(torch.tensor(tokens), root) for tokens in responses)]
    hidden = model.predict(forest, [index for index, segment in enumerate(forest) if segment.parent is not None])
    targets = torch.tensor([token for _, responses in groups for response in responses for token in response])
    return model.logits(hidden).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def assert_agrees_with_transformers(folder, shapes):
    groups = [
        (tiny.tokens(prompt, seed), [tiny.tokens(length, 100 * seed + n) for n, length in enumerate(responses)])
        for seed, (prompt, responses) in enumerate(shapes, 1)
    ]
    ours, reference = tiny.ours(folder), tiny.reference(folder)
    found = packed_logprobs(ours, groups)
    expected = torch.cat([tiny.reference_logprobs(reference, p, a) for p, responses in groups for a in responses])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    found.mean().backward()
    expected.mean().backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (ours.network, reference)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_transformers_in_value_and_gradient(kernels, tiny_model, family):
    assert_agrees_with_transformers(tiny_model(family), [(7, [5, 1, 9]), (1, [1, 2]), (13, [3, 4])])


@pytest.mark.parametrize("length", [3, 4, 5, 13])
def test_one_windowed_and_one_global_layer(kernels, tiny_model, length):
    assert_agrees_with_transformers(tiny_model("gemma3_text"), [(length, [length, 2]), (2, [length - 2])])


@pytest.mark.parametrize("window", [1, 4, 150, 4096])
def test_long_sequences_take_every_kind_of_tile(kernels, tiny_model, window):
    folder = tiny_model("qwen2", sliding_window=window)
    assert_agrees_with_transformers(folder, [(140, [530, 60, 60, 200]), (300, [2]), (20, [100, 30])])


def test_each_token_is_in_the_row_once_and_there_is_no_padding():
    shapes = [([1, 2, 9], None), ([5, 2], 0), ([5, 6, 8], 0), ([7, 3], 1), ([4], 1)]
    layout = PackedLayout([Segment(torch.tensor(tokens), parent) for tokens, parent in shapes], tiny.CPU)
    assert layout.tokens.tolist() == [1, 2, 9, 5, 2, 7, 5, 6]
    assert layout.positions.tolist() == [0, 1, 2, 3, 4, 5, 3, 4]
    assert layout.predictors([1, 2, 3, 4]).tolist() == [2, 3, 2, 6, 7, 4, 5, 4]


def test_a_chain_is_one_run_however_long():
    (run,), _ = lay_out([Segment(torch.ones(3), index - 1 if index else None) for index in range(5000)])
    assert (run.start, run.stop, run.subtree_stop, run.position) == (0, 14999, 14999, 0)


@pytest.mark.parametrize("window", [None, 1, 5, 150, 700])
def test_in_a_random_forest_a_token_attends_to_its_path_within_the_window(attention_path, window):
    """The lengths reach past a block of the compiled kernel, and give every kind of tile."""
    for seed in range(4):
        rng, forest, paths = random.Random(seed), [], []  # each token's id is its own
        for index, length in enumerate(rng.sample([1, 1, 1, 2, 3, 9, 30, 40, 70, 140, 530], 11)):
            parent = rng.choice([None, *range(index), *range(index)[-2:]])
            first = sum(len(segment.tokens) for segment in forest)
            forest.append(Segment(torch.arange(first, first + length), parent))
            paths.append([*([] if parent is None else paths[parent]), *range(first, first + length)])
        visible = torch.zeros(first + length, first + length, dtype=torch.bool)
        for path in paths:
            for place, token in enumerate(path):
                visible[token, path[max(0, place + 1 - (window or 999)) : place + 1]] = True

        layout = PackedLayout(forest, tiny.CPU)
        leaves = set(range(len(forest))) - {segment.parent for segment in forest}
        assert sorted(layout.tokens.tolist() + [paths[leaf][-1] for leaf in leaves]) == list(range(len(visible)))
        torch.manual_seed(seed)
        grad, *qkv = (torch.randn(layout.size, heads, 8, requires_grad=True) for heads in (2, 2, 1, 1))
        found = layout.attend(*qkv, Scores(0.3, window))
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in qkv), visible[layout.tokens][:, layout.tokens], scale=0.3, enable_gqa=True
        ).transpose(0, 1)
        results = [(out, *torch.autograd.grad(out, qkv, grad)) for out in (found, expected)]
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
