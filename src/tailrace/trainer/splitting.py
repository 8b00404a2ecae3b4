"""Splitting a tree that is over a budget, so that as few tokens as possible are computed twice.

Each piece computes the ancestors of its segments again. So a cut between two leaves that are neighbours in depth-first
order costs the tokens that they share, and the best cuts are those near the root:

    0 ─┬─ 1 ─┬─ 2        With room for three leaves, {2, 3} and {5, 6} repeat segment 0 alone, where {2, 3, 5} and {6}
       │     └─ 3        would repeat 4 as well. Every loss segment is trained by exactly one piece, and is mere
       └─ 4 ─┬─ 5        context in any other.
             └─ 6
"""

from collections.abc import Sequence
from itertools import pairwise

from tailrace.group import Group
from tailrace.trainer.objective import Scope
from tailrace.trainer.parts import Part, Subtree


def split(part: Part, budget: int, scope: Scope) -> list[Part]:
    """Return pieces that train the part's segments between them, and that keep each scope whole.

    If something that cannot be split is over the budget, the others may be as large as it is. That takes no more memory
    at the peak, and spares a long trunk from being computed again for each of its twigs.
    """
    if scope is Scope.GROUP or part.tokens <= budget:
        return [part]
    units = _units(part, scope)
    budget = max(budget, *(Part(part.group, unit).tokens for unit in units))
    return _pieces(part, units, _cheapest_cuts(part.group, units, budget))


def split_fully(part: Part, scope: Scope) -> list[Part]:
    """Return the smallest pieces that keep each scope whole."""
    if scope is Scope.GROUP:
        return [part]
    units = _units(part, scope)
    return _pieces(part, units, range(len(units) + 1))


def _pieces(part: Part, units: Sequence[Sequence[int]], cuts: Sequence[int]) -> list[Part]:
    place = {segment: index for index, segment in enumerate(part.segments)}
    pieces = []
    for start, stop in pairwise(cuts):
        segments = [segment for unit in units[start:stop] for segment in unit]
        pieces.append(Part(part.group, sorted(segments, key=place.__getitem__)))
    return pieces


def _units(part: Part, scope: Scope) -> list[list[int]]:
    """Return the sets of loss segments that stay together, in depth-first order.

    Under token scope each is a leaf, with those of its ancestors that no earlier leaf has.
    """
    order = _depth_first(part)
    if scope is Scope.RESPONSE:
        place = {segment: index for index, segment in enumerate(order)}
        return sorted(part.by_response, key=lambda own: min(place[segment] for segment in own))
    trained = set(part.segments)
    units: list[list[int]] = [[]]
    for segment in order:
        if segment in trained:
            units[-1].append(segment)
        if segment not in part.subtree.parents:
            units.append([])
    return units[:-1]


def _depth_first(part: Part) -> list[int]:
    """Return all the segments that the part computes, each followed by its descendants."""
    children: dict[int | None, list[int]] = {}
    for segment in sorted(part.subtree.segments, reverse=True):
        children.setdefault(part.group.segments[segment].parent, []).append(segment)
    order = []
    waiting = children[None]
    while waiting:
        order.append(waiting.pop())
        waiting += children.get(order[-1], [])
    return order


def _cheapest_cuts(group: Group, units: Sequence[Sequence[int]], budget: int) -> list[int]:
    """Return the bounds of consecutive pieces within the budget whose tokens are fewest in all.

    By dynamic programming: cost[i] = the least over j of tokens(units[i:j]) + cost[j]. A tie goes to the longer piece.
    """
    cost = {len(units): 0}
    best_stop = {}
    for start in reversed(range(len(units))):
        piece = Subtree(group)
        for stop in range(start + 1, len(units) + 1):
            piece.add(units[stop - 1])
            if piece.tokens > budget:
                break
            if start not in cost or piece.tokens + cost[stop] <= cost[start]:
                cost[start] = piece.tokens + cost[stop]
                best_stop[start] = stop
    cuts = [0]
    while cuts[-1] < len(units):
        cuts.append(best_stop[cuts[-1]])
    return cuts
