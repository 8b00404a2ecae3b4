"""Which of a step's tokens read which nodes of the prefix tree, so that a shared node is read once for all of them."""

from collections.abc import Iterator
from itertools import groupby

from tailrace.engine.builtin.prefixes import Node
from tailrace.engine.builtin.scheduler import Work

Span = tuple[range, list[Node]]
"""Neighbouring tokens of a step, and a stretch of the ancestors that they all have."""


def shared_spans(work: Work, least_tokens: int = 1) -> list[list[Span]]:
    """Return the spans in levels, from the top of the tree. A token is in at most one span of each level.

    A node with fewer than `least_tokens` is joined to what is below it, which makes for fewer levels. This walks up
    the tree once for each run of siblings, such as a group's responses, and not for each token.
    """
    levels: list[list[Span]] = []
    start = 0
    for parent, siblings in groupby(work, lambda each: each[0].parent):
        stop = start + sum(count for _, count in siblings)
        for depth, nodes in enumerate(_stretches(parent, least_tokens) if parent else ()):
            if depth == len(levels):
                levels.append([])
            spans = levels[depth]
            if spans and spans[-1][1] == nodes and spans[-1][0].stop == start:
                spans[-1] = range(spans[-1][0].start, stop), nodes
            else:
                spans.append((range(start, stop), nodes))
        start = stop
    return levels


def _stretches(last: Node, least_tokens: int) -> Iterator[list[Node]]:
    """Cut the path to a node into stretches, of which all but the last have at least so many tokens."""
    nodes: list[Node] = []
    for node in last.path():
        nodes.append(node)
        if node is last or node.offset + len(node.tokens) - nodes[0].offset >= least_tokens:
            yield nodes
            nodes = []
