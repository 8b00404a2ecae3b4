"""One step: advantages, and then for each mini-batch the gradient of its packed groups and an update."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor

from tailrace.algorithms.losses import answer_weights, value_loss
from tailrace.config.settings import Settings
from tailrace.errors import Diverged
from tailrace.model.fast.recompute import keeping_recipes
from tailrace.model.head import Reading
from tailrace.trainer.advantages import Credit
from tailrace.trainer.batches import BLANK, Answer, Group, answers_of, forward, hand_out, mini_batches
from tailrace.trainer.objective import Objective
from tailrace.trainer.peers import ALONE, BUCKET, Peers, share_out
from tailrace.trainer.policy import Policy


class Trainer:
    """Every peer is given all the groups, and computes a part of them."""

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy, self._settings = policy, settings
        self._credit, self._objective = Credit(settings), Objective(settings)
        self._figures = self._objective.figures + ["value/loss", "value/mean"] * settings.has_value_head
        self.updates = 0
        """How many it has begun to apply."""

    def step(self, groups: Sequence[Group], lr: float, peers: Peers = ALONE) -> dict[str, float]:
        groups = self._scored(groups)
        updates, norms = self.prepare(groups, peers) * self._settings.train.passes, []
        sums = torch.zeros(len(self._figures) + 1, dtype=torch.float64)
        for update in updates:
            sums += self.backward(update, peers)
            self.updates += 1
            norms.append(self.policy.update(lr, peers))
        if not self.policy.optimizer.weights_are_finite():
            raise Diverged(f"an update with a learning rate of {lr:g} made the weights overflow: lower train.lr")
        *totals, computed = sums.tolist()
        counts = dict.fromkeys(self._figures, computed) | {"loss": len(updates)}
        return {
            "response_tokens": sum(answer.length for answer in answers_of(groups)),
            "computed_tokens": int(computed),
            **{name: total / counts[name] for name, total in zip(self._figures, totals, strict=True)},
            "lr": lr,
            "grad_norm": fmean(norms),
            "skipped": sum(not math.isfinite(norm) for norm in norms),
        }

    def prepare(self, groups: Sequence[Group], peers: Peers = ALONE) -> list[list[Group]]:
        """Find all that the loss needs to know of each token. Returns, for each update, what has a gradient."""
        settings, algorithm = self._settings, self._settings.algorithm
        several = settings.train.mini_batches * settings.train.passes > 1
        wanted = {
            "old": algorithm.correction != "ratio" and (several or algorithm.kl_reward_coef > 0),
            "value": settings.has_value_head,
            "reference": settings.has_reference and settings.lora.rank > 0,
        }
        names = [name for name in wanted if wanted[name]]
        if for_advantages := settings.has_value_head or algorithm.kl_reward_coef > 0:
            self._measure(groups, names, peers)
        if settings.policy_coef:
            self._credit.assign(groups)
        updates = [self._weighed(part) for part in mini_batches(groups, settings.train.mini_batches)]
        if not for_advantages:
            self._measure([group for update in updates for group in update], names, peers)
        return updates

    def backward(self, groups: Sequence[Group], peers: Peers = ALONE) -> Tensor:
        """Sum the gradients over the peers, whichever of them die -> the sums of the figures, and the token count."""
        gradients, own = self.policy.optimizer.gradients, torch.zeros(len(self._figures) + 1, dtype=torch.float64)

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
        """An answer with no score takes no part in anything, unless rewards are not trained on."""
        if not self._settings.policy_coef:
            return list(groups)
        return [Group(g.prompt, [answer for answer in g.answers if answer.reward is not None]) for g in groups]

    def _weighed(self, groups: Sequence[Group]) -> list[Group]:
        answers, limit = answers_of(groups), self._settings.rollout.max_response_tokens
        weights = answer_weights(self._settings.algorithm.aggregation, [answer.length for answer in answers], limit)
        for answer, weight in zip(answers, weights, strict=True):
            answer.known["weight"] = torch.full((answer.length,), weight)
        if not self._objective.only_policy:
            return list(groups)
        moving = [Group(g.prompt, [answer for answer in g.answers if answer.known["advantage"].any()]) for g in groups]
        # If there is none, one is computed all the same, so that the gap and the entropy are still measured.
        return [group for group in moving if group.answers] or [Group(groups[0].prompt, answers[:1])]

    def _measure(self, groups: Sequence[Group], names: list[str], peers: Peers) -> None:
        """A pass with no gradient, whose results every peer gets."""
        if not names:
            return
        answers = answers_of(groups)
        ends: dict[Answer, int] = dict(zip(answers, accumulate(answer.length for answer in answers), strict=True))
        own = torch.zeros(len(names), ends[answers[-1]])

        def work(given: list[Group]) -> None:
            for batch in self.policy.shards.passes(given, self._settings.train.micro_batch_tokens):
                found = self.policy.measure(batch or BLANK, names)
                if batch:
                    places = torch.cat([torch.arange(ends[a] - a.length, ends[a]) for a in answers_of(batch)])
                    own[:, places] = torch.stack([found[name] for name in names]).cpu()

        for name, values in zip(names, self.policy.shards.sum(share_out(groups, peers, work, own)[0]), strict=True):
            hand_out(answers, name, values)

    def _micro_batch(self, batch: list[Group]) -> Tensor:
        """Forward and backward -> [figures, sampled tokens]."""
        policy, objective, answers = self.policy, self._objective, answers_of(batch)
        with keeping_recipes():
            hidden, targets = forward(policy.model, batch)
        known = {name: torch.cat([a.known[name] for a in answers]).to(targets.device) for name in answers[0].known}
        known["targets"], lengths = targets, [answer.length for answer in answers]
        ids = known["top_ids"].long() if "top_ids" in known else None

        def chunk_loss(rows: slice, reading: Reading) -> Tensor:
            return objective.terms(reading, {name: values[rows] for name, values in known.items()})["loss"].sum()

        def whole_loss(reading: Reading) -> Tensor:
            return objective.terms(reading, known, lengths)["loss"].sum()

        top = hidden.detach().requires_grad_()  # where the two heads' gradients meet
        if objective.by_answer:
            reading = policy.head.backward_whole(top, targets, whole_loss, ids)
        else:
            reading = policy.head.backward(top, targets, chunk_loss, ids)
        terms = objective.terms(reading, known, lengths)
        if self._settings.has_value_head:
            algorithm, values = self._settings.algorithm, policy.values(top)
            errors = value_loss(values, known["value"], known["return"], algorithm.value_clip)
            (share := algorithm.value_coef * known["weight"] * errors).sum().backward()
            terms |= {"loss": terms["loss"] + share, "value/loss": errors, "value/mean": values}
        hidden.backward(top.grad)
        return torch.stack([terms[name].detach().float() for name in self._figures])
