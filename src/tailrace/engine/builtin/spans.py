"""Which of a step's tokens read which nodes of the prefix tree, so that a shared node is read once for all of them."""

from itertools import groupby

from tailrace.engine.builtin.prefixes import Node
from tailrace.engine.builtin.scheduler import Work

Span = tuple[range, Node]
"""Neighbouring tokens of a step, and a node that is an ancestor of each."""


def shared_spans(work: Work) -> list[list[Span]]:
    """Return the spans at each depth of the tree, from the top. A token is in at most one span of each depth.

    It walks up once for each run of siblings, such as a group's responses, and not for each token.
    """
    levels: list[list[Span]] = []
    start = 0
    for parent, siblings in groupby(work, lambda each: each[0].parent):
        stop = start + sum(count for _, count in siblings)
        for depth, node in enumerate(parent.path() if parent else ()):
            if depth == len(levels):
                levels.append([])
            spans = levels[depth]
            if spans and spans[-1][1] is node and spans[-1][0].stop == start:
                spans[-1] = range(spans[-1][0].start, stop), node
            else:
                spans.append((range(start, stop), node))
        start = stop
    return levels
