import itertools

import pytest

from tailrace.trainer.objective import Scope
from tailrace.trainer.parts import Part
from tailrace.trainer.splitting import split
from tests.trainer.common import make_tree, random_tree


def tokens(group, segments):
    """Every token on the way to these segments, less the last of each leaf."""
    needed = {index for segment in segments for index in group.path(segment)}
    leaves = needed - {group.segments[index].parent for index in needed}
    return sum(len(group.segments[index].tokens) for index in needed) - len(leaves)


@pytest.mark.parametrize("scope", list(Scope))
def test_the_pieces_train_each_token_once_within_the_budget_and_keep_their_scope_whole(scope):
    for seed, budget in itertools.product(range(60), [1, 10, 20]):
        whole = Part.whole(group := random_tree(seed))
        pieces = split(whole, budget, scope)
        units = {
            Scope.TOKEN: [[segment] for segment in whole.segments],
            Scope.RESPONSE: [own for own in group.loss_segments() if own],
            Scope.GROUP: [whole.segments],
        }[scope]
        rows = [piece.rows.tolist() for piece in pieces]
        assert sorted(itertools.chain(*rows)) == list(range(sum(group.loss_lengths())))
        assert all(any(set(unit) <= set(piece.segments) for piece in pieces) for unit in units)
        for piece in pieces:
            assert piece.segments == [segment for segment in whole.segments if segment in piece.segments]
            assert piece.tokens == tokens(group, piece.segments) <= max(budget, *(tokens(group, u) for u in units))


def test_no_other_cuts_between_the_leaves_repeat_less():
    for seed, budget in itertools.product(range(60), [15, 20, 25]):
        whole = Part.whole(group := random_tree(seed))
        inner = {index for segment in whole.segments for index in group.path(segment)[:-1]}
        leaves = sorted(set(whole.segments) - inner, key=group.path)
        limit, totals = max(budget, *(tokens(group, [leaf]) for leaf in leaves)), []
        for count in range(len(leaves)):
            for cuts in itertools.combinations(range(1, len(leaves)), count):
                sizes = [tokens(group, leaves[start:stop]) for start, stop in itertools.pairwise([0, *cuts, None])]
                if max(sizes) <= limit:
                    totals.append(sum(sizes))
        assert sum(piece.tokens for piece in split(whole, budget, Scope.TOKEN)) == min(totals)


def test_a_cut_goes_near_the_root_and_parts_a_response_only_under_token_scope():
    shapes = [(2, None, None), (10, 0, 0), (6, 1, 0), (6, 1, 0), (10, 0, 0), (6, 4, 0), (6, 4, 0)]
    whole = Part.whole(make_tree(shapes, [1.0]))
    assert [piece.segments for piece in split(whole, 40, Scope.TOKEN)] == [[1, 2, 3], [4, 5, 6]]
    assert [piece.segments for piece in split(whole, 40, Scope.RESPONSE)] == [whole.segments]


def test_a_trunk_that_is_over_the_budget_is_not_repeated_for_each_twig():
    """As when a template strips thoughts: each of 20 calls hangs from a transcript that goes on without it."""
    shapes = []
    for call in range(20):
        shapes += [(100, 2 * call - 2 if call else None, None), (11, 2 * call, 0)]
    pieces = split(Part.whole(make_tree(shapes, [1.0])), 500, Scope.TOKEN)
    assert len(pieces) <= 3 and max(piece.tokens for piece in pieces) == 2010
