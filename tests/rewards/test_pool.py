import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tailrace.errors import RunError
from tailrace.rewards import Case, Score, ScoringPool
from tailrace.usercode.scheduler import Scheduler
from tests.clock import Clock

ERROR = Score(None, {}, "error")
TIMEOUT, CRASH = Score(None, {}, "timeout", brought_down=True), Score(None, {}, "error", brought_down=True)


def case(answer, **extra_info):
    return Case("default", str(answer), "18", extra_info)


def scored(value):
    return Score(value, {"acc": value}, None)


def run(function, answers, kwargs=None, processes=1, timeout_s=60):
    with ScoringPool(function, kwargs or {}, processes=processes, timeout_s=timeout_s) as pool:
        return [future.result(60) for future in [pool.submit(case(answer)) for answer in answers]]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def time_out_each_freeze(function, answers, clock, marks):
    with ScoringPool(function, {}, processes=1, timeout_s=100) as pool:
        futures = [pool.submit(case(answer, marks=str(marks))) for answer in answers]

        def done():
            for mark in marks.glob("frozen-*"):
                mark.unlink()
                clock.outlast_a_freeze(pool, 100)
            return all(future.done() for future in futures)

        wait_until(done)
        return [future.result() for future in futures]


@pytest.fixture(params=["sync", "async"])
def moody(request):
    """A function that does as the answer says. It is local, so it travels by value."""

    def function(solution_str, extra_info):
        match solution_str:
            case "raise":
                raise KeyError("no such key")
            case "exit":
                sys.exit(1)
            case "crash":
                os._exit(7)
            case "freeze":
                (Path(extra_info["marks"]) / f"frozen-{os.getpid()}").touch()
                ctypes.PyDLL(None).sleep(600)  # keeps the GIL
        return None if solution_str == "none" else float(solution_str)

    async def coroutine(solution_str, extra_info):
        await asyncio.sleep(0)
        return function(solution_str, extra_info)

    return function if request.param == "sync" else coroutine


def test_built_ins_score_for_many_threads():
    with ScoringPool(None, {}, processes=2, timeout_s=60) as pool, ThreadPoolExecutor(4) as threads:
        scores = list(threads.map(lambda n: pool.submit(case(f"It is {n % 20}.")).result(60), range(400)))
    assert scores == [scored(float(n % 20 == 18)) for n in range(400)]


def test_a_file_imports_its_siblings_and_may_print(tmp_path, capfd):
    (tmp_path / "sibling.py").write_text("BASE = 10")
    (tmp_path / "math.py").write_text(
        "import math, sibling\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info, bonus):\n"
        "    print('scoring')\n"
        "    return {'score': sibling.BASE + math.sqrt(int(solution_str)) + bonus, 'pred': solution_str}"
    )
    assert run(str(tmp_path / "math.py"), [9], {"bonus": 0.5}) == [Score(13.5, {"score": 13.5}, notes={"pred": "9"})]
    assert capfd.readouterr() == ("", "scoring\n")


def test_a_sync_function_may_use_signals_and_its_own_event_loop():
    def function(solution_str):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(600)
        except KeyboardInterrupt:
            return asyncio.run(asyncio.sleep(0, 1.0))

    assert run(function, [18]) == [scored(1)]


def test_a_lambda_may_return_a_coroutine():
    assert run(lambda solution_str: asyncio.sleep(0, int(solution_str)), [1, 2]) == [scored(1), scored(2)]


def test_processes_are_light_and_start_only_when_needed():
    def function():
        return {
            "score": os.getpid(),
            "heavy": any(name in sys.modules for name in ("torch", "transformers", "numpy", "sympy")),
        }

    before = set(psutil.Process().children())
    with ScoringPool(function, {}, processes=4, timeout_s=60) as pool:
        assert set(psutil.Process().children()) <= before
        scores = [pool.submit(case(n)).result(60) for n in range(3)]
        (keeper,) = set(psutil.Process().children()) - before
        (process,) = keeper.children()
    assert [score.extras for score in scores] == [{"score": process.pid, "heavy": 0}] * 3


def test_sync_functions_run_side_by_side(tmp_path):
    def meet(solution_str):
        (tmp_path / solution_str).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return os.getpid()

    assert len({score.value for score in run(meet, range(6), processes=2)}) == 2


def test_async_functions_share_a_process():
    class Meeting:
        arrived = 0

        async def __call__(self):
            self.arrived += 1
            while self.arrived < 50:
                await asyncio.sleep(0.01)
            return self.arrived

    assert run(Meeting(), range(50)) == [scored(50)] * 50


def test_importing_and_queueing_do_not_count_against_the_time_limit(tmp_path, clock):
    (tmp_path / "slow.py").write_text(
        "import pathlib, time\n"
        "def f(solution_str):\n"
        "    gate = pathlib.Path(__file__).with_name(solution_str)\n"
        "    gate.touch()\n"
        "    while gate.exists(): time.sleep(0.01)\n"
        "    return 1\n"
        "f('import')"
    )
    with ScoringPool(f"{tmp_path}/slow.py:f", {}, processes=1, timeout_s=10) as pool:
        futures = [pool.submit(case(n)) for n in range(3)]
        for name, seconds in [("import", 100), ("0", 9), ("1", 9), ("2", 9)]:
            wait_until((tmp_path / name).exists)
            clock.advance(pool, seconds)
            (tmp_path / name).unlink()
        assert [future.result(60) for future in futures] == [scored(1)] * 3


def test_starting_the_algebra_does_not_count_against_the_time_limit(clock, monkeypatch):
    set_paused, stops = Scheduler.set_paused, []

    def with_a_slow_start(scheduler, process, now, paused):
        set_paused(scheduler, process, now, paused=paused)
        stops.append(paused)
        clock.now += 200 if paused else 0

    monkeypatch.setattr(Scheduler, "set_paused", with_a_slow_start)
    assert run("boxed", [r"\boxed{17}"]) == [scored(0)]
    assert stops == []
    assert run("boxed", [r"\boxed{\sqrt{324}}", r"\boxed{\sqrt{325}}"]) == [scored(1), scored(0)]
    assert stops == [True, False]


def test_an_answer_that_defeats_the_algebra_is_wrong_and_not_missing(clock):
    assert run("boxed", [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{18}"], timeout_s=0.2) == [scored(0), scored(1)]

    def limit():
        from tailrace.rewards.algebra import checker

        return checker.time_limit_s

    assert run(limit, [1], timeout_s=0.2) == [scored(0.1)]


def test_a_frozen_case_times_out_and_no_other(moody, clock, tmp_path):
    assert time_out_each_freeze(moody, [1, "freeze", 2], clock, tmp_path) == [scored(1), TIMEOUT, scored(2)]


def test_a_frozen_process_that_reads_no_more_cannot_block_the_pool(clock, tmp_path):
    async def function(solution_str, extra_info):
        if solution_str == "freeze":
            (Path(extra_info["marks"]) / f"frozen-{os.getpid()}").touch()
            ctypes.PyDLL(None).sleep(600)
        return len(solution_str)

    scores = time_out_each_freeze(function, ["freeze", *["x" * 10**6] * 3], clock, tmp_path)
    assert scores == [TIMEOUT, *[scored(10**6)] * 3]


def test_waiting_cases_time_out_together_and_their_process_is_replaced(clock):
    waiting = []

    async def function(solution_str):
        if solution_str == "wait":
            waiting.append(solution_str)
            await asyncio.Future()
        while solution_str == "last" and len(waiting) < 60:
            await asyncio.sleep(0.01)
        return os.getpid()

    with ScoringPool(function, {}, processes=1, timeout_s=600) as pool:
        *slow, quick = [pool.submit(case(answer)) for answer in ["wait"] * 60 + ["last"]]
        quick.result(60)
        clock.advance(pool, 600)
        assert [future.result(60) for future in slow] == [TIMEOUT] * 60
        assert has_ended(int(quick.result().value))
        assert pool.submit(case("next")).result(60).value not in (None, quick.result().value)


def test_an_overdue_async_case_is_cancelled_and_the_others_finish_in_its_process(clock, tmp_path):
    async def function(solution_str):
        (tmp_path / solution_str).touch()
        try:
            while not (tmp_path / "cancelled").exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            (tmp_path / "cancelled").write_text(str(os.getpid()))
            raise
        return os.getpid()

    with ScoringPool(function, {}, processes=1, timeout_s=100) as pool:
        futures = []
        for name in ("first", "second"):
            futures.append(pool.submit(case(name)))
            wait_until((tmp_path / name).exists)
            clock.advance(pool, 60)
        assert [future.result(60) for future in futures] == [TIMEOUT, scored(int((tmp_path / "cancelled").read_text()))]


def test_a_process_that_cannot_be_started_fails_every_case(monkeypatch):
    def refuse(_):
        raise OSError("too many open files")

    monkeypatch.setattr("tailrace.usercode.pool.Child", refuse)
    with ScoringPool(None, {}, processes=1, timeout_s=60) as pool:
        assert [str(pool.submit(case(n)).exception(60)) for n in range(2)] == ["too many open files"] * 2


def test_occasional_failures_are_missing_scores_with_one_warning(moody, caplog):
    with ScoringPool(moody, {}, processes=1, timeout_s=60) as pool:
        first = [pool.submit(case(answer)) for answer in ["raise", 1]]
        scores = [future.result(60) for future in first]
        scores += [pool.submit(case(answer)).result(60) for answer in ["nan", "crash", "exit", 2, "none"]]
    assert scores == [ERROR, scored(1), ERROR, CRASH, CRASH, scored(2), Score(None, {}, None)]
    assert len(caplog.records) == 2
    assert "KeyError: 'no such key'" in caplog.text
    assert "It returned None" in caplog.text


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (["raise"], r"(?s)Traceback.*in function.*KeyError: 'no such key'"),
        (["raise"] * 500, "KeyError"),
        (["nan"], "got nan"),
        (["crash"], "exited with status 7"),
    ],
)
def test_a_function_that_always_fails_stops_the_run(moody, answers, message):
    with ScoringPool(moody, {}, processes=1, timeout_s=60) as pool:
        for future in [pool.submit(case(answer)) for answer in answers]:
            with pytest.raises(RunError, match=message):
                future.result(60)
        assert isinstance(pool.submit(case(1)).exception(60), RunError)


def test_a_function_that_cannot_be_loaded_stops_the_run():
    with pytest.raises(RunError, match=r"reward\.function: there is no file"):
        run("absent.py", [1])


def test_a_cancelled_case_does_not_disturb_the_others(moody):
    with ScoringPool(moody, {}, processes=1, timeout_s=60) as pool:
        futures = [pool.submit(case(n)) for n in range(3)]
        futures[1].cancel()
        assert [futures[0].result(60), futures[2].result(60)] == [scored(0), scored(2)]


STUCK = """
import ctypes, os, pathlib, subprocess

def compute_score(extra_info):
    pathlib.Path(extra_info["pids"]).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    ctypes.PyDLL(None).sleep(600)
"""


def stuck_pids(path):
    wait_until(lambda: path.exists() and path.read_text())
    return [int(pid) for pid in path.read_text().split()]


@pytest.mark.parametrize("end", ["timeout", "close"])
def test_a_stuck_function_and_its_subprocess_are_killed(tmp_path, clock, end):
    (tmp_path / "stuck.py").write_text(STUCK)
    descriptors = psutil.Process().num_fds()
    with ScoringPool(str(tmp_path / "stuck.py"), {}, processes=1, timeout_s=100) as pool:
        future = pool.submit(case(1, pids=str(tmp_path / "pids")))
        pids = stuck_pids(tmp_path / "pids")
        if end == "timeout":
            clock.outlast_a_freeze(pool, 100)
            assert future.result(60) == TIMEOUT
        else:
            pool.close()
            assert str(future.exception(0)) == "the scoring pool was closed"
        wait_until(lambda: all(map(has_ended, pids)))
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a process must be able to run in order to end itself")
def test_nothing_outlives_a_killed_script(tmp_path):
    (tmp_path / "script.py").write_text(
        f"{STUCK}\n"
        "from tailrace.rewards import Case, ScoringPool\n"
        "pool = ScoringPool(compute_score, {}, processes=1, timeout_s=600)\n"
        "pool.submit(Case('default', '', '', {'pids': 'pids'})).result()"
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as script:
        try:
            pids = stuck_pids(tmp_path / "pids")
        finally:
            script.kill()
    wait_until(lambda: all(map(has_ended, pids)))
