import pytest
import torch

from tailrace.model.network import hidden_states
from tailrace.model.packed import PackedLayout
from tests import tiny

pytestmark = pytest.mark.usefixtures("kernels")


def packed_logprobs(model, groups):
    layout = PackedLayout(
        [(torch.tensor(p), [torch.tensor(a) for a in responses]) for p, responses in groups], tiny.CPU
    )
    hidden = hidden_states(model, layout.tokens, layout.positions, layout)[layout.predictors]
    targets = torch.tensor([token for _, responses in groups for response in responses for token in response])
    return model.lm_head(hidden).log_softmax(-1).gather(1, targets[:, None])[:, 0]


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
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (ours, reference)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_transformers_in_value_and_gradient(tiny_model, family):
    assert_agrees_with_transformers(tiny_model(family), [(7, [5, 1, 9]), (1, [1, 2]), (13, [3, 4])])


@pytest.mark.parametrize("length", [3, 4, 5, 13])
def test_one_windowed_and_one_global_layer(tiny_model, length):
    assert_agrees_with_transformers(tiny_model("gemma3_text"), [(length, [length, 2]), (2, [length - 2])])


@pytest.mark.parametrize("window", [1, 4, 150, 4096])
def test_long_sequences_take_every_kind_of_tile(tiny_model, window):
    folder = tiny_model("qwen2", sliding_window=window)
    assert_agrees_with_transformers(folder, [(140, [530, 60, 60, 200]), (300, [2]), (20, [100, 30])])


def test_the_prompt_is_in_the_row_once_and_there_is_no_padding():
    layout = PackedLayout([(torch.tensor([1, 2, 9]), [torch.tensor([5, 2]), torch.tensor([5, 6, 8])])], tiny.CPU)
    assert layout.tokens.tolist() == [1, 2, 9, 5, 5, 6]
    assert layout.positions.tolist() == [0, 1, 2, 3, 3, 4]
    assert layout.predictors.tolist() == [2, 3, 2, 4, 5]
