"""From a step's rewards to each token's advantage. A response counts once, however many branches it has."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from tailrace.algorithms.advantages import (
    centred,
    discounted_sums,
    gae,
    gpg_scale,
    leave_one_out,
    standardised,
    whitened,
)
from tailrace.config.settings import ADVANTAGES, Settings
from tailrace.errors import InputError
from tailrace.group import Group
from tailrace.trainer.custom import Custom
from tailrace.trainer.parts import set_field

_BASELINES = {
    "grpo": standardised,
    "dr_grpo": centred,
    "rloo": leave_one_out,
    "reinforce_plus_plus_baseline": centred,
    "gpg": centred,
}
_OVER_TIME = ("reinforce_plus_plus", "gae", "remax")
_WHITENED = ("reinforce_plus_plus", "gae", "reinforce_plus_plus_baseline")


def against_greedy(group: Group) -> Group:
    """Return the group with the reward of its greedy response, if it has one, taken from each of the others': ReMax.

    The greedy response is left with no reward, so it takes no part in the step. If it had none, then none does.
    """
    greedy = next((response for response in group.responses if response.greedy), None)
    if greedy is None:
        return group
    responses = []
    for response in group.responses:
        reward = None
        if not response.greedy and response.reward is not None and greedy.reward is not None:
            reward = response.reward - greedy.reward
        responses.append(msgspec.structs.replace(response, reward=reward))
    return replace(group, responses=responses)


class Advantages:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name = settings.algorithm, settings.algorithm.advantage
        self._group_size, self._custom = settings.rollout.group_size, None
        if self._name not in ADVANTAGES:
            self._custom = Custom("algorithm.advantage", self._name, ("rewards", "lengths"))
        self._old = "rollout_logprobs" if self._settings.correction == "ratio" else "old_logprobs"
        self.fields: set[str] = set()
        """The per-token fields that `assign` reads."""
        if self._name == "gae":
            self.fields.add("value")
        if self._settings.kl_reward_coef:
            self.fields |= {self._old, "reference"}

    def assign(self, groups: Sequence[Group]) -> None:
        """Add the per-token field "advantage", and for a value head "return". Every response must have a reward."""
        estimate = self._over_time if self._name in _OVER_TIME else self._within_group
        advantages = torch.cat([estimate(group) for group in groups])
        if self._name in _WHITENED:
            advantages = whitened(advantages)
        elif self._name == "gpg":
            advantages = advantages * gpg_scale(torch.cat([self._response_rewards(group) for group in groups]))
        set_field(groups, "advantage", advantages.float())

    def _token_rewards(self, group: Group) -> Sequence[Tensor]:
        """Return [loss tokens] for each response: its reward on the last one, less any KL penalty on each."""
        lengths = group.loss_lengths()
        rewards = torch.zeros(sum(lengths), dtype=torch.float64)
        last = torch.tensor(lengths).cumsum(0) - 1
        rewards[last] = torch.tensor([response.reward for response in group.responses], dtype=torch.float64)
        if self._settings.kl_reward_coef:
            rewards -= self._settings.kl_reward_coef * (group.per_token[self._old] - group.per_token["reference"])
        return rewards.split(lengths)

    def _response_rewards(self, group: Group) -> Tensor:
        return torch.stack([own.sum() for own in self._token_rewards(group)])

    def _over_time(self, group: Group) -> Tensor:
        """Return [loss tokens]. Time runs through a response's loss tokens in the record's order, across branches."""
        rewards, gamma, lam = self._token_rewards(group), self._settings.gamma, self._settings.gae_lambda
        if self._name != "gae":
            return torch.cat([discounted_sums(own, 1 if self._name == "remax" else gamma) for own in rewards])
        values = group.per_token["value"].double()
        responses = zip(rewards, values.split(group.loss_lengths()), strict=True)
        advantages = torch.cat([gae(own, expected, gamma, lam) for own, expected in responses])
        group.per_token["return"] = (advantages + values).float()
        return advantages

    def _within_group(self, group: Group) -> Tensor:
        """Return [loss tokens], the same for all of a response's."""
        lengths = torch.tensor(group.loss_lengths())
        if len(group.responses) == 1 < self._group_size:  # its fellows all lack a score, so there is no baseline
            return torch.zeros(1).repeat_interleave(lengths)
        rewards = self._response_rewards(group)
        if self._custom is None:
            return _BASELINES[str(self._name)](rewards).repeat_interleave(lengths)
        advantages = self._custom(rewards=rewards.float(), lengths=lengths).detach().float()
        if not advantages.isfinite().all():
            raise InputError(f"algorithm.advantage gave {advantages.tolist()} for the rewards {rewards.tolist()}")
        return advantages.repeat_interleave(lengths)
