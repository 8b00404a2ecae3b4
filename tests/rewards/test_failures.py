import pytest

from tailrace.errors import RunError
from tailrace.rewards.failures import Failures
from tailrace.rewards.messages import Reply, Score

SCORED = Reply(Score(0.0))
ERROR = Reply(Score(None, problem="error"), "the traceback")
TIMEOUT = Reply(Score(None, problem="timeout"), "too slow")
DECLINED = Reply(Score(None))


def test_errors_wait_for_the_first_score():
    failures = Failures()
    released = [failures.record(key, reply) for key, reply in enumerate([ERROR, TIMEOUT, DECLINED, SCORED, ERROR])]
    assert released == [[], [(1, TIMEOUT)], [(2, DECLINED)], [(0, ERROR), (3, SCORED)], [(4, ERROR)]]
    failures.settle()


def test_a_part_that_has_declined_works():
    failures = Failures(may_decline=True)
    released = [failures.record(key, reply) for key, reply in enumerate([ERROR, DECLINED, ERROR])]
    assert released == [[], [(0, ERROR), (1, DECLINED)], [(2, ERROR)]]
    failures.settle()


def test_only_a_long_streak_of_a_dispensable_part_is_fatal():
    failures = Failures(dispensable=True)
    for _ in range(255):
        assert failures.record(0, ERROR) == [(0, ERROR)]
        failures.settle()
    with pytest.raises(RunError, match="256 responses in a row"):
        failures.record(0, ERROR)


def test_thirty_two_errors_before_any_score_are_fatal():
    failures = Failures()
    for _ in range(31):
        assert failures.record(0, ERROR) == []
    with pytest.raises(RunError, match="the traceback"):
        failures.record(0, ERROR)


@pytest.mark.parametrize("failure", [ERROR, TIMEOUT])
def test_a_long_streak_is_fatal_and_a_score_ends_it(failure):
    failures = Failures()
    for reply in [SCORED, *[failure] * 255] * 2:
        assert failures.record(0, reply) == [(0, reply)]
    with pytest.raises(RunError, match=f"256 responses in a row. {failure.reason}"):
        failures.record(0, failure)
