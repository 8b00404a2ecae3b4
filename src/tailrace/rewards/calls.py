"""The calls of one function or judge: from waiting for a place to a score for each response, or an error for all."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tailrace.rewards.failures import Failures
from tailrace.rewards.limit import Limit
from tailrace.rewards.messages import Reply, Score
from tailrace.usercode.pool import complete

log = logging.getLogger(__name__)


class Calls:
    """Any thread may submit. `on_stop` ends the calls under way. With `may_decline`, None is not worth a warning."""

    def __init__(
        self,
        name: str,
        limit: Limit | None,
        on_stop: Callable[[], None],
        *,
        may_decline: bool = False,
        dispensable: bool = False,
    ) -> None:
        self._name, self._limit, self._on_stop = name, limit, on_stop
        self._lock = threading.Lock()  # it guards all that follows
        self._failures: Failures[Future[Score]] = Failures(name, may_decline=may_decline, dispensable=dispensable)
        self._calls = 0  # that have no reply yet, those that wait for a place included
        self._undelivered: set[Future[Score]] = set()
        self._warned: set[str | None] = {None} if may_decline else set()
        self._error: Exception | None = None

    def submit(self, call: Callable[[], Future[list[Reply]]], responses: int) -> list[Future[Score]]:
        """The futures raise RunError if the scorer is broken, or is stopped first."""
        futures = [Future[Score]() for _ in range(responses)]
        with self._lock:
            self._calls += 1
            self._undelivered.update(futures)

        def start() -> Future[list[Reply]]:
            replies = call()
            replies.add_done_callback(partial(self._deliver, futures))
            return replies

        if self._limit:
            self._limit.run(start)
        else:
            start()
        return futures

    def stop(self, error: Exception) -> None:
        """Fails every undelivered response with the first error that stopped the scorer."""
        with self._lock:
            self._error = error = self._error or error
            futures, self._undelivered = self._undelivered, set()
        self._on_stop()
        for future in futures:
            complete(future, error)

    def _deliver(self, futures: list[Future[Score]], call: Future[list[Reply]]) -> None:
        try:
            with self._lock:
                released = self._record(futures, call.result())
        except Exception as error:
            self.stop(error)
            return
        for waiting, reply in released:
            complete(waiting, reply.score)

    def _record(self, futures: list[Future[Score]], replies: list[Reply]) -> list[tuple[Future[Score], Reply]]:
        """Returns the replies that may now be delivered, and raises RunError if the scorer is broken."""
        self._calls -= 1
        released = [due for each in zip(futures, replies, strict=True) for due in self._failures.record(*each)]
        if not self._calls:
            self._failures.settle()
        for waiting, due in released:
            self._undelivered.discard(waiting)
            if due.score.value is None and due.score.problem not in self._warned:
                self._warned.add(due.score.problem)
                reason = due.reason or "It returned None."
                log.warning("%s left a response without a score (not shown again). %s", self._name, reason)
        return released
