"""Which rows of a pass follow which: all that a recurrent layer needs to know of a tree, or of a decode step.

rows   p p p a a b b b      table   start  stop  source  target      A prompt p starts from zeros and leaves state 0.
                                    0      3     -1      0           The responses a and b both start from that.
                                    3      5     0       1
                                    5      8     0       2
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

_Plan = TypeVar("_Plan")


class Link(NamedTuple):
    """A run of rows, which begins from state number `source` (-1 is zeros) and leaves state number `target`."""

    start: int
    stop: int
    source: int
    target: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Chains:
    """One is made for each pass, and keeps the plans that all its layers share."""

    def __init__(self, table: Tensor) -> None:
        """table: [R, 4] int64 on the CPU, a `Link` in each line. Together they cover each row once.

        The result is that of taking the runs one by one, in this order. A source may be its own run's target.
        """
        self.table = table
        self.links = [Link(*line) for line in table.tolist()]
        self.rows = sum(link.length for link in self.links)
        self.slots = 1 + max(max(link.source, link.target) for link in self.links)
        """The least number of states that a store needs."""
        assert all(
            0 <= start < stop <= self.rows and source >= -1 and target >= 0
            for start, stop, source, target in self.links
        )
        self._plans: dict[Hashable, Any] = {}

    @cached_property
    def waves(self) -> list[list[Link]]:
        """The runs, in sets that come one after another. No run of a set touches a state that another of it writes."""
        waves: list[list[Link]] = []
        readable: dict[int, int] = defaultdict(int)  # for each state, the first wave that may read it
        writable: dict[int, int] = defaultdict(int)
        for link in self.links:
            wave = max(readable[link.source], writable[link.target])
            if wave == len(waves):
                waves.append([])
            waves[wave].append(link)
            writable[link.source] = max(writable[link.source], wave + 1)
            readable[link.target] = writable[link.target] = wave + 1
        return waves

    def plan(self, make: Callable[..., _Plan], *arguments: Hashable) -> _Plan:
        """Return `make(self, *arguments)`, which is computed only once."""
        if (make, arguments) not in self._plans:
            self._plans[make, arguments] = make(self, *arguments)
        plan: _Plan = self._plans[make, arguments]
        return plan
