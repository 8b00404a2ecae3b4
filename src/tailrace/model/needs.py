"""What a model remembers of a sequence, found by passing one token through it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.scores import Scores
from tailrace.model.adapter import Model
from tailrace.model.attention import MediaRows


class Keys(NamedTuple):
    """What one call of attention keeps of each token."""

    window: int | None
    heads: int
    size: int
    dtype: torch.dtype
    owner: int
    """The number of the call that computes them. It is an earlier one where layers share, as in Gemma 4."""


class State(NamedTuple):
    """What one convolution or recurrence keeps of a whole sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class CacheNeeds:
    """Both lists are in the order of the calls."""

    keys: list[Keys]
    states: list[State]

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model) -> "CacheNeeds":
        model.hidden_states(tracer := _Tracer(model.device))
        return cls(tracer.keys, tracer.states)

    @property
    def token_bytes(self) -> int:
        """At most: windowed layers may need less."""
        own = [keys for number, keys in enumerate(self.keys) if keys.owner == number]
        return sum(2 * keys.heads * keys.size * keys.dtype.itemsize for keys in own)


class _Tracer:
    """A layout that only takes notes."""

    media: MediaRows | None = None

    def __init__(self, device: torch.device) -> None:
        self.tokens = self.positions = torch.zeros(1, dtype=torch.long, device=device)
        self.keys: list[Keys] = []
        self.states: list[State] = []
        self._given: list[tuple[Tensor, Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
        owner = len(self.keys)
        for earlier, (their_key, their_value) in zip(self.keys, self._given, strict=True):
            if earlier.window == scores.window and _is_same(key, their_key) and _is_same(value, their_value):
                owner = earlier.owner
        self.keys.append(Keys(scores.window, key.shape[1], key.shape[2], key.dtype, owner))
        self._given.append((key, value))
        return torch.zeros_like(query)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        self.states.append(State((weight.shape[1] - 1, x.shape[1]), x.dtype))
        return x

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, **options: Any
    ) -> Tensor:
        self.states.append(State((value.shape[1], key.shape[2], value.shape[2]), torch.float32))
        return value


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Whether they are the same view of one tensor."""
    return a._base is not None and a._base is b._base and (a.storage_offset(), a.shape) == (b.storage_offset(), b.shape)
