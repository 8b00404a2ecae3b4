"""Which tokens a loss treats apart from the rest: by rejection sampling, and by clip-cov and KL-cov.

Every tensor is [tokens], with the responses end to end.
"""

import math
import random
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tailrace.algorithms.losses import per_response

Bound = float | tuple[float, float]


def rejected_tokens(old: Tensor, sampler: Tensor, lengths: Sequence[int], bounds: Mapping[str, Bound]) -> Tensor:
    """Mark the tokens for which p_old is too far from p_sampler by any of these statistics.

    With x = log p_old - log p_sampler, k1 is -x, k2 is x² / 2 and k3 is exp(x) - 1 - x. "token_k2" bounds each token's
    own, and "seq_mean_k2" the mean over its response. The bounds of k1 are on exp(k1), and b stands for (1 / b, b).
    """
    gap = (old - sampler).detach().clamp(-20, 20)
    estimates = {"k1": -gap, "k2": gap.square() / 2, "k3": gap.expm1() - gap}
    rejected = torch.zeros_like(gap, dtype=torch.bool)
    for name, bound in bounds.items():
        level, _, estimator = name.rpartition("_")
        values = estimates[estimator]
        if level != "token":
            values = per_response(values, lengths, level.removeprefix("seq_"))
        low, high = bound if isinstance(bound, tuple) else (1 / bound, bound)
        if estimator == "k1":
            rejected |= (values < math.log(low)) | (values > math.log(high))
        else:
            rejected |= values > high
    return rejected


def covariances(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """(log p - its mean) (A - its mean). The tokens for which it is large are those whose update lowers the entropy."""
    logprobs, advantages = logprobs.double(), advantages.double()
    return (logprobs - logprobs.mean()) * (advantages - advantages.mean())


def largest(values: Tensor, fraction: float) -> Tensor:
    """Mark this fraction of the tokens, and at least one: those with the largest values. Of equals, the first."""
    order = values.argsort(descending=True, stable=True)
    return _marking(values, order[: _count(values, fraction)].tolist())


def some_within(values: Tensor, fraction: float, bounds: tuple[float, float], seed: str) -> Tensor:
    """Mark as many, drawn from those whose values are strictly within the bounds. If there are too few, mark those."""
    candidates = ((bounds[0] < values) & (values < bounds[1])).nonzero()[:, 0].tolist()
    return _marking(values, random.Random(seed).sample(candidates, min(len(candidates), _count(values, fraction))))


def _count(values: Tensor, fraction: float) -> int:
    return max(1, int(fraction * len(values)))


def _marking(values: Tensor, places: list[int]) -> Tensor:
    marks = torch.zeros_like(values, dtype=torch.bool)
    marks[places] = True
    return marks
