"""Scoring in parallel, in processes that can be killed."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from tailrace.errors import InputError, RunError
from tailrace.rewards.failures import Failures
from tailrace.rewards.function import RewardFunction
from tailrace.rewards.messages import CRASHED, TIMED_OUT, Case, Reply, Score
from tailrace.rewards.worker import load
from tailrace.usercode.pool import Pool, complete
from tailrace.usercode.scheduler import Failure, Policy

log = logging.getLogger(__name__)

ASYNC_CASES = 64  # at once in one process
_CLOSED = "the scoring pool was closed"


class ScoringPool:
    """Any thread may submit. What the function says of a failure is shown only after `scrub` has hidden its secrets."""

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
        self._timeout_s = timeout_s
        self._scrub = scrub
        policy = Policy("reward.function", timeout_s, max_processes=processes, max_async_calls=ASYNC_CASES, rerun=True)
        self._pool = Pool(partial(load, function, dict(kwargs), timeout_s), policy, Reply, self._on_failure)
        self._lock = threading.Lock()  # it guards all that follows
        self._failures: Failures[Future[Score]] = Failures()
        self._calls = 0  # that have no reply yet
        self._undelivered: set[Future[Score]] = set()
        self._warned: set[str | None] = set()
        self._error: Exception | None = None

    def load(self) -> None:
        """Loads the function now, and not with the first case. Raises InputError if it cannot."""
        self._pool.load()

    def submit(self, case: Case) -> Future[Score]:
        """Queue a case. The future raises RunError if the function is broken or the pool is closed first."""
        future: Future[Score] = Future()
        call = self._pool.submit(case)
        with self._lock:
            self._calls += 1
            self._undelivered.add(future)
        call.add_done_callback(partial(self._deliver, future))
        return future

    def close(self) -> None:
        """Kill the processes without waiting for their cases."""
        self._stop(RunError(_CLOSED))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_failure(self, _: Case, failure: Failure) -> Reply:
        if failure.kind == "timeout":
            return Reply(TIMED_OUT, f"It took longer than reward.timeout_s ({self._timeout_s:g} s).")
        if failure.kind == "crash":
            return Reply(CRASHED, f"The scoring process {failure.reason}.")
        raise RunError(self._scrub(failure.reason) if failure.kind == "load" else _CLOSED)

    def _deliver(self, future: Future[Score], call: Future[Reply]) -> None:
        try:
            with self._lock:
                released = self._record(future, call.result())
        except Exception as error:
            self._stop(error)
            return
        for waiting, reply in released:
            complete(waiting, reply.score)

    def _record(self, future: Future[Score], reply: Reply) -> list[tuple[Future[Score], Reply]]:
        """Returns the replies that may now be delivered, and raises RunError if the function is broken."""
        self._calls -= 1
        reason = self._scrub(reply.reason) if reply.reason else ""
        released = self._failures.record(future, Reply(reply.score, reason))
        if not self._calls:
            self._failures.settle()
        for waiting, due in released:
            self._undelivered.discard(waiting)
            if due.score.value is None and due.score.problem not in self._warned:
                self._warned.add(due.score.problem)
                reason = due.reason or "It returned None."
                log.warning("reward.function left a response without a score (not shown again). %s", reason)
        return released

    def _stop(self, error: Exception) -> None:
        """Fails every undelivered case with the first error that stopped the pool."""
        with self._lock:
            self._error = error = self._error or error
            futures, self._undelivered = self._undelivered, set()
        self._pool.close()
        for future in futures:
            complete(future, error)
