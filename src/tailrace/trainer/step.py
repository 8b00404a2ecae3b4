"""One step: advantages, and then for each mini-batch the gradient of its packed groups and an update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import cast

import torch
from torch import Tensor

from tailrace.algorithms.losses import load_imbalance, response_weights
from tailrace.config.settings import Settings
from tailrace.errors import Diverged
from tailrace.group import Group
from tailrace.model.fast.recompute import keeping_recipes
from tailrace.model.head import HeadOutput
from tailrace.trainer.advantages import Advantages, against_greedy
from tailrace.trainer.batches import mini_batches
from tailrace.trainer.covariance import mark_restrained
from tailrace.trainer.merged_head import MergedHead
from tailrace.trainer.objective import Batch, Objective, Outputs, Scope, Term
from tailrace.trainer.parts import BLANK, Part, set_field, token_places, with_responses
from tailrace.trainer.passes import Passes
from tailrace.trainer.peers import ALONE, Peers, buckets, share_out
from tailrace.trainer.policy import OLD_OUTPUTS, Policy
from tailrace.trainer.terms import terms_for


class Trainer:
    """Every peer is given all the groups, and computes a share of them."""

    def __init__(self, policy: Policy, settings: Settings, terms: Sequence[Term] | None = None) -> None:
        """The loss is the sum of `terms`, which by default are those that the settings turn on."""
        self.policy, self._settings = policy, settings
        self._objective = Objective(terms or terms_for(settings))
        self._advantages = Advantages(settings) if "advantage" in self._objective.fields else None
        self.passes = Passes(policy, settings.train.pass_tokens)
        self.updates = 0
        """How many it has begun to apply."""

    def step(self, groups: Sequence[Group], lr: float, peers: Peers = ALONE) -> dict[str, float]:
        """Train on the groups, which are left as they are, and return the step's metrics."""
        groups, metrics = self._taking_part(groups), self._objective.metrics
        updates = self.prepare(groups, peers) * self._settings.train.passes
        sums = torch.zeros(len(metrics) + 1, dtype=torch.float64)
        norms = []
        batches = cycle(mini_batches(groups, self._settings.train.mini_batches))
        for number, (update, mini_batch) in enumerate(zip(updates, batches, strict=False)):
            if "restrained" in self._objective.fields:
                mark_restrained(mini_batch, self._settings, number)
            sums += self.backward(update, peers)
            self.updates += 1
            norms.append(self.policy.update(lr, peers))
        if not self.policy.optimizer.weights_are_finite():
            raise Diverged(f"an update with a learning rate of {lr:g} made the weights overflow: lower train.lr")
        *totals, computed = sums.tolist()
        counts = dict.fromkeys(metrics, computed) | dict.fromkeys(self._objective.weighted, len(updates))
        return {
            "response_tokens": sum(sum(group.loss_lengths()) for group in groups),
            "computed_tokens": int(computed),
            **{name: total / counts[name] for name, total in zip(metrics, totals, strict=True)},
            "lr": lr,
            "grad_norm": fmean(norms),
            "skipped": sum(not math.isfinite(norm) for norm in norms),
        }

    def prepare(self, groups: Sequence[Group], peers: Peers = ALONE) -> list[list[Part]]:
        """Add the per-token fields that the loss still needs. Return, for each update, what has a gradient."""
        names = self._to_measure()
        # If the advantages can do without, measuring waits for them, so that idle responses are not measured either.
        measure_first = self._advantages is not None and not self._advantages.fields.isdisjoint(names)
        if measure_first:
            self._measure([Part.whole(group) for group in groups], names, peers)
        if self._advantages is not None:
            self._advantages.assign(groups)
        updates = []
        for mini_batch in mini_batches(groups, self._settings.train.mini_batches):
            self._weigh(mini_batch)
            updates.append(self._with_gradient(mini_batch))
        if names and not measure_first:
            self._measure([part for update in updates for part in update], names, peers)
        return updates

    def backward(self, parts: Sequence[Part], peers: Peers = ALONE) -> Tensor:
        """Sum the gradients over the peers, whichever of them die. Return the metrics' sums, and the token count."""
        gradients, scope = self.policy.optimizer.gradients, self._objective.scope
        own = torch.zeros(len(self._objective.metrics) + 1, dtype=torch.float64)

        def compute(batch: list[Part]) -> None:
            if not batch:
                self.policy.forward(BLANK)[0].mul(0).sum().backward()
                return
            metrics = self._micro_batch(batch).cpu().double()
            own.add_(torch.cat([metrics.sum(1), torch.tensor([metrics.shape[1]])]))

        def forget() -> None:
            self.policy.clear_gradients()
            own.zero_()

        def work(passes: Callable[[list[Part]], None], given: list[Part]) -> None:
            passes(given)
            self.policy.collect_gradients()

        shards = self.policy.shards
        while True:
            passes = self.passes.worker(scope, compute, forget)
            sums, alive = share_out(parts, scope, peers, shards, partial(work, passes), own)
            summed = len(alive) == 1 or all(peers.all_reduce(bucket) == alive for bucket in buckets(gradients))
            if not shards.sum(torch.tensor(int(not summed))):  # no shard goes on to the update unless all can
                return shards.sum(sums)
            forget()  # some buckets have a dead peer's share and some do not

    def _taking_part(self, groups: Sequence[Group]) -> list[Group]:
        """Return copies that lack the responses with no loss token and, if rewards are trained on, with no score."""
        copies = []
        for group in map(against_greedy, groups):
            kept = [index for index, own in enumerate(group.loss_segments()) if own]
            if self._advantages is not None:
                kept = [index for index in kept if group.responses[index].reward is not None]
            if kept:
                copies.append(with_responses(group, kept))
        if not copies:
            raise ValueError("no response of this step can be trained on")
        return copies

    def _to_measure(self) -> list[str]:
        """Return the fields that are needed, and that the trainer's own model must give before the first update."""
        train = self._settings.train
        for_advantages = set() if self._advantages is None else self._advantages.fields
        available = {
            # With one update they are the training pass's own, which is soon enough for the terms.
            **{name: train.mini_batches * train.passes > 1 or name in for_advantages for name in OLD_OUTPUTS},
            "value": True,
            "reference": self._settings.lora.rank > 0,  # without adapters, a stage has added it
        }
        return [name for name in available if available[name] and name in self._objective.fields | for_advantages]

    def _weigh(self, groups: Sequence[Group]) -> None:
        """Add "weight" to the groups of one update."""
        lengths = [length for group in groups for length in group.loss_lengths()]
        aggregation, limit = self._settings.algorithm.aggregation, self._settings.rollout.max_response_tokens
        if self._settings.algorithm.name == "dpo":  # each token has its pair's loss, and all pairs count alike
            aggregation = "seq-mean-token-mean"
        weights = torch.tensor(response_weights(aggregation, lengths, limit))
        set_field(groups, "weight", weights.repeat_interleave(torch.tensor(lengths)))

    def _with_gradient(self, groups: Sequence[Group]) -> list[Part]:
        if not self._objective.skips_idle_responses:
            return [Part.whole(group) for group in groups]
        parts = []
        for group in groups:
            advantages = group.per_token["advantage"].split(group.loss_lengths())
            moving = [own for own, advantage in zip(group.loss_segments(), advantages, strict=True) if advantage.any()]
            if moving:
                parts.append(Part(group, [index for own in moving for index in own]))
        # If there is none, one is computed all the same, so that the gap and the entropy are still measured.
        return parts or [Part(groups[0], groups[0].loss_segments()[0])]

    def _measure(self, parts: Sequence[Part], names: list[str], peers: Peers) -> None:
        """Add these fields by a pass with no gradient, for every peer. Tokens outside the parts get zeros."""
        starts: dict[Group, int] = {}
        total = 0
        for part in parts:  # no two are of one group
            starts[part.group] = total
            total += sum(part.group.loss_lengths())
        sampler = parts[0].group.per_token
        shapes = [sampler["rollout_topk_logprobs"].shape[1:] if name == "old_kept_buckets" else () for name in names]
        widths = [math.prod(shape) for shape in shapes]
        own = torch.zeros(total, sum(widths))

        def compute(batch: list[Part]) -> None:
            found = self.policy.measure(batch or BLANK, names)
            if batch:
                places = torch.cat([starts[part.group] + part.rows for part in batch])
                own[places] = torch.column_stack([found[name] for name in names]).cpu()

        work = self.passes.worker(Scope.TOKEN, compute, own.zero_)
        sums, _ = share_out(parts, Scope.TOKEN, peers, self.policy.shards, work, own)
        for name, shape, values in zip(names, shapes, self.policy.shards.sum(sums).split(widths, 1), strict=True):
            set_field(starts, name, values.reshape(total, *shape))

    def _micro_batch(self, parts: list[Part]) -> Tensor:
        """Go forward and backward, and return [metrics, loss tokens]."""
        objective = self._objective
        with keeping_recipes():
            hidden, targets = self.policy.forward(parts)
        batch = self._batch(parts, targets)
        ids = batch.per_token["teacher_topk_ids"].long() if "buckets" in objective.gradient_through else None
        top = hidden.detach().requires_grad_()  # where the two heads' gradients meet
        values = self.policy.values(top) if "values" in objective.gradient_through else top.new_zeros(len(top))
        routed = self._imbalance(batch) if "imbalance" in objective.gradient_through else top.new_zeros(len(top))
        imbalance = routed.detach().requires_grad_(routed.requires_grad)

        def chunk_loss(rows: Tensor, output: HeadOutput) -> Tensor:
            chunk = Batch({name: field[rows] for name, field in batch.per_token.items()})
            return objective(Outputs(*output, values[rows].detach(), imbalance[rows].detach()), chunk)["loss"].sum()

        def whole_loss(output: HeadOutput) -> Tensor:
            return objective(Outputs(*output, values.detach(), imbalance.detach()), batch)["loss"].sum()

        head = replace(self.policy.head_for(parts), entropy_in_loss="entropy" in objective.gradient_through)
        merged = MergedHead(head, token_places(parts), ids)
        if objective.scope is Scope.TOKEN:
            output = merged.backward(top, targets, chunk_loss)
        else:
            output = merged.backward_whole(top, targets, whole_loss)
        metrics = objective(Outputs(*output, values, imbalance), batch)
        if metrics["loss"].requires_grad:  # the output head has had its gradient, so this reaches only the other two
            metrics["loss"].sum().backward()
        if imbalance.requires_grad:
            torch.autograd.backward([hidden, routed], [cast(Tensor, top.grad), cast(Tensor, imbalance.grad)])
        else:
            hidden.backward(top.grad)
        return torch.stack([metrics[name].detach().float() for name in objective.metrics])

    def _imbalance(self, batch: Batch) -> Tensor:
        routing = self.policy.model.watch_routers()
        return load_imbalance(routing.probabilities(), routing.experts(), batch.lengths)

    def _batch(self, parts: list[Part], targets: Tensor) -> Batch:
        """Gather the fields that the terms read, on the model's device."""
        per_token = {"targets": targets}
        for name in self._objective.fields & parts[0].group.per_token.keys():
            per_token[name] = torch.cat([part.group.per_token[name][part.rows] for part in parts]).to(targets.device)
        lengths = [part.lengths for part in parts]
        return Batch(per_token, [length for own in lengths for length in own], [len(own) for own in lengths])
