"""Prefixes that the roots of different groups share, such as a system prompt. A micro-batch computes each once.

roots    s s s a a        s s s ─┬─ a a
         s s s b                 └─ b
         t t              t t
"""

from bisect import bisect, insort
from collections.abc import Iterable, Sequence
from os.path import commonprefix

import torch

from tailrace.group import Segment

Root = tuple[int, ...]

LEAST_SHARED = 8  # tokens. A fork costs attention more than a few rows do.


class SharedRoots:
    """It counts the tokens that `merged` saves, as a batch grows."""

    def __init__(self) -> None:
        self._sorted: list[Root] = []

    def saving(self, root: Root) -> int:
        """Return how many of its tokens the batch has already."""
        place = bisect(self._sorted, root)
        return max((_shared(root, other) for other in self._sorted[max(0, place - 1) : place + 1]), default=0)

    def add(self, root: Root) -> None:
        insort(self._sorted, root)


def merged(roots: Iterable[Root]) -> tuple[list[Segment], dict[Root, int]]:
    """Return a forest that spells all the roots, and the segment in which each ends."""
    forest: list[Segment] = []
    ends: dict[Root, int] = {}
    waiting: list[tuple[Sequence[Root], int, int | None]] = [(run, 0, None) for run in _alike(sorted(set(roots)), 0)]
    while waiting:
        run, start, parent = waiting.pop()
        stop = len(run[0]) if len(run) == 1 else _shared(run[0], run[-1])
        index = len(forest)
        forest.append(Segment(torch.tensor(run[0][start:stop], dtype=torch.int32), parent))
        if len(run[0]) == stop:
            ends[run[0]] = index
            run = run[1:]
        waiting += [(branch, stop, index) for branch in _alike(run, stop)]
    return forest, ends


def _alike(roots: Sequence[Root], depth: int) -> list[list[Root]]:
    """Divide sorted roots into the runs that share more than `depth` tokens."""
    runs: list[list[Root]] = []
    for root in roots:
        if runs and _shared(runs[-1][-1], root) > depth:
            runs[-1].append(root)
        else:
            runs.append([root])
    return runs


def _shared(one: Root, other: Root) -> int:
    count = len(commonprefix([one, other]))  # noqa: RUF071
    return count if count >= LEAST_SHARED or one == other else 0
