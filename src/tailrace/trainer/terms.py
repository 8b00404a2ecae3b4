"""The built-in terms of the loss. Their formulas are in `tailrace.algorithms`."""

import torch
from torch import Tensor

from tailrace.algorithms import losses
from tailrace.algorithms.divergences import jsd, kl, kl_with_sampled_tail, sampled_kl
from tailrace.algorithms.preferences import preference_loss
from tailrace.algorithms.selection import rejected_tokens
from tailrace.config.settings import LOSSES, AlgorithmSettings, DistillSettings, Settings
from tailrace.errors import InputError
from tailrace.trainer.custom import Custom
from tailrace.trainer.objective import Batch, Outputs, Scope, Term


def terms_for(settings: Settings) -> list[Term]:
    """Return the terms that the settings turn on, in the order in which they are summed."""
    algorithm, distill = settings.algorithm, settings.distill
    if settings.supervised:
        routers = [RouterTerm(algorithm.router_loss_coef)] if algorithm.router_loss_coef else []
        return [LikelihoodTerm() if algorithm.name == "sft" else PreferenceTerm(algorithm), EntropyTerm(0.0), *routers]
    correction = Correction(settings)
    terms: list[Term] = []
    if settings.policy_coef:
        terms.append(PolicyTerm(algorithm, settings.policy_coef, correction))
    terms += [EntropyTerm(algorithm.entropy_coef), correction]
    if settings.has_reference:
        terms.append(KLTerm(algorithm))
    if distill.teacher and distill.uses_top_k:
        terms.append(TopKDistillationTerm(distill))
    elif distill.teacher:
        terms.append(SampledDistillationTerm(distill, correction))
    if settings.has_value_head:
        terms.append(ValueTerm(algorithm))
    if algorithm.router_loss_coef:
        terms.append(RouterTerm(algorithm.router_loss_coef))
    return terms


class Correction(Term):
    """The off-policy correction. It has no loss of its own: it reports the sampler's lag, and other terms ask it.

    With sampling-mask replay, all its probabilities are among the tokens that the sampler kept.
    """

    gradient_through = ()
    idle_without_advantage = True

    def __init__(self, settings: Settings) -> None:
        self._algorithm = algorithm = settings.algorithm
        self._kind, self._centers = algorithm.correction, settings.centering_top_k > 0
        self._sampler = "rollout_kept_logprobs" if settings.replays_masks else "rollout_logprobs"
        self._old = "old_kept_logprobs" if settings.replays_masks else "old_logprobs"
        if self._kind == "sequence" or any(name.startswith("seq_") for name in algorithm.rejection):
            self.scope = Scope.RESPONSE
        self.fields = (self._sampler,) if self._kind == "ratio" else (self._sampler, self._old)
        if self._centers:
            self.fields += ("rollout_topk_logprobs", "old_kept_buckets")
        if settings.generates:  # responses from the data have no gap to report
            self.metrics += ("logprob_gap",)
        if algorithm.has_weights:
            self.metrics += ("correction/mean",)
        if algorithm.rejection:
            self.metrics += ("correction/rejected",)

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        gap = self._at_start(outputs, batch) - batch.per_token[self._sampler]
        weights, rejected = self.weights(outputs, batch), self.rejected(outputs, batch)
        return {"logprob_gap": gap.abs(), "correction/mean": weights, "correction/rejected": rejected}

    def logprobs(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return log p, [N], for a policy loss. Score centering changes its gradient, and leaves its value."""
        if not self._centers:
            return outputs.kept_logprobs
        old = batch.per_token.get("old_kept_buckets", outputs.kept_buckets.detach())
        cap = self._algorithm.correction_cap if self._algorithm.has_weights else None
        bias = losses.score_bias(outputs.kept_buckets, old, batch.per_token["rollout_topk_logprobs"], cap)
        return outputs.kept_logprobs - bias / self.weights(outputs, batch)  # the bias has its own weights already

    def old_logprobs(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return log p_old, [N], which a clipped loss measures its ratio from."""
        return batch.per_token[self._sampler] if self._kind == "ratio" else self._at_start(outputs, batch)

    def weights(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return what each token's policy loss is multiplied by, [N]."""
        if not self._algorithm.has_weights:
            return torch.ones_like(outputs.logprobs)
        old, sampler = self._at_start(outputs, batch), batch.per_token[self._sampler]
        lengths = batch.lengths if self._kind == "sequence" else None
        return losses.importance_weights(old, sampler, self._algorithm.correction_cap, lengths)

    def rejected(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return whether rejection sampling leaves each token with no policy loss, [N]."""
        if not self._algorithm.rejection:
            return torch.zeros_like(outputs.logprobs, dtype=torch.bool)
        old, sampler = self._at_start(outputs, batch), batch.per_token[self._sampler]
        return rejected_tokens(old, sampler, batch.lengths, self._algorithm.rejection)

    def _at_start(self, outputs: Outputs, batch: Batch) -> Tensor:
        """A step of one update does not measure the old log-probabilities, since they are the present ones."""
        return batch.per_token.get(self._old, outputs.kept_logprobs.detach())


class PolicyTerm(Term):
    """The policy gradient, by a built-in loss or by the user's."""

    def __init__(self, algorithm: AlgorithmSettings, coef: float, correction: Correction) -> None:
        self._algorithm, self._coef, self._correction = algorithm, coef, correction
        if algorithm.loss not in LOSSES:
            self._custom = Custom("algorithm.loss", algorithm.loss, ("logprobs", "old_logprobs", "advantages"))
        by_token = algorithm.loss in LOSSES and algorithm.loss not in ("gspo", "gmpo")
        self.scope = correction.scope if by_token else Scope.RESPONSE
        self.fields = ("advantage", *correction.fields)
        if algorithm.loss in ("clip_cov", "kl_cov"):
            self.fields += ("restrained",)
        # KL-cov's penalty may fall on a token that has no advantage.
        self.idle_without_advantage = algorithm.loss in LOSSES and algorithm.loss != "kl_cov"

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        logprobs, old = self._correction.logprobs(outputs, batch), self._correction.old_logprobs(outputs, batch)
        loss, clipped = self._loss(logprobs, old, batch)
        weights = self._correction.weights(outputs, batch)
        if self._algorithm.loss == "gmpo" and self._algorithm.correction == "token":  # averaged as its ratios are
            weights = losses.per_response(weights.log(), batch.lengths, "mean").exp()
        weights = weights.masked_fill(self._correction.rejected(outputs, batch), 0)
        return {"loss": self._coef * weights * loss, "clip_fraction": clipped}

    def _loss(self, logprobs: Tensor, old: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each token's loss, and whether it was clipped."""
        algorithm, advantages = self._algorithm, batch.per_token["advantage"]
        low, high = algorithm.clip_low, algorithm.clip_high
        match algorithm.loss:
            case "ppo":
                return losses.ppo_loss(logprobs, old, advantages, low=low, high=high, dual=algorithm.clip_dual)
            case "gspo":
                return losses.gspo_loss(logprobs, old, advantages, batch.lengths, low=low, high=high)
            case "cispo":
                return losses.cispo_loss(logprobs, old, advantages, low=low, high=high)
            case "gmpo":
                return losses.gmpo_loss(logprobs, old, advantages, batch.lengths, low=low, high=high)
            case "clip_cov":
                restrained = batch.per_token["restrained"]
                return losses.clip_cov_loss(logprobs, old, advantages, restrained, low=low, high=high)
            case "kl_cov":
                restrained = batch.per_token["restrained"]
                loss = losses.kl_cov_loss(logprobs, old, advantages, restrained, coef=algorithm.cov_kl_coef)
            case "sapo":
                positive, negative = algorithm.sapo_temperatures
                loss = losses.sapo_loss(logprobs, old, advantages, positive=positive, negative=negative)
            case "reinforce":
                loss = losses.reinforce_loss(logprobs, advantages)
            case _:
                loss = self._custom_loss(logprobs, old, advantages, batch)
        return loss, torch.zeros_like(loss)

    def _custom_loss(self, logprobs: Tensor, old: Tensor, advantages: Tensor, batch: Batch) -> Tensor:
        responses = zip(*(values.split(list(batch.lengths)) for values in (logprobs, old, advantages)), strict=True)
        loss = torch.cat([self._custom(logprobs=new, old_logprobs=was, advantages=a) for new, was, a in responses])
        if logprobs.requires_grad and not loss.requires_grad:
            raise InputError("algorithm.loss returned a tensor that has no gradient with respect to logprobs")
        return loss


class LikelihoodTerm(Term):
    """Supervised fine-tuning: the negative log-likelihood of the data's own tokens."""

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -outputs.logprobs}


class PreferenceTerm(Term):
    """DPO's, IPO's or SimPO's loss. A group is a pair, with the chosen response first."""

    scope = Scope.GROUP
    metrics = ("dpo/accuracy", "dpo/margin", "dpo/chosen", "dpo/rejected")
    weighted_metrics = True

    def __init__(self, algorithm: AlgorithmSettings) -> None:
        self._algorithm = algorithm
        self.fields = () if algorithm.loss == "simpo" else ("reference",)

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        algorithm = self._algorithm
        log_ratios = outputs.logprobs - batch.per_token["reference"] if self.fields else outputs.logprobs
        loss, chosen, rejected = preference_loss(
            str(algorithm.loss), log_ratios, batch.lengths, algorithm.pair_beta, algorithm.simpo_gamma
        )
        of_pairs = loss, (chosen > rejected).float(), chosen - rejected, chosen, rejected
        tokens = torch.tensor(batch.lengths, device=loss.device).view(-1, 2).sum(1)
        names = "loss", *self.metrics
        return {name: values.repeat_interleave(tokens) for name, values in zip(names, of_pairs, strict=True)}


class EntropyTerm(Term):
    """The entropy bonus. With a coefficient of 0 it only reports the entropy."""

    metrics = ("entropy",)

    def __init__(self, coef: float) -> None:
        self._coef = coef
        self.gradient_through = ("entropy",) if coef else ()
        self.idle_without_advantage = not coef

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        if not self._coef:
            return {"entropy": outputs.entropy}
        return {"loss": -self._coef * outputs.entropy, "entropy": outputs.entropy}


class KLTerm(Term):
    """The KL penalty to the reference. If that is in the rewards alone, this only reports it."""

    fields = ("reference",)
    metrics = ("kl",)

    def __init__(self, algorithm: AlgorithmSettings) -> None:
        self._coef, self._estimator = algorithm.kl_coef, algorithm.kl_estimator
        self.idle_without_advantage = not self._coef

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        estimate = sampled_kl(outputs.logprobs, batch.per_token["reference"], self._estimator)
        return {"loss": self._coef * estimate, "kl": estimate}


class TopKDistillationTerm(Term):
    """A divergence from the teacher, over its likeliest tokens and one bucket for all the rest."""

    fields = ("teacher", "teacher_topk_ids", "teacher_topk_logprobs")
    metrics = ("distill/loss", "distill/kl")
    gradient_through = ("buckets",)

    def __init__(self, distill: DistillSettings) -> None:
        self._distill = distill

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        distill, per_token = self._distill, batch.per_token
        student, teacher = outputs.buckets, per_token["teacher_topk_logprobs"]
        match distill.loss:
            case "reverse_kl":
                loss = kl(student, teacher)
            case "forward_kl":
                loss = kl(teacher, student)
            case _:
                loss = jsd(teacher, student, distill.jsd_beta)
        in_tail = (per_token["teacher_topk_ids"] != per_token["targets"][:, None]).all(1)
        if distill.response_key is not None:
            # Responses from the data are no sample of the student's tail, which then counts as a single token.
            in_tail = torch.zeros_like(in_tail)
        return {
            "loss": distill.coef * _limited(loss, distill.max_loss),
            "distill/loss": loss,
            "distill/kl": kl_with_sampled_tail(student, teacher, outputs.logprobs - per_token["teacher"], in_tail),
        }


class SampledDistillationTerm(Term):
    """An estimate of the reverse KL to the teacher, from the sampled tokens alone."""

    metrics = ("distill/loss", "distill/kl")

    def __init__(self, distill: DistillSettings, correction: Correction) -> None:
        self._distill, self._correction = distill, correction
        self.fields = ("teacher",)
        if distill.loss == "k1":
            self.scope = correction.scope
            self.fields += correction.fields

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        distill, teacher = self._distill, batch.per_token["teacher"]
        estimate = sampled_kl(outputs.logprobs, teacher, distill.loss)
        found = {"distill/loss": estimate, "distill/kl": outputs.logprobs - teacher}
        loss = _limited(estimate, distill.max_loss)
        if distill.loss == "k1":  # its own gradient is 0 on average, so it serves as a reward
            logprobs, old = self._correction.logprobs(outputs, batch), self._correction.old_logprobs(outputs, batch)
            loss, found["clip_fraction"] = losses.ppo_loss(logprobs, old, -loss.detach(), low=0.2, high=0.2, dual=3.0)
            loss = self._correction.weights(outputs, batch) * loss
            loss = loss.masked_fill(self._correction.rejected(outputs, batch), 0)
        return found | {"loss": distill.coef * loss}


class ValueTerm(Term):
    """The value head's clipped squared error."""

    fields = ("value", "return")
    metrics = ("value/loss", "value/mean")
    gradient_through = ("values",)

    def __init__(self, algorithm: AlgorithmSettings) -> None:
        self._coef, self._clip = algorithm.value_coef, algorithm.value_clip

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        errors = losses.value_loss(outputs.values, batch.per_token["value"], batch.per_token["return"], self._clip)
        return {"loss": self._coef * errors, "value/loss": errors, "value/mean": outputs.values}


class RouterTerm(Term):
    """A mixture's auxiliary loss. It is taken within each response, so that it does not depend on the batching."""

    scope = Scope.RESPONSE
    metrics = ("router/loss",)
    gradient_through = ("imbalance",)

    def __init__(self, coef: float) -> None:
        self._coef = coef

    def __call__(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._coef * outputs.imbalance, "router/loss": outputs.imbalance}


def _limited(loss: Tensor, limit: float | None) -> Tensor:
    return loss.clamp(-limit, limit) if limit else loss
