"""One step: advantages, and then for each mini-batch the gradient of its packed groups and an update."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor

from tailrace.algorithms.losses import response_weights, value_loss
from tailrace.config.settings import Settings
from tailrace.errors import Diverged
from tailrace.model.fast.recompute import keeping_recipes
from tailrace.model.head import HeadOutput
from tailrace.trainer.advantages import Advantages
from tailrace.trainer.batches import BLANK, Group, Response, forward, hand_out, mini_batches, responses_of
from tailrace.trainer.objective import Objective
from tailrace.trainer.peers import ALONE, BUCKET, Peers, share_out
from tailrace.trainer.policy import Policy


class Trainer:
    """Every peer is given all the groups, and computes a part of them."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy, self._settings = policy, settings
        self._advantages, self._objective = Advantages(settings), Objective(settings)
        self._metrics = self._objective.metrics + ["value/loss", "value/mean"] * settings.has_value_head
        self.updates = 0
        """How many it has begun to apply."""

    def step(self, groups: Sequence[Group], lr: float, peers: Peers = ALONE) -> dict[str, float]:
        groups = self._scored(groups)
        updates, norms = self.prepare(groups, peers) * self._settings.train.passes, []
        sums = torch.zeros(len(self._metrics) + 1, dtype=torch.float64)
        for update in updates:
            sums += self.backward(update, peers)
            self.updates += 1
            norms.append(self.policy.update(lr, peers))
        if not self.policy.optimizer.weights_are_finite():
            raise Diverged(f"an update with a learning rate of {lr:g} made the weights overflow: lower train.lr")
        *totals, computed = sums.tolist()
        counts = dict.fromkeys(self._metrics, computed) | {"loss": len(updates)}
        return {
            "response_tokens": sum(response.length for response in responses_of(groups)),
            "computed_tokens": int(computed),
            **{name: total / counts[name] for name, total in zip(self._metrics, totals, strict=True)},
            "lr": lr,
            "grad_norm": fmean(norms),
            "skipped": sum(not math.isfinite(norm) for norm in norms),
        }

    def prepare(self, groups: Sequence[Group], peers: Peers = ALONE) -> list[list[Group]]:
        """Find all that the loss needs to know of each token. Returns, for each update, what has a gradient."""
        settings, algorithm = self._settings, self._settings.algorithm
        several = settings.train.mini_batches * settings.train.passes > 1
        wanted = {
            "old_logprobs": algorithm.correction != "ratio" and (several or algorithm.kl_reward_coef > 0),
            "value": settings.has_value_head,
            "reference": settings.has_reference and settings.lora.rank > 0,
        }
        names = [name for name in wanted if wanted[name]]
        if for_advantages := settings.has_value_head or algorithm.kl_reward_coef > 0:
            self._measure(groups, names, peers)
        if settings.policy_coef:
            self._advantages.assign(groups)
        updates = [self._weighed(part) for part in mini_batches(groups, settings.train.mini_batches)]
        if not for_advantages:
            self._measure([group for update in updates for group in update], names, peers)
        return updates

    def backward(self, groups: Sequence[Group], peers: Peers = ALONE) -> Tensor:
        """Sum the gradients over the peers, whichever of them die -> the sums of the figures, and the token count."""
        gradients, own = self.policy.optimizer.gradients, torch.zeros(len(self._metrics) + 1, dtype=torch.float64)

        def work(given: list[Group]) -> None:
            for batch in self.policy.shards.passes(given, self._settings.train.micro_batch_tokens):
                if not batch:
                    forward(self.policy.model, BLANK)[0].mul(0).sum().backward()
                    continue
                per_token = self._micro_batch(batch).cpu().double()
                own.add_(torch.cat([per_token.sum(1), torch.tensor([per_token.shape[1]])]))
            self.policy.collect_gradients()

        while True:
            sums, alive = share_out(groups, peers, work, own)
            if len(alive) == 1 or all(peers.all_reduce(bucket) == alive for bucket in gradients.split(BUCKET)):
                return self.policy.shards.sum(sums)
            gradients.zero_()  # some buckets have a dead peer's part and some do not
            own.zero_()

    def _scored(self, groups: Sequence[Group]) -> list[Group]:
        """A response with no score takes no part in anything, unless rewards are not trained on."""
        if not self._settings.policy_coef:
            return list(groups)
        return [Group(g.prompt, [response for response in g.responses if response.reward is not None]) for g in groups]

    def _weighed(self, groups: Sequence[Group]) -> list[Group]:
        responses, limit = responses_of(groups), self._settings.rollout.max_response_tokens
        weights = response_weights(
            self._settings.algorithm.aggregation, [response.length for response in responses], limit
        )
        for response, weight in zip(responses, weights, strict=True):
            response.per_token["weight"] = torch.full((response.length,), weight)
        if not self._objective.only_policy:
            return list(groups)
        moving = [
            Group(g.prompt, [response for response in g.responses if response.per_token["advantage"].any()])
            for g in groups
        ]
        # If there is none, one is computed all the same, so that the gap and the entropy are still measured.
        return [group for group in moving if group.responses] or [Group(groups[0].prompt, responses[:1])]

    def _measure(self, groups: Sequence[Group], names: list[str], peers: Peers) -> None:
        """A pass with no gradient, whose results every peer gets."""
        if not names:
            return
        responses = responses_of(groups)
        ends: dict[Response, int] = dict(
            zip(responses, accumulate(response.length for response in responses), strict=True)
        )
        own = torch.zeros(len(names), ends[responses[-1]])

        def work(given: list[Group]) -> None:
            for batch in self.policy.shards.passes(given, self._settings.train.micro_batch_tokens):
                found = self.policy.measure(batch or BLANK, names)
                if batch:
                    places = torch.cat([torch.arange(ends[a] - a.length, ends[a]) for a in responses_of(batch)])
                    own[:, places] = torch.stack([found[name] for name in names]).cpu()

        for name, values in zip(names, self.policy.shards.sum(share_out(groups, peers, work, own)[0]), strict=True):
            hand_out(responses, name, values)

    def _micro_batch(self, batch: list[Group]) -> Tensor:
        """Forward and backward -> [figures, sampled tokens]."""
        policy, objective, responses = self.policy, self._objective, responses_of(batch)
        with keeping_recipes():
            hidden, targets = forward(policy.model, batch)
        per_token = {
            name: torch.cat([a.per_token[name] for a in responses]).to(targets.device)
            for name in responses[0].per_token
        }
        per_token["targets"], lengths = targets, [response.length for response in responses]
        ids = per_token["teacher_topk_ids"].long() if "teacher_topk_ids" in per_token else None

        def chunk_loss(rows: slice, output: HeadOutput) -> Tensor:
            return objective.terms(output, {name: values[rows] for name, values in per_token.items()})["loss"].sum()

        def whole_loss(output: HeadOutput) -> Tensor:
            return objective.terms(output, per_token, lengths)["loss"].sum()

        top = hidden.detach().requires_grad_()  # where the two heads' gradients meet
        if objective.by_response:
            output = policy.head.backward_whole(top, targets, whole_loss, ids)
        else:
            output = policy.head.backward(top, targets, chunk_loss, ids)
        terms = objective.terms(output, per_token, lengths)
        if self._settings.has_value_head:
            algorithm, values = self._settings.algorithm, policy.values(top)
            errors = value_loss(values, per_token["value"], per_token["return"], algorithm.value_clip)
            (share := algorithm.value_coef * per_token["weight"] * errors).sum().backward()
            terms |= {"loss": terms["loss"] + share, "value/loss": errors, "value/mean": values}
        hidden.backward(top.grad)
        return torch.stack([terms[name].detach().float() for name in self._metrics])
