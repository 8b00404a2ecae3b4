import random

from hypothesis import given
from hypothesis import strategies as st

from tailrace.run.admission import Admission
from tailrace.run.fleet.cores import share_cores


def fill(admission, first):
    groups = list(range(first, first + admission.room()))
    for group in groups:
        admission.admit(group)
    return groups


@given(
    st.integers(1, 4), st.integers(0, 3), st.integers(1, 4), st.integers(1, 60), st.booleans(), st.integers(0, 10**6)
)
def test_in_any_order_of_events_no_group_is_trained_late_or_lost(size, staleness, every, prompts, drop_slow, seed):
    rng, every = random.Random(seed), min(every, staleness + 1)
    admission = Admission(size, staleness, step=0, last_step=None, drop_slow=drop_slow)
    waiting, running, began, outcomes, sizes, training = list(range(prompts)), [], {}, [], [], False
    for _ in range(20_000):
        event = rng.choice(["admit", "finish", "step"])
        if event == "admit":
            for _ in range(min(admission.room(), len(waiting))):
                running.append(waiting.pop())
                admission.admit(running[-1])
                began[running[-1]] = admission.version
        elif event == "finish" and running:
            group = running.pop(rng.choice([-1, -1, rng.randrange(len(running))]))  # the oldest tend to be slowest
            if rng.random() < 0.2:
                admission.discard(group)
                outcomes.append(group)
            else:
                began[group] = rng.randint(began[group], admission.version)
                admission.finish(group, began[group])
        elif event == "step" and training:
            training = False
            if admission.step % every == 0:
                admission.version = admission.step
        elif event == "step":
            stale = admission.expire()
            assert drop_slow or not stale
            groups = admission.take_step(more_prompts=bool(waiting))
            assert all(admission.step - 1 - began[group] <= staleness for group in groups)
            outcomes += stale + groups
            sizes += [len(groups)] * (training := bool(groups))
        assert admission.unfinished + admission.ready <= (staleness + 1) * size
        if len(outcomes) == prompts:
            break
    assert sorted(outcomes) == list(range(prompts))
    assert sizes[:-1] == [size] * (len(sizes) - 1)


def test_synchronous_steps_stay_full_when_every_second_group_is_filtered():
    admission, admitted, steps = Admission(2, 0, step=0, last_step=3), 0, []
    while admission.step < 3:
        groups = fill(admission, admitted)
        admitted += len(groups)
        for group in groups:
            assert admission.room() == 0
            admission.discard(group) if group % 2 else admission.finish(group, admission.version)
        if step := admission.take_step(more_prompts=True):
            steps.append(step)
            assert admission.room() == 0
            admission.version = admission.step
    assert steps == [[0, 2], [4, 6], [8, 10]]


def slow_group_at_its_deadline(**options):
    admission = Admission(2, 1, step=0, last_step=None, **options)
    for group in fill(admission, 0)[1:]:
        admission.finish(group, 0)
    assert admission.take_step(more_prompts=True) == [1, 2]
    admission.version = 1
    for group in fill(admission, 4):
        admission.finish(group, 1)
    return admission


def test_a_slow_group_is_waited_for():
    admission = slow_group_at_its_deadline()
    assert admission.take_step(more_prompts=True) == []
    admission.finish(0, 0)
    assert admission.take_step(more_prompts=True) == [0, 3]


def test_a_slow_group_can_be_dropped_instead():
    admission = slow_group_at_its_deadline(drop_slow=True)
    assert admission.take_step(more_prompts=True) == [3, 4]
    admission.finish(0, 0)
    assert admission.take_step(more_prompts=True) == []
    assert admission.expire() == [0]


def test_a_resumed_run_admits_no_more_than_a_new_one():
    admission = Admission(4, 1, step=50, last_step=100)
    groups = fill(admission, 0)
    assert (len(groups), admission.room(), admission.version) == (8, 0, 50)
    for group in groups:
        admission.finish(group, 50)
    assert (admission.take_step(more_prompts=True), admission.step) == ([0, 1, 2, 3], 51)


def test_nothing_is_admitted_beyond_the_last_step():
    assert Admission(4, 3, step=9, last_step=10).room() == 4


def test_cores_go_to_the_busy():
    assert share_cores(2, [True, False]) == [2, 1]
    assert share_cores(2, [True, True, True]) == [1, 1, 1]
    assert share_cores(7, [True, False, True]) == [4, 2, 3]
    assert share_cores(8, [False, False]) == [8, 8]
