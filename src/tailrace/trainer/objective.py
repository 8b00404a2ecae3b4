"""The loss, as a list of terms. `terms.py` has the built-in ones.

A term declares what it needs, and the rest of a step follows from that: what is measured before the first update,
how the head runs, what a batch must keep together and which responses can be skipped. These are the per-token fields:

    rollout_logprobs         log-probability at sampling, from the engine
    rollout_kept_logprobs    the same among the tokens that top-k and top-p kept
    mask_span                [2]: where in the group's `masks` those tokens are
    rollout_topk_ids         [k]: the sampler's likeliest tokens
    rollout_topk_logprobs    [k + 1]: its log-probabilities of those, and of all the rest that it kept
    temperature              that of the agent's call which sampled it; other sources sample at the run's
    routed_experts           [routers, k]: the experts that sampled it, from the engine
    reference, teacher       log-probability under those models, from their stages
    teacher_topk_ids         [k]: the teacher's likeliest tokens
    teacher_topk_logprobs    [k + 1]: its log-probabilities of those, and of all the rest
    old_logprobs, value      log-probability and value before the step's first update, from the trainer
    old_kept_logprobs        `kept_logprobs` at that time, and `old_kept_buckets` likewise
    advantage, return        from `advantages.py`
    restrained               whether clip-cov or KL-cov chose it for this update, from `covariance.py`
    weight                   the token's share of the update's loss, which every batch has
    targets                  the token itself, which every batch has
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Scope(IntEnum):
    """What the loss of one token depends on. Batching never splits that."""

    TOKEN = 0
    RESPONSE = 1
    GROUP = 2


class Outputs(NamedTuple):
    """What the model gives for N loss tokens."""

    logprobs: Tensor
    """[N], of the tokens themselves."""
    entropy: Tensor
    """[N]."""
    buckets: Tensor
    """[N, k + 1]: log-probabilities of `teacher_topk_ids` and of all the rest. [N, 0] if no term asks for them."""
    kept_logprobs: Tensor
    """[N]: `logprobs` among the tokens that the sampler kept. The three above are over the whole vocabulary."""
    kept_buckets: Tensor
    """[N, k + 1], among the same: of `rollout_topk_ids` and of all the rest. [N, 0] without score centering."""
    values: Tensor
    """[N], from the value head. Zeros if no term asks for them."""
    imbalance: Tensor
    """[N]: each token's share of its response's load-balancing loss. Zeros if no term asks for it."""


class Batch(NamedTuple):
    """What is known of N loss tokens. They come group by group, and within a group in the record's order."""

    per_token: Mapping[str, Tensor]
    """Each is [N, ...]."""
    lengths: Sequence[int] = ()
    """How many tokens each response has. Only a term of response or group scope may read it."""
    group_sizes: Sequence[int] = ()
    """How many responses each group has. Only a term of group scope may read it."""


class Term(ABC):
    """One summand of the loss."""

    scope = Scope.TOKEN
    fields: tuple[str, ...] = ()
    """The per-token fields that it reads."""
    metrics: tuple[str, ...] = ()
    """The metrics that it reports. Each is logged as its mean over the tokens that were computed."""
    weighted_metrics = False
    """Whether its metrics are averaged as the loss is, and not over the tokens."""
    gradient_through: tuple[Literal["logprobs", "entropy", "buckets", "values", "imbalance"], ...] = ("logprobs",)
    """The outputs that its loss has a gradient in. "logprobs" stands for the two kept ones as well."""
    idle_without_advantage = False
    """Whether it gives no gradient to a response whose advantages are all 0."""

    @abstractmethod
    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return its metrics, each [N], with the unweighted "loss" if it has one and "clip_fraction" if it clips."""


class Objective:
    """The sum of some terms, and what they need between them."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms
        self.scope = max(term.scope for term in terms)
        self.fields = {"weight", *(name for term in terms for name in term.fields)}
        self.metrics = ["loss", "clip_fraction", *(name for term in terms for name in term.metrics)]
        self.weighted = ["loss", *(name for term in terms if term.weighted_metrics for name in term.metrics)]
        """The metrics whose sum over an update is that update's value."""
        self.gradient_through = {name for term in terms for name in term.gradient_through}
        self.skips_idle_responses = (
            "advantage" in self.fields
            and self.scope < Scope.GROUP
            and all(term.idle_without_advantage for term in terms)
        )
        """Whether a response whose advantages are all 0 can be left out."""

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return each of `metrics`, [N]. The loss is weighted, so that its sum over an update is that update's loss."""
        loss = torch.zeros_like(outputs.logprobs)
        clipped = torch.zeros_like(loss, dtype=torch.bool)
        metrics: dict[str, Tensor] = {}
        for term in self._terms:
            found = term(outputs, batch)
            if "loss" in found:
                loss = loss + found["loss"]
            if "clip_fraction" in found:
                clipped = torch.logical_or(clipped, found["clip_fraction"])
            metrics |= found
        metrics |= {"loss": loss, "clip_fraction": clipped}
        return metrics | {name: batch.per_token["weight"] * metrics[name] for name in self.weighted}
