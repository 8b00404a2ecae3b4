"""Attention over the KV cache in plain torch, on any device. Each part first gathers the keys that it can see."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tailrace.engine.builtin.scheduler import Sequence, Window
from tailrace.model.attention import as_bias, dense_attention, in_view

GATHER_TOKENS = 32768  # most keys gathered at once for decoding, padding included


def batches(responses: list[Sequence], window: Window) -> Iterator[list[Sequence]]:
    start = longest = 0
    for index, response in enumerate(responses):
        length = len(response.slots[window])
        longest = max(longest, length)
        if index > start and longest * (index + 1 - start) > GATHER_TOKENS:
            yield responses[start:index]
            start, longest = index, length
    if responses:
        yield responses[start:]


class Chunk:
    """Several tokens of one sequence, against its prefix and itself."""

    def __init__(self, sequence: Sequence, count: int, window: Window, like: Tensor) -> None:
        held = [s for s in (sequence.prefix, sequence) if s]
        self.size = count
        self._slots = torch.from_numpy(np.concatenate([s.slots[window] for s in held])).to(like.device)
        positions = torch.tensor([p for s in held for p in s.latest(len(s.slots[window]))])
        self._bias = as_bias(in_view(positions[-count:], positions, window), like.dtype, like.device)

    def attend(self, query: Tensor, store: Tensor, scale: float) -> Tensor:
        key, value = store.index_select(0, self._slots).unbind(1)
        return dense_attention(query, key, value, self._bias, scale)


class Decode:
    """One token of each of many responses.

    Attention over the prompt and over the response so far are taken apart, so that a prompt's keys are read once for
    its whole group, and are then mixed by their shares of the softmax.
    """

    def __init__(self, responses: list[Sequence], window: Window, store: Tensor) -> None:
        self.size = len(responses)
        positions = torch.tensor([response.latest(1)[0] for response in responses])
        self._own = _Keys.of(responses, positions[:, None], window, store)
        groups = [list(rows) for _, rows in groupby(range(self.size), lambda row: responses[row].prefix)]
        width = max(map(len, groups))
        grid = torch.tensor([rows + rows[:1] * (width - len(rows)) for rows in groups])
        prompts = [prompt for rows in groups if (prompt := responses[rows[0]].prefix)]
        self._shared = _Keys.of(prompts, positions[grid], window, store)
        self._to_grid = grid.flatten().to(store.device)
        cells = [g * width + column for g, rows in enumerate(groups) for column in range(len(rows))]
        self._from_grid = torch.tensor(cells, device=store.device)

    def attend(self, query: Tensor, store: Tensor, scale: float) -> Tensor:
        # Query heads that share a KV head go side by side: [kv_heads, responses, sharing, d].
        folded = (query.float() * scale).unflatten(1, (store.shape[2], -1)).transpose(0, 1)
        own, own_mass = self._own.attend(folded, store)
        shared, shared_mass = self._shared.attend(folded.index_select(1, self._to_grid), store)
        shared, shared_mass = shared.index_select(1, self._from_grid), shared_mass.index_select(1, self._from_grid)
        mixed = torch.lerp(own, shared, torch.sigmoid(shared_mass - own_mass))
        return mixed.transpose(0, 1).flatten(1, 2).to(query.dtype)


@dataclass(frozen=True)
class _Keys:
    """The cached tokens of B sequences, padded to K each, for Q queries each."""

    rows: Tensor  # [2 * kv_heads * B * K], in the cache seen as a list of vectors
    bias: Tensor  # [B, Q, 1, K]

    @classmethod
    def of(cls, sequences: list[Sequence], query_positions: Tensor, window: Window, store: Tensor) -> "_Keys":
        held = [sequence.slots[window] for sequence in sequences]
        # Padding points at slot 0, the first to be written, and lies in the future of every query.
        slots = np.zeros((len(held), max(1, *map(len, held))), np.int64)
        positions = np.full_like(slots, 2**40)
        for row, (sequence, own) in enumerate(zip(sequences, held, strict=True)):
            span = sequence.latest(len(own))
            slots[row, : len(own)], positions[row, : len(own)] = own, np.arange(span.start, span.stop)
        visible = in_view(query_positions, torch.from_numpy(positions), window)
        vectors = 2 * store.shape[2]
        rows = torch.from_numpy(slots).flatten() * vectors + torch.arange(vectors)[:, None]
        return cls(rows.flatten().to(store.device), as_bias(visible[:, :, None], torch.float32, store.device))

    def attend(self, query: Tensor, store: Tensor) -> tuple[Tensor, Tensor]:
        """query: [kv_heads, B * Q, sharing, d] -> the result in that shape, and log(sum(exp(scores)))."""
        batch, queries, _, keys = self.bias.shape
        kv_heads, _, sharing, dim = query.shape
        key, value = store.view(-1, dim).index_select(0, self.rows).float().view(2, kv_heads * batch, keys, dim)
        scores = torch.bmm(query.reshape(kv_heads * batch, -1, dim), key.mT)
        scores.view(kv_heads, batch, queries, sharing, keys).add_(self.bias)
        weights = scores.softmax(-1)
        mass = scores.amax(-1) - weights.amax(-1).log()
        return torch.bmm(weights, value).view(query.shape), mass.view(kv_heads, -1, sharing, 1)
