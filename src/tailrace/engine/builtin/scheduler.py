"""Which tokens the engine computes next, and in which KV slots. No tensors and no model: only counting.

A slot holds one token's keys and values for all the layers that share a window, and each window has a pool of its
own. A prompt is a sequence, and each of its responses is another that has the prompt as its prefix.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Window = int | None
Slots = NDArray[np.int64]

HEADROOM = 16  # free slots for each running response before another sequence starts, so that evictions stay rare


class SlotPool:
    """A stack of free slots. The last freed is the first reused, so memory that is not needed is never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._stack = np.arange(capacity)[::-1].copy()

    def take(self, count: int) -> Slots:
        self.free -= count
        return self._stack[self.free : self.free + count][::-1]

    def give(self, slots: Slots) -> None:
        self._stack[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    prefix: "Sequence | None" = None
    computed: int = 0
    """How many of the tokens have been through the model."""
    slots: dict[Window, Slots] = field(default_factory=dict)
    """For each window, the slots of the latest computed tokens: all of them, or as many as can still be seen."""
    paused: bool = False
    """It is waiting for a reply; or, for a prompt, all its responses are. It keeps its slots until they are needed."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def offset(self) -> int:
        """The position of the first token."""
        return len(self.prefix.tokens) if self.prefix else 0

    def latest(self, count: int) -> range:
        """The positions of the last `count` computed tokens."""
        end = self.offset + self.computed
        return range(end - count, end)


Work = list[tuple[Sequence, int]]
"""Sequences, each with the number of its tokens that are computed in this step."""


def slots_needed(window: Window, prompt_tokens: int, response_tokens: int) -> int:
    """The smallest pool in which one response can finish. Its last token is never computed."""
    if window is None:
        return prompt_tokens + response_tokens - 1
    return max(min(prompt_tokens, window), min(prompt_tokens, window - 1) + min(response_tokens - 1, window))


class Scheduler:
    """First come, first served. When slots run out, the paused sequences and then the youngest give up their own and
    are computed again later, so the oldest can always finish."""

    def __init__(self, capacities: Mapping[Window, int], max_running: int, prefill_tokens: int) -> None:
        self.pools = {window: SlotPool(capacity) for window, capacity in capacities.items()}
        self.sequences: list[Sequence] = []
        """Oldest first; a prompt stands before its responses."""
        self._max_running, self._prefill_tokens = max_running, prefill_tokens

    def schedule(self) -> Work:
        """Choose the next step's tokens and give them slots. They count as computed from here on."""
        work: Work = []
        budget, running = self._prefill_tokens, 0
        for index, sequence in enumerate(self.sequences):
            if running == self._max_running:
                break
            if sequence.paused:
                continue
            running += sequence.prefix is not None
            decoding = sequence.prefix is not None and sequence.pending == 1
            wanted = 1 if decoding else min(sequence.pending, budget)
            if not wanted or (sequence.prefix and sequence.prefix.pending):
                continue
            if not self._make_room(index, headroom=HEADROOM * running if work else 0):
                break
            count = min(wanted, *(pool.free for pool in self.pools.values()))
            for window, pool in self.pools.items():
                held = sequence.slots.get(window, np.empty(0, np.int64))
                sequence.slots[window] = np.concatenate([held, pool.take(count)])
            work.append((sequence, count))
            budget -= 0 if decoding else count
        for sequence, count in work:
            sequence.computed += count
        return work

    def slide(self, work: Work) -> None:
        """After a step, free the slots that have left their window."""
        for sequence, _ in work:
            for window, slots in sequence.slots.items():
                if window is not None and (passed := len(slots) - (window - 1)) > 0:
                    self.pools[window].give(slots[:passed])
                    sequence.slots[window] = slots[passed:]

    def evict(self, sequence: Sequence) -> None:
        for window, slots in sequence.slots.items():
            self.pools[window].give(slots)
        sequence.slots, sequence.computed = {}, 0

    def remove(self, sequence: Sequence) -> None:
        self.evict(sequence)
        self.sequences.remove(sequence)

    def _make_room(self, index: int, headroom: int) -> bool:
        """A sequence under way needs one slot. One that starts needs enough to get through what it has."""
        sequence = self.sequences[index]
        victims = self._victims(index)
        for window, pool in self.pools.items():
            needed = 1 if sequence.computed else min(sequence.pending, window or sequence.pending) + headroom
            while pool.free < needed:
                if (victim := next(victims, None)) is None:
                    return False
                self.evict(victim)
        return True

    def _victims(self, index: int) -> Iterator[Sequence]:
        yield from (sequence for sequence in reversed(self.sequences) if sequence.paused)
        yield from reversed(self.sequences[index + 1 :])
