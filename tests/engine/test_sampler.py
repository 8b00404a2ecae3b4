import pytest
import torch

from tailrace.engine.sampler import Sampling, sample

PROBABILITIES = torch.tensor([0.0, 0.1, 0.5, 0.0, 0.15, 0.25, 0.0])
DRAWS = 10_000

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 0.1, 0.5, 0, 0.15, 0.25, 0]),
        (Sampling(0.5), [0, 0.01 / 0.345, 0.25 / 0.345, 0, 0.0225 / 0.345, 0.0625 / 0.345, 0]),
        (Sampling(0), [0, 0, 1, 0, 0, 0, 0]),
        (Sampling(top_k=2), [0, 0, 2 / 3, 0, 0, 1 / 3, 0]),
        (Sampling(top_k=100), [0, 0.1, 0.5, 0, 0.15, 0.25, 0]),
        (Sampling(top_p=0.8), [0, 0, 0.5 / 0.9, 0, 0.15 / 0.9, 0.25 / 0.9, 0]),
        (Sampling(top_p=0.01), [0, 0, 1, 0, 0, 0, 0]),
        (Sampling(top_k=3, top_p=0.8), [0, 0, 2 / 3, 0, 0, 1 / 3, 0]),
    ],
)
def test_evenly_spaced_draws_give_the_distribution(sampling, expected):
    uniforms = torch.linspace(0, 1 - 2**-24, DRAWS)
    tokens, logprobs = sample(PROBABILITIES.log().expand(DRAWS, -1), uniforms, sampling)
    shares = tokens.bincount(minlength=7) / DRAWS
    assert shares.tolist() == pytest.approx(expected, abs=3e-4)
    assert (shares == 0).tolist() == [share == 0 for share in expected]
    torch.testing.assert_close(logprobs, (PROBABILITIES.log() / (sampling.temperature or 1)).log_softmax(0)[tokens])


def test_temperature_applies_to_the_log_probability():
    tokens, logprobs = sample(torch.tensor([[2.0, 1.0, 0.0]]), torch.tensor([0.5]), Sampling(0.5))
    assert (tokens.item(), logprobs.item()) == (0, pytest.approx(-0.14293, abs=1e-5))
