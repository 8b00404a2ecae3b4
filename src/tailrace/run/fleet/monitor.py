"""The live workers: starting and watching them, and sharing each machine's cores among them."""

import contextlib
import dataclasses
import logging
import secrets
import socket
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, Self

import msgspec

from tailrace.config.settings import Settings
from tailrace.errors import Diverged, InputError, RunError
from tailrace.observe.timeline import State, Timeline
from tailrace.run.fleet.inbox import Inbox
from tailrace.run.fleet.launcher import Machine, Process
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.messages import Command, Done, Failed, Notice, Report, SetThreads, Status, Stop, Validated
from tailrace.run.plan import Plan
from tailrace.run.stages import roles
from tailrace.system.child import limit_waits
from tailrace.tools.pool import CLOSE_DEADLINE_S

log = logging.getLogger(__name__)

_FIRST_WORD_S = 60.0  # a new interpreter imports torch before it can say anything
_TICK_S = 0.2

_decode = msgspec.msgpack.Decoder(Report).decode


@dataclass(eq=False)
class Worker:
    role: str
    rank: int
    name: str
    process: Process
    machine: Machine
    sharers: int
    """Of its device, when it started."""
    status: Status = field(default_factory=Status)
    heard_at: float = field(default_factory=lambda: time.monotonic() + _FIRST_WORD_S)
    threads: SetThreads | None = None
    replies: list[Done | Validated] = field(default_factory=list)
    deaf: bool = False
    """It froze with part of a command unread, so it cannot go on even if it wakes."""
    hung_up: threading.Event = field(default_factory=threading.Event)

    def __str__(self) -> str:
        return f"{self.role} worker {self.rank} (pid {self.process.pid} on {self.machine.name})"

    @property
    def id(self) -> WorkerId:
        return WorkerId(self.role, self.rank)

    def send(self, command: Command) -> None:
        try:
            if not self.deaf:
                self.process.connection.send_bytes(msgspec.msgpack.encode(command))
        except OSError as error:  # a dead worker is reported once its connection is seen to close
            self.deaf = isinstance(error, BlockingIOError)


def _gist(status: Status) -> tuple[object, ...]:
    """Any change in this is progress."""
    return status.activity, status.state, status.progress, status.version


class Stalled(RunError):
    """Nothing has made progress for `stall_timeout_s`."""


def _give_up(worker: Worker, cause: str, error: Exception | None) -> NoReturn:
    raise error or RunError(cause)


class WorkerMonitor:
    """Other threads only `post` events. Everything happens in the thread that calls `poll`."""

    def __init__(
        self, placement: Placement, settings: Settings, timeline: Timeline | None = None, *, lend_cores: bool
    ) -> None:
        self.workers: dict[Worker, None] = {}
        """Oldest first."""
        self.on_loss: Callable[[Worker, str, Exception | None], None] = _give_up
        """Called once the process of a worker that has died, failed, frozen or hung is gone. It gets the cause, and
        an error if a replacement would fail in the same way."""
        self.progress: Counter[str] = Counter()
        """By role, over the dead too."""
        self._placement, self._settings, self._lend_cores = placement, settings, lend_cores
        self._timeline = timeline
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._inbox = Inbox[Worker](self._receive)
        self._switch_s = sys.getswitchinterval()
        self._sizes, self._idle = Counter[str](), Counter[str]()  # by role
        self._idle_s: dict[str, float] = defaultdict(float)
        self._computing: dict[Machine, list[Worker]] = defaultdict(list)
        self._unsettled: set[Machine] = set()  # where the cores have to be shared anew
        self._progress_at = self._polled_at = self._awake_since = self._counted_at = self._checked_at = time.monotonic()
        self._trainer_left_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._close_environments(list(self.workers))
        finally:
            for worker in list(self.workers):
                self._end(worker)
            self._inbox.close()
            sys.setswitchinterval(self._switch_s)

    def start(self, worker_id: WorkerId, plan: Plan) -> Worker:
        """Once the placement has room for it."""
        plan = dataclasses.replace(plan, name=secrets.token_hex(8))
        worker = Worker(
            *worker_id, plan.name, *self._placement.start(worker_id, plan), self._placement.sharers(worker_id)
        )
        self._count_idle(time.monotonic())
        self.workers[worker] = None
        self._sizes[worker.role] += 1
        self._mark(worker, "starting")
        # The queue has a thread for each worker, and one that waits for the GIL wakes at this interval to ask for it.
        # At Python's 5 ms, some hundreds that wait at once leave no time for the thread that has it.
        sys.setswitchinterval(max(self._switch_s, len(self.workers) * 2e-4))
        if roles(self._settings)[worker.role].models:
            self._computing[worker.machine].append(worker)
            self._unsettled.update(self._computing)
        # A write that is cut short takes this long, and so does the next, which fails.
        limit_waits(worker.process.connection, socket.SO_SNDTIMEO, self._settings.silence_s / 2)
        self._inbox.add(worker, worker.process.connection)
        return worker

    def dismiss(self, worker: Worker) -> str:
        """End a worker, and say how it ended."""
        self._close_environments([worker])
        return self._end(worker)

    def _close_environments(self, workers: list[Worker]) -> None:
        if not self._settings.tools.environment:
            return
        holders = [worker for worker in workers if worker.role in ("rollout", "validator")]
        for worker in holders:
            worker.send(Stop())
        deadline = time.monotonic() + CLOSE_DEADLINE_S + 2
        for worker in holders:
            worker.hung_up.wait(max(0.0, deadline - time.monotonic()))

    def _end(self, worker: Worker) -> str:
        if worker.role == "trainer":
            self._trainer_left_at = time.monotonic()
        self._count_idle(time.monotonic())
        del self.workers[worker]
        self._sizes[worker.role] -= 1
        self._idle[worker.role] -= worker.status.idle
        self._mark(worker, "ended")
        if roles(self._settings)[worker.role].models:
            self._computing[worker.machine].remove(worker)
            self._unsettled.update(self._computing)
        ending = worker.process.kill()
        self._inbox.hang_up(worker)
        return ending

    def post(self, event: Callable[[], None]) -> None:
        self._events.put(event)

    def poll(self, waiting_for: str) -> None:
        """Handle what has happened, waiting briefly if nothing has. Raises when a worker fails or the run stalls."""
        with contextlib.suppress(Empty):
            self._events.get(timeout=_TICK_S)()
        for _ in range(self._events.qsize()):  # not those that come meanwhile, as on a large cluster they never stop
            self._events.get()()
        self._check_deadlines(waiting_for)
        self._unsettled = {machine for machine in self._unsettled if not self._share_cores(machine)}

    def started(self) -> bool:
        return all(worker.status.state != "starting" for worker in self.workers)

    def roster(self) -> list[dict[str, Any]]:
        return [{"role": w.role, "rank": w.rank, "pid": w.process.pid, "host": w.machine.name} for w in self.workers]

    def idle_s(self, role: str) -> float:
        """Seconds spent idle so far, as a mean over the role's workers."""
        self._count_idle(time.monotonic())
        return self._idle_s[role]

    def keep_workers(self, worker_ids: set[WorkerId]) -> None:
        if self._timeline:
            self._timeline.keep_only(worker_ids)

    def _mark(self, worker: Worker, state: State, cause: str = "") -> None:
        if self._timeline:
            self._timeline.mark(worker.role, worker.rank, state, cause)

    def _lose(self, worker: Worker, cause: str, error: Exception | None = None) -> None:
        self._mark(worker, "dead", cause)
        self.on_loss(worker, cause, error)

    def _count_idle(self, now: float) -> None:
        if now > self._counted_at:
            for role, idle in self._idle.items():
                self._idle_s[role] += idle and idle * (now - self._counted_at) / self._sizes[role]
            self._counted_at = now

    def _receive(self, mail: list[tuple[Worker, bytes | None]]) -> None:
        """In the inbox's thread. Each message is an event of its own, so that an error in one loses no other."""
        now = time.monotonic()
        for worker, message in mail:
            if message is None:
                worker.hung_up.set()
            self.post(partial(self._on_message, worker, message, now))

    def _on_message(self, worker: Worker, message: bytes | None, now: float) -> None:
        if worker not in self.workers:
            return
        if message is None:
            self._lose(worker, f"{worker} {self._end(worker)} while {worker.status.activity}")
        else:
            self._on_report(worker, _decode(message), now)

    def _on_report(self, worker: Worker, report: Report, now: float) -> None:
        match report:
            case Status():
                if _gist(report) != _gist(worker.status):
                    self._progress_at = now
                if report.idle != worker.status.idle:
                    self._count_idle(now)
                    self._idle[worker.role] += report.idle - worker.status.idle
                    if self._lend_cores:
                        self._unsettled.add(worker.machine)
                self.progress[worker.role] += report.progress - worker.status.progress
                worker.status, worker.heard_at = report, now
                self._mark(worker, report.state)
            case Notice():
                log.warning("%s", report.text)
            case Failed():
                self._on_failure(worker, report)
            case _:
                worker.replies.append(report)

    def _on_failure(self, worker: Worker, report: Failed) -> None:
        self.dismiss(worker)
        cause = f"{worker} failed: {report.reason}"
        errors = {"input": InputError(report.reason), "run": RunError(cause), "diverged": Diverged(cause)}
        self._lose(worker, cause, errors.get(report.kind))

    def _check_deadlines(self, waiting_for: str) -> None:
        now, stall_s = time.monotonic(), self._settings.stall_timeout_s
        away, self._polled_at = now - self._polled_at, now
        if away > min(5, self._settings.silence_s):  # this process was suspended or busy, which is not their fault
            self._progress_at = self._awake_since = now
        if now - self._checked_at < _TICK_S:
            return
        self._checked_at = now
        for worker in list(self.workers):
            silence = now - max(worker.heard_at, self._awake_since)
            if (worker.deaf or silence > min(self._settings.silence_s, stall_s)) and worker in self.workers:
                self._end(worker)
                self._progress_at = now
                sign = "it takes no commands" if worker.deaf else f"no sign of life for {silence:.0f} s"
                self._lose(worker, f"{worker} froze while {worker.status.activity}: {sign}")
        if hung := self._find_hung(now):
            self.dismiss(hung)
            self._progress_at = time.monotonic()
            where = f"no progress for {hung.status.stuck_s:.0f} s in {hung.status.stuck_in}"
            self._lose(hung, f"{hung} hung while {hung.status.activity}: {where}")
        if now - self._progress_at > stall_s:
            self._progress_at = now  # the run has as long again in which to save
            activities = "".join(f"\n  {worker}: {worker.status.activity}" for worker in self.workers)
            raise Stalled(f"no progress for {stall_s:g} s (stall_timeout_s), waiting for {waiting_for}{activities}")

    def _find_hung(self, now: float) -> Worker | None:
        """A trainer that may be waiting for another is blamed only once none of them is advancing."""
        settings = self._settings

        def is_stuck(worker: Worker) -> bool:
            since = max(self._awake_since, self._trainer_left_at if worker.role == "trainer" else 0.0)
            # Loading a model or compiling kernels can take minutes in one call.
            limit_s = settings.stall_timeout_s if worker.status.state == "starting" else settings.silence_s
            return min(worker.status.stuck_s, now - since) > limit_s

        def depends_on_others(worker: Worker) -> bool:
            return worker.role == "trainer" and (worker.status.waits_for_peers or settings.train.shards > 1)

        stuck = [worker for worker in self.workers if worker.status.stuck_s and is_stuck(worker)]
        if alone := [worker for worker in stuck if not depends_on_others(worker)]:
            return alone[0]
        busy = [worker for worker in self.workers if worker.role == "trainer" and not worker.status.idle]
        if stuck and all(worker in stuck for worker in busy):
            return next((worker for worker in stuck if not worker.status.waits_for_peers), stuck[-1])
        return None

    def _share_cores(self, machine: Machine) -> bool:
        """Whether all have been told."""
        computing, told = self._computing[machine], True
        neighbours = Counter(worker.role for worker in computing)
        # The thread count changes how sums are rounded, so a run that must repeat exactly keeps it fixed.
        shares = share_cores(machine.cores, [not worker.status.idle for worker in computing])
        for worker, lent in zip(computing, shares, strict=True):
            cores = lent if self._lend_cores else max(1, machine.cores // neighbours[worker.role])
            if (threads := SetThreads(cores, self._sizes[worker.role])) == worker.threads:
                continue
            # A frozen worker reads nothing, and once its socket was full this process would wait with it.
            if self._polled_at - worker.heard_at < 2:
                worker.threads = threads
                worker.send(threads)
            else:
                told = False
        return told


def share_cores(cores: int, busy: list[bool]) -> list[int]:
    """Equal shares for the busy, the remainder to the first. An idle worker gets what it would have if it woke."""
    shares = []
    for index in range(len(busy)):
        share, remainder = divmod(cores, sum(busy) + (not busy[index]))
        shares.append(max(1, share + (sum(busy[:index]) < remainder)))
    return shares
