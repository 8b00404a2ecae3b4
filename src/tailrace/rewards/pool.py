"""Scoring in parallel, in processes that can be killed."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from multiprocessing.connection import wait
from typing import Any, Self

import msgspec

from tailrace.errors import InputError, RunError
from tailrace.rewards.failures import Failures
from tailrace.rewards.function import RewardFunction
from tailrace.rewards.messages import CRASHED, TIMED_OUT, Case, Clock, Reply, Request, Score
from tailrace.rewards.process import Job, ScoringProcess, pack

log = logging.getLogger(__name__)


class ScoringPool:
    """Any thread may submit. One thread of the pool's own drives the processes and completes the futures.

    What the function says of a failure is shown only after `scrub` has hidden the secrets in it.
    """

    def __init__(
        self,
        function: RewardFunction,
        kwargs: Mapping[str, Any],
        *,
        processes: int,
        timeout_s: float,
        scrub: Callable[[str], str] = str,
    ) -> None:
        if processes < 1 or timeout_s <= 0:
            raise InputError("reward.workers and reward.timeout_s must be positive")
        self._packed = pack(function, kwargs)
        self._most_processes = processes
        self._timeout_s = timeout_s
        self._scrub = scrub
        self._processes: list[ScoringProcess] = []
        self._failures = Failures()
        self._warned: set[str | None] = set()
        self._ids = itertools.count()
        self._futures: dict[int, Future[Score]] = {}
        self._queue: deque[Job] = deque()
        self._lock = threading.Lock()  # nothing is queued, and the bell is not rung, once `_stopped` is set
        self._stopped: Exception | None = None
        self._bell, self._bell_rope = os.pipe()
        os.set_blocking(self._bell_rope, False)
        self._thread = threading.Thread(target=self._run, name="reward-pool", daemon=True)
        self._thread.start()

    def submit(self, case: Case) -> Future[Score]:
        """Queue a case. The future raises RunError if the function is broken or the pool is closed first."""
        future: Future[Score] = Future()
        number = next(self._ids)
        job = Job(number, msgspec.json.encode(Request(number, case)), future)
        with self._lock:
            if self._stopped:
                future.set_exception(self._stopped)
            else:
                self._futures[number] = future
                self._queue.append(job)
                self._ring()
        return future

    def close(self) -> None:
        """Kill the processes without waiting for their cases."""
        self._stop(RunError("the scoring pool was closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._dispatch()
                if not self._queue and not any(process.jobs for process in self._processes):
                    self._failures.settle()
                self._listen()
        except Exception as error:
            self._stop(RunError(self._scrub(str(error))) if isinstance(error, InputError) else error)
        for process in self._processes:
            process.kill()
        with self._lock:
            os.close(self._bell)
            os.close(self._bell_rope)
        for future in self._futures.values():
            with contextlib.suppress(InvalidStateError):  # cancelled
                future.set_exception(self._stopped)

    def _dispatch(self) -> None:
        """Hand queued cases to the least busy processes, and start more if the cases outnumber them."""
        cases = len(self._queue) + sum(len(process.jobs) for process in self._processes)
        while len(self._processes) < min(cases, self._most_processes):
            self._processes.append(ScoringProcess(self._packed, self._timeout_s))
        while self._queue and (free := [p for p in self._processes if p.has_room_for(self._queue[0])]):
            job = self._queue.popleft()
            if job.future.cancelled():
                del self._futures[job.id]
            else:
                min(free, key=lambda process: len(process.jobs)).send(job)

    def _listen(self) -> None:
        """Sleep until a case is submitted, the pool is closed, or a process speaks, dies or is overdue."""
        patience = min([60.0, *(process.deadline - time.monotonic() for process in self._processes)])
        ready = wait([self._bell, *(process.connection for process in self._processes)], max(0.0, patience))
        now = time.monotonic()
        if self._bell in ready:
            os.read(self._bell, 65536)
        for process in [p for p in self._processes if p.connection in ready or p.deadline <= now]:
            if not process.loaded:
                process.finish_loading()
            elif process.connection not in ready:
                self._lose(process, TIMED_OUT)
            elif (reply := process.receive()) is None:
                self._lose(process, CRASHED)
            elif isinstance(reply, Clock):
                process.set_clock(running=reply.running)
            else:
                del process.jobs[reply.id]
                process.retired |= reply.score.problem == "timeout"
                if process.retired and not process.jobs:
                    self._remove(process)
                self._deliver(reply)

    def _lose(self, process: ScoringProcess, score: Score) -> None:
        """A process died or froze. Of several cases any may be the cause, so each runs again on its own."""
        ending = self._remove(process)
        if len(process.jobs) == 1:
            self._deliver(Reply(next(iter(process.jobs)), score, f"The scoring process {ending}."))
            return
        for job in reversed(process.jobs.values()):
            job.alone = True
            self._queue.appendleft(job)

    def _remove(self, process: ScoringProcess) -> str:
        self._processes.remove(process)
        return process.kill()

    def _deliver(self, reply: Reply) -> None:
        if reply.score.problem == "timeout":
            reply = Reply(reply.id, reply.score, f"It took longer than reward.timeout_s ({self._timeout_s:g} s).")
        elif reply.reason:
            reply = Reply(reply.id, reply.score, self._scrub(reply.reason))
        for released in self._failures.record(reply):
            score = released.score
            if score.value is None and score.problem not in self._warned:
                self._warned.add(score.problem)
                reason = released.reason or "It returned None."
                log.warning("reward.function left a response without a score (not shown again). %s", reason)
            with contextlib.suppress(InvalidStateError):  # cancelled
                self._futures.pop(released.id).set_result(score)

    def _stop(self, error: Exception) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = error
                self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes the thread just as well
            os.write(self._bell_rope, b"!")
