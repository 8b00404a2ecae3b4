"""The rollout layout: attention for one engine step, read from the slots of the KV cache."""

from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tailrace.device import runs_triton
from tailrace.engine.builtin import gathered
from tailrace.engine.builtin.scheduler import Sequence, Slots, Window, Work
from tailrace.kernels import cpu


class _Part(Protocol):
    """Attention for a run of the step's tokens."""

    size: int

    def attend(self, query: Tensor, store: Tensor, scale: float) -> Tensor: ...


def is_decoding(sequence: Sequence, count: int) -> bool:
    return sequence.prefix is not None and count == 1


class CachedLayout:
    """The step's tokens in a row: first one for each decoding response, then the chunks of prompts (and of responses
    that were evicted)."""

    def __init__(self, work: Work, cache: list[Tensor]) -> None:
        """`cache` holds each layer's keys and values: [slots, 2, kv_heads, d]."""
        self._decoding = [sequence for sequence, count in work if is_decoding(sequence, count)]
        self._chunks = [each for each in work if not is_decoding(*each)]
        self._cache, self._device = cache, cache[0].device
        self._plans: dict[Window, tuple[Tensor, list[_Part]]] = {}
        self.work = [(sequence, 1) for sequence in self._decoding] + self._chunks
        tokens = [token for s, count in self.work for token in s.tokens[s.computed - count : s.computed]]
        self.tokens = torch.tensor(tokens, device=self._device)
        self.positions = torch.tensor([p for s, count in self.work for p in s.latest(count)], device=self._device)
        self.size = len(tokens)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: int, window: Window, scale: float) -> Tensor:
        store = self._cache[layer]
        if window not in self._plans:
            written = torch.from_numpy(np.concatenate([s.slots[window][-count:] for s, count in self.work]))
            self._plans[window] = written.to(self._device), self._parts(window, store)
        written, parts = self._plans[window]
        store.index_copy_(0, written, torch.stack([key, value], dim=1))
        if len(parts) == 1:
            return parts[0].attend(query, store, scale)
        queries = query.split([part.size for part in parts])
        return torch.cat([part.attend(q, store, scale) for part, q in zip(parts, queries, strict=True)])

    def _parts(self, window: Window, store: Tensor) -> list[_Part]:
        if cpu.supports(self._device):
            return [_Compiled(self.work, self.positions, window)]
        chunks = [gathered.Chunk(sequence, count, window, store) for sequence, count in self._chunks]
        if self._decoding and runs_triton(self._device):
            runs, slots = (torch.from_numpy(x).to(self._device) for x in key_runs(self._decoding, window))
            return [Paged(runs, slots, self.positions, window), *chunks]
        return [*(gathered.Decode(each, window, store) for each in gathered.batches(self._decoding, window)), *chunks]


class _Keys:
    """The slots of sequences, end to end."""

    def __init__(self, window: Window) -> None:
        self._window, self._held, self._end = window, list[Slots](), 0

    def add(self, sequence: Sequence) -> tuple[int, int, int]:
        """Returns where its slots start and stop, and the position of the first."""
        self._held.append(slots := sequence.slots[self._window])
        self._end += len(slots)
        return self._end - len(slots), self._end, sequence.latest(len(slots)).start

    def slots(self) -> Slots:
        return np.concatenate(self._held)


class _Compiled:
    """All the step's tokens. The responses to a prompt share one span of its keys."""

    def __init__(self, work: Work, positions: Tensor, window: Window) -> None:
        keys, table, start = _Keys(window), [], 0
        for prompt, group in groupby(work, lambda each: each[0].prefix):
            own = list(group)
            if prompt:
                table.append((start, start + sum(count for _, count in own), *keys.add(prompt)))
            for sequence, count in own:
                table.append((start, start := start + count, *keys.add(sequence)))
        self.size, self._window = start, window
        self._spans = cpu.Spans(torch.tensor(table), torch.from_numpy(keys.slots()), positions)

    def attend(self, query: Tensor, store: Tensor, scale: float) -> Tensor:
        return cpu.attend((query, *store.unbind(1)), self._spans, self._window, scale)[0]


def key_runs(responses: list[Sequence], window: Window) -> tuple[Slots, Slots]:
    """What `Paged` takes: for each response, the runs of the slots that hold its prompt and itself; and the slots."""
    keys = _Keys(window)
    prompts = {
        prompt: keys.add(prompt) for prompt in dict.fromkeys(response.prefix for response in responses) if prompt
    }
    return np.array(
        [(prompts[response.prefix], keys.add(response)) for response in responses if response.prefix]
    ), keys.slots()


class Paged:
    """One token of each of many responses, by the Triton kernel."""

    def __init__(self, runs: Tensor, slots: Tensor, positions: Tensor, window: Window) -> None:
        self.size, self._plan = len(runs), (runs, slots, positions, window)

    def attend(self, query: Tensor, store: Tensor, scale: float) -> Tensor:
        from tailrace.kernels.paged import decode  # Triton is there only if this class is used

        return decode(query, store, *self._plan, scale)
