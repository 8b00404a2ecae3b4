"""From a step's rewards to each token's advantage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tailrace.algorithms.advantages import centred, discounted_sums, gae, leave_one_out, standardised, whitened
from tailrace.config.settings import ADVANTAGES, Settings
from tailrace.errors import InputError
from tailrace.trainer.batches import Group, Response, hand_out, responses_of
from tailrace.trainer.custom import Custom

_BASELINES = {"grpo": standardised, "dr_grpo": centred, "rloo": leave_one_out, "reinforce_plus_plus_baseline": centred}
_OVER_TIME = ("reinforce_plus_plus", "gae")


class Advantages:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name = settings.algorithm, settings.algorithm.advantage
        self._group_size, self._custom = settings.rollout.group_size, None
        if self._name not in ADVANTAGES:
            self._custom = Custom("algorithm.advantage", self._name, ("rewards", "lengths"))

    def assign(self, groups: Sequence[Group]) -> None:
        """Adds "advantage" to what is known of every response, and for a value head "return". All have a reward."""
        responses = responses_of(groups)
        if self._name in _OVER_TIME:
            advantages = torch.cat(list(map(self._over_time, responses)))
        else:
            lengths = torch.tensor([response.length for response in responses])
            advantages = torch.cat(list(map(self._within, groups))).repeat_interleave(lengths)
        whiten = self._name in (*_OVER_TIME, "reinforce_plus_plus_baseline")
        hand_out(responses, "advantage", whitened(advantages) if whiten else advantages)

    def _token_rewards(self, response: Response) -> Tensor:
        rewards, per_token = torch.zeros(response.length, dtype=torch.float64), response.per_token
        assert response.reward is not None
        rewards[-1] = response.reward
        if coef := self._settings.kl_reward_coef:
            rewards -= coef * (per_token.get("old_logprobs", per_token["rollout_logprobs"]) - per_token["reference"])
        return rewards

    def _over_time(self, response: Response) -> Tensor:
        rewards, gamma = self._token_rewards(response), self._settings.gamma
        if self._name != "gae":
            return discounted_sums(rewards, gamma)
        values = response.per_token["value"].double()
        advantages = gae(rewards, values, gamma, self._settings.gae_lambda)
        response.per_token["return"] = (advantages + values).float()
        return advantages

    def _within(self, group: Group) -> Tensor:
        """[responses]. One whose fellows all lack a score has nothing to be compared with."""
        if len(group.responses) == 1 < self._group_size:
            return torch.zeros(1)
        rewards = torch.stack([self._token_rewards(response).sum() for response in group.responses])
        if self._custom:
            lengths = torch.tensor([response.length for response in group.responses])
            advantages = self._custom(rewards=rewards.float(), lengths=lengths).detach().float()
            if not advantages.isfinite().all():
                raise InputError(f"algorithm.advantage gave {advantages.tolist()} for the rewards {rewards.tolist()}")
            return advantages
        return _BASELINES[str(self._name)](rewards)
