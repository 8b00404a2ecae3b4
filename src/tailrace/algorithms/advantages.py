"""How much better a response, or a token, did than was expected. The group baselines take [responses] rewards."""

import torch
from torch import Tensor


def centred(rewards: Tensor) -> Tensor:
    """R - mean: Dr. GRPO."""
    if len(rewards) < 2:
        raise ValueError("a group baseline needs at least two responses")
    # Equal rewards give exact zeros. Their own mean may be off by a rounding error, which a division would magnify.
    differences = rewards.double() - rewards[0].double()
    return (differences - differences.mean()).float()


def standardised(rewards: Tensor) -> Tensor:
    """(R - mean) / (sample standard deviation + 1e-6): GRPO."""
    deviations = centred(rewards)
    return deviations / (deviations.std() + 1e-6)


def leave_one_out(rewards: Tensor) -> Tensor:
    """R - the mean of the others: RLOO."""
    return centred(rewards) * len(rewards) / (len(rewards) - 1)


def gpg_scale(rewards: Tensor) -> float:
    """[responses] of a whole step -> their number over that of the rewards which are not 0: GPG, as verl has it."""
    return len(rewards) / max(1, int(rewards.count_nonzero()))


def discounted_sums(rewards: Tensor, factor: float) -> Tensor:
    """[tokens] -> r[t] + factor r[t + 1] + factor² r[t + 2] + .... Each round doubles the reach."""
    sums, reach = rewards.clone(), 1
    while reach < len(sums):
        sums[:-reach] += factor**reach * sums[reach:]
        reach *= 2
    return sums


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Both [tokens] of one response -> the sums of d[t] = r[t] + gamma V[t + 1] - V[t], discounted by gamma lam."""
    following = torch.cat([values[1:], values.new_zeros(1)])
    return discounted_sums(rewards + gamma * following - values, gamma * lam)


def whitened(advantages: Tensor) -> Tensor:
    """[tokens] of a whole step -> (A - mean) / sqrt(sample variance + 1e-8)."""
    deviations = advantages.double() - advantages.double().mean()
    return (deviations / (deviations.square().sum() / max(1, len(advantages) - 1) + 1e-8).sqrt()).float()


def overlong_penalty(tokens: int, limit: int, buffer: int, factor: float) -> float:
    """DAPO's shaping: 0 up to `limit - buffer` tokens, then falling evenly to `-factor` at the limit."""
    return -factor * max(0, tokens - (limit - buffer)) / buffer
