"""Layers that carry a state from token to token, over a tree: a branch starts from the state that its parent left.

With `states`, as in the engine, both functions read and update that store in place, and record no gradients. Without,
as in training, each run's target is its own place in the table, and gradients flow back through a branch to its parent.
"""

from torch import Tensor

from tailrace.kernels import chunked, cpu, cpu_recurrence
from tailrace.kernels.chains import Chains

__all__ = ["Chains", "convolve", "recur"]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, chains: Chains, states: Tensor | None = None, silu: bool = False
) -> Tensor:
    """Convolve each channel with the last K inputs on a token's path, of which the token's own is the last.

    x: [T, C]; weight: [C, K]; bias: [C]; states: [slots, K - 1, C] in x's dtype -> [T, C].
    """
    form = cpu_recurrence if cpu.supports(x.device) else chunked
    return form.convolve(x, weight, bias, chains, states, silu)


def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    chains: Chains,
    states: Tensor | None = None,
) -> Tensor:
    """For each token and head: S = exp(log_decay) S, then S += k wᵀ, and the output is qᵀ S.

    Without `beta` this is Mamba-2, where w = v. With it this is the gated delta rule, where w = beta (v - kᵀ S), and
    where k is first scaled to length 1 and q to length 1 / sqrt(dk). Each of the Hk heads serves H / Hk neighbours.

    query, key: [T, Hk, dk]; value: [T, H, dv]; log_decay: [T, H] float32; beta: [T, H];
    states: [slots, H, dk, dv] float32 -> [T, H, dv].
    """
    form = cpu_recurrence if cpu.supports(value.device) else chunked
    return form.recur(query, key, value, log_decay, beta, chains, states)
