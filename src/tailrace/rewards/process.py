"""The outside of a scoring process: the cases it holds, and when it is overdue."""

import functools
import math
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import cloudpickle
import msgspec

from tailrace.errors import InputError
from tailrace.rewards.function import RewardFunction
from tailrace.rewards.messages import Clock, Loaded, Reply, Score
from tailrace.rewards.worker import serve
from tailrace.system.child import Child
from tailrace.usercode import LOAD_DEADLINE_S

ASYNC_CASES = 64  # at once in one process
ASYNC_GRACE_S = 1.0  # an event loop reports its own time-outs; one that is this late is blocked


@dataclass
class Job:
    id: int
    request: bytes
    future: Future[Score]
    alone: bool = False  # it was in a process that died or froze, and may be the cause
    deadline: float = math.inf


def pack(function: RewardFunction, kwargs: Mapping[str, Any]) -> bytes:
    try:
        return cloudpickle.dumps((function, dict(kwargs)))
    except Exception as error:
        raise InputError(
            f"reward.function: it cannot be sent to a scoring process: {error}. "
            "Create locks, clients and open files inside the function, or give it as FILE.py:NAME."
        ) from None


class ScoringProcess:
    def __init__(self, packed: bytes, timeout_s: float) -> None:
        self._child = Child(functools.partial(serve, packed, timeout_s))
        self._child.limit_reads(timeout_s)
        self.connection = self._child.connection
        self.jobs: dict[int, Job] = {}
        self.loaded = False
        self.retired = False  # it timed out: it gets no more cases, and is killed once it holds none
        self._timeout_s = timeout_s
        self._capacity = 0
        self._load_deadline = time.monotonic() + LOAD_DEADLINE_S
        self._stopped_at: float | None = None

    @property
    def deadline(self) -> float:
        if not self.loaded:
            return self._load_deadline
        if self._stopped_at is not None:
            return self._stopped_at + LOAD_DEADLINE_S
        return min((job.deadline for job in self.jobs.values()), default=math.inf)

    def finish_loading(self) -> None:
        """Wait for the process to load the function. Raises InputError if it cannot."""
        if not self.connection.poll(max(0.0, self._load_deadline - time.monotonic())):
            raise InputError(f"reward.function: still being imported after {LOAD_DEADLINE_S:g} s")
        try:
            message = msgspec.json.decode(self.connection.recv_bytes(), type=Loaded)
        except (EOFError, OSError):
            raise InputError(f"reward.function: the process that was importing it {self.kill()}") from None
        if message.error is not None:
            raise InputError(f"reward.function: {message.error}")
        self.loaded = True
        self._capacity = ASYNC_CASES if message.is_async else 1
        self._timeout_s += ASYNC_GRACE_S if message.is_async else 0

    def has_room_for(self, job: Job) -> bool:
        alone = job.alone or any(other.alone for other in self.jobs.values())
        return self.loaded and not self.retired and len(self.jobs) < (1 if alone else self._capacity)

    def send(self, job: Job) -> None:
        job.deadline = time.monotonic() + self._timeout_s
        self.jobs[job.id] = job
        self._child.send(job.request)

    def set_clock(self, *, running: bool) -> None:
        """The time during which the clock is stopped is added to each case's limit."""
        now = time.monotonic()
        if self._stopped_at is not None:
            for job in self.jobs.values():
                job.deadline += now - self._stopped_at
        self._stopped_at = None if running else now

    def receive(self) -> Reply | Clock | None:
        """The next message, or None if the process has died."""
        try:
            return msgspec.json.decode(self.connection.recv_bytes(), type=Reply | Clock)
        except (EOFError, OSError):
            return None

    def kill(self) -> str:
        """End the process and all it started, and say how it ended. Harmless to repeat."""
        return self._child.kill()
