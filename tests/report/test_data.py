from collections import Counter
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.observe.timeline import Change
from tailrace.report import lanes as lanes_module
from tailrace.report.comparison import Comparison, compare_validations
from tailrace.report.lanes import lanes
from tests.report import logs


def test_a_post_is_dead_until_its_replacement_works_and_empty_once_it_has_ended():
    story = [
        (0, "starting"),
        (1, "idle"),
        (3, "ended"),
        (3, "dead"),
        (3.5, "starting"),
        (5, "generating"),
        (8, "ended"),
    ]
    (lane,) = lanes([Change(time, "rollout", 1, state, "why") for time, state in story], 10)
    assert lane.spans == [("starting", 0, 1), ("idle", 1, 3), ("dead", 3, 3.5), ("dead", 3.5, 5), ("generating", 5, 8)]
    assert (lane.worker, lane.deaths, lane.shares["dead"], lane.exact) == ("rollout 1", [(3, "why")], 0.25, True)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["idle", "training", "ended"]), st.integers(0, 900)), min_size=60))
def test_pooling_keeps_the_time_of_every_state(story):
    *times, end = accumulate((length / 10 for _, length in story), initial=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes_module, "MOST_SPANS", 24)
        (lane,) = lanes([Change(time, "trainer", 0, state) for time, (state, _) in zip(times, story, strict=True)], end)
    lengths = Counter()
    for state, start, stop in lane.spans:
        lengths[state] += stop - start
    assert len(lane.spans) <= 24
    for state in ("idle", "training"):
        assert lengths[state] == pytest.approx(sum(length / 10 for own, length in story if own == state), abs=0.03)
    assert all(a[2] <= b[1] + 0.002 for a, b in pairwise(sorted(lane.spans, key=lambda span: span[1])))


def test_a_run_with_no_reward_is_not_said_to_solve_nothing(tmp_path):
    runs = [logs.write(tmp_path / name, []) for name in ("rewarded", "distilled")]
    for run, reward in zip(runs, (1.0, None), strict=True):
        run.write_samples("val", 3, [logs.sample(reward=reward)])
    assert compare_validations(runs) == Comparison(steps=[3, None], shared=[[1, 0], [0, 0]], disputed=[])
