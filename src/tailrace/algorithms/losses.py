"""Losses, token by token. Every tensor is [tokens], with the responses end to end; `lengths` says where each ends.

A policy loss returns each token's loss and, if it clips, whether that token was clipped. Below, r = p / p_old.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def ppo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, *, low: float, high: float, dual: float
) -> tuple[Tensor, Tensor]:
    """max(-A r, -A clip(r, 1 - low, 1 + high)), and at most -A dual where A < 0. A clipped token has no gradient."""
    ratio = _ratio(_unless_idle(logprobs - old, advantages))
    bounded = torch.where(advantages > 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, dual))
    return -advantages * bounded, bounded != ratio


def gspo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Sequence[int], *, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clip on the geometric mean of r over the response. Each token takes its gradient through its own r."""
    mean = per_response((logprobs - old).detach(), lengths, "mean")
    ratio = _unless_idle(logprobs - logprobs.detach() + mean, advantages).clamp(max=10).exp()
    bounded = torch.where(advantages > 0, ratio.clamp(max=1 + high), ratio.clamp(min=1 - low))
    return -advantages * bounded, bounded != ratio


def cispo_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, *, low: float, high: float) -> tuple[Tensor, Tensor]:
    """-clip(r, 1 - low, 1 + high) A log p, with no gradient through r. A clipped token still has its own."""
    ratio = _ratio(_unless_idle(logprobs - old, advantages)).detach()
    bounded = ratio.clamp(1 - low, 1 + high)
    return -bounded * advantages * _unless_idle(logprobs, advantages), bounded != ratio


def gmpo_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Sequence[int], *, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """-A times the geometric mean of r over the response, where PPO's clip holds each log r within -low and high.

    A is its mean over the response. Each token takes its gradient through its own r.
    """
    gap = _unless_idle(logprobs - old, advantages)
    bounded = torch.where(advantages > 0, gap.clamp(max=high), gap.clamp(min=-low))
    ratio = _ratio(bounded - bounded.detach() + per_response(bounded.detach(), lengths, "mean"))
    return -per_response(advantages, lengths, "mean") * ratio, bounded != gap


def sapo_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, *, positive: float, negative: float) -> Tensor:
    """-A sigmoid(t (r - 1)) 4 / t, with the temperature t of A's sign. The gradient fades as r leaves 1."""
    ratio = _ratio(_unless_idle(logprobs - old, advantages))
    temperature = torch.where(advantages > 0, positive, negative)
    return -advantages * (temperature * (ratio - 1)).sigmoid() * 4 / temperature


def reinforce_loss(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """-A log p: the policy gradient with no ratio and no clip, as in GPG."""
    return -advantages * _unless_idle(logprobs, advantages)


def clip_cov_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, restrained: Tensor, *, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss without the dual clip, and 0 for the restrained tokens, which count as clipped."""
    loss, clipped = ppo_loss(logprobs, old, advantages, low=low, high=high, dual=math.inf)
    return loss.masked_fill(restrained, 0), clipped | restrained


def kl_cov_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, restrained: Tensor, *, coef: float) -> Tensor:
    """-A r, and for the restrained tokens also coef |log r|."""
    gap = logprobs - old
    return -advantages * _ratio(_unless_idle(gap, advantages)) + coef * gap.where(restrained, 0).abs()


def importance_weights(
    old: Tensor, rollout_logprobs: Tensor, cap: float, lengths: Sequence[int] | None = None
) -> Tensor:
    """min(p_old / p_sampler, cap): of each token, or with `lengths` of its whole response."""
    gap = (old - rollout_logprobs).detach()
    return _ratio(gap if lengths is None else per_response(gap, lengths, "sum")).clamp(max=cap)


def score_bias(buckets: Tensor, old: Tensor, sampler: Tensor, cap: float | None) -> Tensor:
    """Return zeros, [tokens], whose gradient is the mean of w grad log p over the sampler q, for score centering.

    The arguments are log p, log p_old and log q, each [tokens, k + 1]: of the sampler's likeliest tokens, and of all
    the rest as one. w is min(p_old / q, cap), or 1 with no cap. The gradient is the sum of (q w - Z p_old) grad log p,
    where Z is the sum of q w. At p = p_old the second part adds up to nothing. In a step's later updates it keeps the
    whole at 0 for a sampler that has no lag.
    """
    weighted = sampler.exp() if cap is None else torch.minimum(old.exp(), cap * sampler.exp())
    excess = weighted - weighted.sum(1, keepdim=True) * old.exp()
    return (excess.detach() * (buckets - buckets.detach())).sum(1)


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the larger of the squared error, and of that of the value held within `clip` of the old one."""
    held = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns).square(), (held - returns).square()) / 2


def response_weights(aggregation: str, lengths: Sequence[int], limit: int) -> list[float]:
    """What the token losses of each response are multiplied by, so that their sum over an update is its loss.

    `lengths` covers the whole update. So it makes no difference how that is divided among micro-batches or ranks.
    """
    if aggregation == "seq-mean-token-mean":
        return [1 / (len(lengths) * length) for length in lengths]
    counts = {
        "token-mean": sum(lengths),
        "token-sum": 1,
        "seq-mean-token-sum": len(lengths),
        "seq-mean-token-sum-norm": len(lengths) * limit,
    }
    return [1 / counts[aggregation]] * len(lengths)


def per_response(values: Tensor, lengths: Sequence[int], reduction: str) -> Tensor:
    """Gives each token its response's "sum", "mean" or "max"."""
    return torch.cat([getattr(part, reduction)().expand_as(part) for part in values.split(list(lengths))])


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def _unless_idle(values: Tensor, advantages: Tensor) -> Tensor:
    """A token with A = 0 counts for nothing, whatever it holds."""
    return torch.where(advantages == 0, 0.0, values)


def load_imbalance(probabilities: Tensor, experts: Tensor, lengths: Sequence[int]) -> Tensor:
    """probabilities: [N, routers, E]; experts: [N, routers, k] -> [N]. `lengths` divides the N tokens into responses.

    Its mean over a response is the load-balancing loss of the Switch Transformer, E * sum(f_e * P_e), averaged over the
    routers. f_e is the share of the response's tokens that use expert e, and P_e their mean probability of it. An even
    load gives k.
    """
    used = torch.zeros_like(probabilities).scatter_(2, experts, 1.0)
    shares = torch.cat([own.mean(0).expand_as(own) for own in used.split(list(lengths))])
    return probabilities.shape[2] * (shares * probabilities).sum(2).mean(1)
