import math
import random

from hypothesis import given
from hypothesis import strategies as st

from tailrace.usercode.scheduler import LOAD_DEADLINE_S, Call, Failure, Policy, Scheduler

TIMEOUT_S = 10


class World:
    """Pretend processes that do as each request says: return, hang, freeze the process or crash it.

    Time moves on only while nothing else can happen, or while a process loads, so no healthy call is slow.
    """

    def __init__(self, policy, is_async, rng):
        self.scheduler, self.policy, self.is_async, self.rng = Scheduler(policy), policy, is_async, rng
        self.now, self.load_failures = 0.0, 0
        self.live = {}  # each process's state, and the steps that it can take next
        self.sent, self.outcomes, self.homes = {}, {}, {}

    def advance(self):
        actions = self.scheduler.advance(self.now)
        for process, call in actions.probe:
            self.live[process]["steps"].append(("probe", call))
        for process in actions.kill:
            del self.live[process]
        for process in actions.start:
            self.live[process] = {"frozen": False, "steps": [("load", None)]}
        for process, call in actions.send:
            self.sent.setdefault(call, []).append(process)
            self.live[process]["steps"].append(("begin", call))
            if call.session is None or call.session not in self.homes:
                assert not process.retired
            if call.session is not None:
                assert self.homes.setdefault(call.session, process) is process
        for call, outcome in actions.finish:
            assert call not in self.outcomes
            self.outcomes[call] = outcome
        counted = [process for process in self.live if not (self.policy.replace_at_once and process.retired)]
        assert len(counted) <= self.policy.max_processes
        assert sum(len(process.calls) for process in self.live) <= self.policy.max_calls
        assert all(len(process.calls) <= (self.policy.max_async_calls if self.is_async else 1) for process in self.live)

    def step(self):
        """Returns whether anything was left to happen."""
        self.advance()
        able = [process for process, state in self.live.items() if state["steps"] and not state["frozen"]]
        if able:
            self.take_step(self.rng.choice(able))
        elif self.scheduler.deadline < math.inf:
            self.now = self.scheduler.deadline
        else:
            return False
        return True

    def take_step(self, process):
        state = self.live[process]
        step, call = state["steps"].pop(0)
        if step == "load" and self.load_failures:
            self.load_failures -= 1
            self.scheduler.died(process, "exited")
        elif step == "load":
            self.scheduler.loaded(process, is_async=self.is_async)
        elif step == "probe":
            self.scheduler.answered_probe(process, call.id)
        elif step == "begin":
            if self.is_async:
                self.scheduler.began(process, call.id)
            state["steps"].insert(self.rng.randint(0, len(state["steps"])), (call.request, call))
        elif step == "return":
            self.scheduler.returned(process, call.id, call.id)
        elif step == "freeze":
            state["frozen"] = True
        elif step == "crash":
            self.scheduler.died(process, "exited")


def play(world, scripts):
    """Each script is a list of calls, of which each is submitted some time after the last has its outcome."""
    waiting, latest = [list(script) for script in scripts], {}
    for _ in range(10_000):
        ready = [n for n, calls in enumerate(waiting) if calls and (n not in latest or latest[n] in world.outcomes)]
        if ready and world.rng.random() < 0.5:
            number = world.rng.choice(ready)
            latest[number] = waiting[number].pop(0)
            world.scheduler.submit(latest[number])
        elif not world.step() and not any(waiting):
            break
    calls = [call for script in scripts for call in script]
    assert set(world.outcomes) == set(calls)
    assert not any(process.retired for process in world.live)
    return calls


REQUESTS = st.sampled_from(["return"] * 4 + ["hang", "freeze", "crash"])
SEEDS = st.integers(0, 10**6)
KINDS = {"hang": "timeout", "freeze": "timeout", "crash": "crash"}


@given(st.lists(REQUESTS, max_size=25), st.integers(1, 3), st.integers(2, 6), st.booleans(), SEEDS)
def test_with_reruns_every_call_gets_the_outcome_that_it_would_get_alone(requests, processes, width, is_async, seed):
    policy = Policy("code", TIMEOUT_S, max_processes=processes, max_async_calls=width, rerun=True)
    world = World(policy, is_async, random.Random(seed))
    for call in play(world, [[Call(number, request)] for number, request in enumerate(requests)]):
        outcome = world.outcomes[call]
        assert len(world.sent[call]) <= 2
        if call.request == "return":
            assert outcome == call.id
        else:
            assert (outcome.kind, outcome.at_fault) == (KINDS[call.request], True)


@given(st.lists(st.lists(REQUESTS, min_size=1, max_size=4), max_size=8), st.integers(1, 6), st.integers(0, 2), SEEDS)
def test_sessions_stay_in_place_nothing_runs_twice_and_no_bystander_is_blamed(episodes, most, load_failures, seed):
    world = World(Policy("code", TIMEOUT_S, max_calls=most, replace_at_once=True), True, random.Random(seed))
    world.load_failures = load_failures
    scripts = [
        [
            Call(10 * session + turn, request, session if len(requests) > 1 else None, turn == len(requests) - 1 > 0)
            for turn, request in enumerate(requests)
        ]
        for session, requests in enumerate(episodes)
    ]
    healthy = not load_failures and not any({"freeze", "crash"} & set(requests) for requests in episodes)
    for call in play(world, scripts):
        outcome = world.outcomes[call]
        assert len(world.sent.get(call, [])) <= 1
        if call.request == "return":
            assert outcome == call.id or not (healthy or outcome.at_fault)
        elif healthy:
            assert outcome == Failure("timeout", at_fault=True, had_begun=True)
    assert world.scheduler.drain() == []


def started(*calls, **policy):
    scheduler = Scheduler(Policy("code", TIMEOUT_S, **policy))
    for call in calls:
        scheduler.submit(call)
    (process,) = scheduler.advance(0).start
    scheduler.loaded(process, is_async=True)
    return scheduler, process


def test_loading_queueing_and_a_pause_do_not_count():
    scheduler, process = started(Call(0, "a"), Call(1, "b"), max_calls=1)
    scheduler.advance(200)
    assert scheduler.deadline == 210
    scheduler.set_paused(process, 204, paused=True)
    assert not scheduler.advance(304).probe
    scheduler.set_paused(process, 304, paused=False)
    assert scheduler.deadline == 310
    scheduler.returned(process, 0, None)
    scheduler.advance(309)
    assert scheduler.deadline == 319


def test_a_pause_has_the_deadline_of_loading():
    scheduler, process = started(call := Call(0, "a"))
    scheduler.advance(0)
    scheduler.began(process, 0)
    scheduler.set_paused(process, 1, paused=True)
    actions = scheduler.advance(1 + LOAD_DEADLINE_S)
    assert (actions.kill, actions.finish) == ([process], [(call, Failure("timeout", at_fault=True, had_begun=True))])


def test_a_process_that_thaws_keeps_its_sessions():
    scheduler, process = started(Call(0, "open", session=7), hog := Call(1, "hog"))
    scheduler.advance(0)
    scheduler.returned(process, 0, None)
    scheduler.began(process, 1)
    scheduler.advance(TIMEOUT_S)
    actions = scheduler.advance(TIMEOUT_S + 1)
    assert (actions.kill, actions.finish) == ([], [(hog, Failure("timeout", at_fault=True, had_begun=True))])
    scheduler.submit(last := Call(2, "close", session=7, ends_session=True))
    assert scheduler.advance(20).send == [(process, last)]
    scheduler.returned(process, 2, None)
    assert scheduler.advance(21).kill == [process]


def test_a_call_with_no_request_only_waits_for_the_code_to_load():
    scheduler, _ = started(call := Call(0, None))
    actions = scheduler.advance(0)
    assert (actions.send, actions.finish) == ([], [(call, None)])


def test_a_call_that_waited_behind_a_freeze_is_not_blamed_when_the_process_thaws():
    scheduler, process = started(late := Call(0, "step"))
    scheduler.advance(0)
    scheduler.advance(TIMEOUT_S)
    scheduler.began(process, 0)
    scheduler.answered_probe(process, 0)
    assert scheduler.advance(TIMEOUT_S + 0.5).finish == [(late, Failure("timeout"))]
