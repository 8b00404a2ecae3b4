"""The division of a step's groups among updates, trainers and micro-batches. None of it splits a scope."""

from collections.abc import Iterable, Sequence

from tailrace.group import Group
from tailrace.trainer.objective import Scope
from tailrace.trainer.parts import Part
from tailrace.trainer.splitting import split


def mini_batches(groups: Sequence[Group], count: int) -> list[Sequence[Group]]:
    """Divide whole groups in order, and as equally as can be. A run's last step may be too short for `count`."""
    count = min(count, len(groups))
    return [groups[index * len(groups) // count : (index + 1) * len(groups) // count] for index in range(count)]


def balance(parts: Sequence[Part], ranks: Sequence[int], scope: Scope) -> dict[int, list[Part]]:
    """Give each rank about as many tokens: the largest part goes to the rank that has the fewest.

    A part is split only if it is more than a rank's share by itself.
    """
    share = -(-sum(part.tokens for part in parts) // len(ranks))
    given: dict[int, list[Part]] = {rank: [] for rank in ranks}
    tokens = dict.fromkeys(ranks, 0)
    for part in _largest_first(parts, share, scope):
        rank = min(ranks, key=tokens.__getitem__)
        given[rank].append(part)
        tokens[rank] += part.tokens
    return given


def micro_batches(parts: Iterable[Part], budget: int, scope: Scope) -> list[list[Part]]:
    """Pack by first fit, largest first. A part is split only if it is over the budget by itself.

    What cannot be split, such as one long path, exceeds the budget.
    """
    batches: list[list[Part]] = []
    sizes: list[int] = []
    for part in _largest_first(parts, budget, scope):
        index = next((index for index, size in enumerate(sizes) if size + part.tokens <= budget), len(sizes))
        if index == len(sizes):
            batches.append([])
            sizes.append(0)
        batches[index].append(part)
        sizes[index] += part.tokens
    return batches


def _largest_first(parts: Iterable[Part], budget: int, scope: Scope) -> list[Part]:
    return sorted((piece for part in parts for piece in split(part, budget, scope)), key=lambda piece: -piece.tokens)
