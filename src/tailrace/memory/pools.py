"""An engine's pools of keys and of recurrent states: what a size costs, and which size some bytes can buy."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from tailrace.config.settings import Settings
from tailrace.engine.builtin.scheduler import HEADROOM
from tailrace.engine.memory import longest_sequence, window_capacity
from tailrace.memory.footprint import Footprint

_BLOCK_TOKENS = 128  # the largest block in which any of vLLM's platforms hands out KV memory


class Pool(NamedTuple):
    kv_tokens: int
    max_running: int
    """It is below the setting if there is no room for so many recurrent states."""
    bytes: int
    """On each of the engine's devices."""


@dataclass(frozen=True)
class PoolSizer:
    model: Footprint
    settings: Settings
    itemsize: int
    validating: bool = False

    @property
    def context(self) -> int:
        return longest_sequence(self.settings, self.model.positions)

    @property
    def group_size(self) -> int:
        return self.settings.eval.group_size if self.validating else self.settings.responses_per_prompt

    @property
    def running(self) -> int:
        """The most sequences that it ever decodes at once."""
        settings, most = self.settings, self.settings.rollout.max_running
        groups = settings.train.groups_per_step * (settings.max_staleness + 1)
        if self.validating:
            groups = settings.data.max_val_prompts or most
        return most if settings.agent.given else min(most, groups * self.group_size)

    @property
    def least(self) -> Pool:
        """The smallest in which one sequence can finish."""
        return self._pool(self.settings.rollout.kv_tokens or self._longest, 1)

    @property
    def most(self) -> Pool:
        """A larger one would never be used."""
        return self._pool(self._useful(self.running), self.settings.rollout.max_running)

    def holds_a_group(self, pool: Pool) -> bool:
        """With less, an engine keeps computing again what it has had to evict."""
        return pool.kv_tokens >= self._useful(min(self.group_size, pool.max_running), spare=False)

    def within(self, allowance: int) -> Pool:
        """Return the largest useful pool of at most so many bytes, or else the least."""
        running = self.settings.rollout.max_running
        if self._state_bytes and self.most.bytes > allowance:  # the states get half, and leave room for one sequence
            for_states = min(allowance // 2, allowance - self.least.bytes + self._state_bytes)
            running = max(1, min(running, for_states // self._state_bytes))
        sizes = range(self.least.kv_tokens, self._useful(min(running, self.running)) + 1)
        affordable = bisect_right(sizes, allowance, key=lambda tokens: self._pool(tokens, running).bytes)
        return self._pool(sizes[max(0, affordable - 1)], running)

    @property
    def _is_vllm(self) -> bool:
        return self.settings.rollout.engine == "vllm"

    @property
    def _state_bytes(self) -> int:
        """For each running sequence there are two, as a tree has fewer forks than leaves."""
        return 0 if self._is_vllm else 2 * 4 * self.model.state

    @property
    def _block(self) -> int:
        """In a hybrid model vLLM makes every block large enough for a recurrent state and a convolution's inputs."""
        if self.model.vllm_state is None:
            return _BLOCK_TOKENS
        sizes = self.model.sizes
        tokens = 4 * self.model.vllm_state / (2 * sizes.kv_heads * sizes.head * self.itemsize)
        return (1 + math.ceil(tokens / _BLOCK_TOKENS)) * _BLOCK_TOKENS

    @property
    def _longest(self) -> int:
        """vLLM counts a further block for a window, which may begin in the middle of one, and two for a state."""
        if not self._is_vllm:
            return self.context
        further = 2 if self.model.vllm_state is not None else int(any(self.model.windows))
        return self.context + (1 + further) * self._block

    def _useful(self, running: int, *, spare: bool = True) -> int:
        """Count the tokens of so many sequences. With `spare`, their groups may be split and none is ever evicted."""
        settings = self.settings
        if settings.rollout.kv_tokens:
            return settings.rollout.kv_tokens
        if settings.agent.given:  # an episode holds its keys between its calls, and few reach their limit
            return (settings.agent.max_concurrent if spare else 1) * self._longest
        if (self._is_vllm and spare) or self.model.plain:
            return running * self._longest
        prompts, response = math.ceil(running / self.group_size), settings.rollout.max_response_tokens
        if spare:
            prompts, response = prompts + 1, response + HEADROOM
        return max(self._longest, prompts * settings.data.max_prompt_tokens + running * response)

    def _pool(self, tokens: int, running: int) -> Pool:
        rollout = self.settings.rollout
        if self._is_vllm:  # it keeps one block empty
            values = (max(tokens, self._longest) + self._block) * self.model.sizes.key_values(rollout.tensor_parallel)
        else:
            values = sum(
                size * window_capacity(window, tokens, running, rollout.prefill_tokens)
                for window, size in self.model.windows.items()
            )
        return Pool(tokens, running, values * self.itemsize + running * self._state_bytes)
