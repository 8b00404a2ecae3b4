"""The loss: the policy's, plus the terms that the settings turn on.

What it needs of a token, beside the model's own output, is in `Response.per_token`:

    targets                the token itself, added for each micro-batch
    sampler                log-probability at sampling, from the engine
    reference, teacher     log-probability under those models, from their workers
    top_ids, top           the teacher's likeliest tokens, and its log-probabilities of them and of the rest
    old, value             log-probability and value before the step's first update, from the trainer
    advantage, return      from `credit.py`
    weight                 the token's share of the update's loss
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tailrace.algorithms.divergences import jsd, kl, kl_with_sampled_tail, sampled_kl
from tailrace.algorithms.losses import cispo_loss, gspo_loss, importance_weights, ppo_loss
from tailrace.config.settings import LOSSES, Settings
from tailrace.errors import InputError
from tailrace.model.head import HeadOutput
from tailrace.trainer.custom import Custom

PerToken = Mapping[str, Tensor]


class Objective:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._algorithm = algorithm = settings.algorithm
        if own := algorithm.loss not in LOSSES:
            self._custom = Custom("algorithm.loss", algorithm.loss, ("logprobs", "old_logprobs", "advantages"))
        self._corrected = algorithm.correction in ("token", "sequence")
        self.by_response = algorithm.loss not in ("ppo", "cispo") or algorithm.correction == "sequence"
        """Whether a token's loss depends on the other tokens of its response."""
        others = (own, algorithm.kl_coef, algorithm.entropy_coef, settings.distill.teacher, settings.has_value_head)
        self.only_policy = not any(others)
        """If so, a response with no advantage has no gradient."""
        self.metrics = ["loss", "clip_fraction", "entropy"]
        """The names of what `terms` returns."""
        self.metrics += ["logprob_gap"] * (settings.distill.response_key is None)
        self.metrics += ["correction/mean"] * self._corrected + ["kl"] * settings.has_reference
        self.metrics += ["distill/loss", "distill/kl"] * bool(settings.distill.teacher)

    def terms(self, output: HeadOutput, per_token: PerToken, lengths: Sequence[int] = ()) -> dict[str, Tensor]:
        """Each [tokens]: the weighted loss, and the other figures. `lengths` is needed only if `by_response`."""
        algorithm, logprobs = self._algorithm, output.logprobs
        loss = clipped = torch.zeros_like(logprobs)
        start = per_token.get("old_logprobs", logprobs.detach())  # with one update a step, they are the same
        old = per_token["rollout_logprobs"] if algorithm.correction == "ratio" else start
        terms = {"entropy": output.entropy, "logprob_gap": (start - per_token["rollout_logprobs"]).abs()}
        correction: Tensor | float = 1.0
        if self._corrected:
            whole = lengths if algorithm.correction == "sequence" else None
            correction = importance_weights(old, per_token["rollout_logprobs"], algorithm.correction_cap, whole)
            terms["correction/mean"] = correction
        if self._settings.policy_coef:
            policy, clipped = self._policy(logprobs, old, per_token["advantage"], lengths)
            loss = loss + self._settings.policy_coef * correction * policy
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * output.entropy
        if self._settings.has_reference:
            terms["kl"] = sampled_kl(logprobs, per_token["reference"], algorithm.kl_estimator)
            loss = loss + algorithm.kl_coef * terms["kl"]
        if self._settings.distill.teacher:
            terms |= self._distillation(output, per_token)
            distill = terms["distill/loss"]
            if limit := self._settings.distill.max_loss:
                distill = distill.clamp(-limit, limit)
            if self._settings.distill.loss == "k1":  # its own gradient is 0 on average, so it serves as a reward
                distill, held = ppo_loss(logprobs, old, -distill.detach(), low=0.2, high=0.2, dual=3.0)
                distill, clipped = correction * distill, torch.logical_or(clipped, held)
            loss = loss + self._settings.distill.coef * distill
        return terms | {"loss": per_token["weight"] * loss, "clip_fraction": clipped}

    def _policy(
        self, logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        low, high = self._algorithm.clip_low, self._algorithm.clip_high
        match self._algorithm.loss:
            case "ppo":
                return ppo_loss(logprobs, old, advantages, low=low, high=high, dual=self._algorithm.clip_dual)
            case "gspo":
                return gspo_loss(logprobs, old, advantages, lengths, low=low, high=high)
            case "cispo":
                return cispo_loss(logprobs, old, advantages, low=low, high=high)
        responses = zip(*(values.split(list(lengths)) for values in (logprobs, old, advantages)), strict=True)
        loss = torch.cat([self._custom(logprobs=new, old_logprobs=was, advantages=a) for new, was, a in responses])
        if logprobs.requires_grad and not loss.requires_grad:
            raise InputError("algorithm.loss returned a tensor that has no gradient with respect to logprobs")
        return loss, torch.zeros_like(loss)

    def _distillation(self, output: HeadOutput, per_token: PerToken) -> dict[str, Tensor]:
        distill, gaps = self._settings.distill, output.logprobs - per_token["teacher"]
        if not distill.uses_top_k:
            return {"distill/loss": sampled_kl(output.logprobs, per_token["teacher"], distill.loss), "distill/kl": gaps}
        student, teacher = output.buckets, per_token["teacher_topk_logprobs"]
        match distill.loss:
            case "reverse_kl":
                loss = kl(student, teacher)
            case "forward_kl":
                loss = kl(teacher, student)
            case _:
                loss = jsd(teacher, student, distill.jsd_beta)
        # Responses from the data are no sample of the student's tail, which then counts as a single token.
        in_tail = (per_token["teacher_topk_ids"] != per_token["targets"][:, None]).all(1) & (
            distill.response_key is None
        )
        return {"distill/loss": loss, "distill/kl": kl_with_sampled_tail(student, teacher, gaps, in_tail)}
