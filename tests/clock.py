"""A clock for pools of user code that moves only when the test says so, so that no healthy call is ever late."""

from tailrace.usercode.scheduler import Scheduler
from tests.queue.common import eventually


class Clock:
    def __init__(self, monkeypatch):
        self.now, self._seen = 0.0, {}
        advance = Scheduler.advance

        def noting_the_time(scheduler, now):
            self._seen[scheduler] = now
            return advance(scheduler, now)

        monkeypatch.setattr("tailrace.usercode.pool.time", self)
        monkeypatch.setattr(Scheduler, "advance", noting_the_time)

    def monotonic(self):
        return self.now

    def advance(self, owner, seconds):
        """Returns once the `Pool` inside `owner` has seen the new time."""
        self.now += seconds
        owner._pool._inbox.put(None)
        eventually(lambda: self._seen.get(owner._pool._scheduler) == self.now)

    def outlast_a_freeze(self, owner, timeout_s):
        self.advance(owner, timeout_s)
        self.advance(owner, 1)  # in which the probe goes unanswered
