"""A worker's end of its connection to the supervisor."""

import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, TypeVar

import msgspec
import torch

from tailrace.errors import Diverged, InputError, RunError
from tailrace.observe.timeline import Work
from tailrace.run.messages import Command, Drain, Failed, GrantPlaces, Notice, Report, SetThreads, Status, Stop
from tailrace.run.workers import watchdog
from tailrace.tools.pool import CLOSE_DEADLINE_S

T = TypeVar("T")

HEARTBEAT_S = 0.5


class Link:
    def __init__(self, connection: Connection, name: str) -> None:
        self.name, self.progress = name, 0
        self.version: int | None = None
        self.peers = 1
        """How many workers have this one's role."""
        self.draining = False
        """Whether it is to finish what it has, and take no more."""
        self.on_stop: Callable[[float], None] = lambda deadline_s: None
        """Closes what the user's code holds open. Any thread may call it, as the worker ends."""
        self.on_drain: Callable[[], None] = lambda: None
        self.on_places: Callable[[int], None] = lambda count: None
        self._waits_for_peers = False
        self._connection, self._sending = connection, threading.RLock()
        self._doing: tuple[str, Work] = "starting", "starting"
        self._grace_s, self._stuck = 0.0, watchdog.Stuck(0, "")
        self._cores = torch.get_num_threads()
        self._commands: SimpleQueue[Command] = SimpleQueue()
        for loop in (self._listen, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    def send(self, report: Report) -> None:
        with self._sending:
            self._connection.send_bytes(msgspec.msgpack.encode(report))

    def doing(self, state: Work, activity: str, grace_s: float = 0.0) -> None:
        """`grace_s` is how much longer than `silence_s` one operation of this activity may take."""
        if (activity, state) != self._doing:
            with self._sending:
                self._doing, self._grace_s, self._stuck = (activity, state), grace_s, watchdog.Stuck(0, "")
                watchdog.tick()
                self._send_status()

    def take(self, events: SimpleQueue[T]) -> T:
        """Wait for the next event, and show meanwhile that this thread is not stuck."""
        while True:
            watchdog.tick()
            with suppress(Empty):
                return events.get(timeout=HEARTBEAT_S)

    def wait_for(self, futures: Collection[Future[Any]]) -> None:
        """As `take`, until all of them are done."""
        while wait(futures, HEARTBEAT_S).not_done:
            watchdog.tick()

    @contextmanager
    def among_peers(self) -> Iterator[None]:
        """Around a collective, which lasts for as long as the slowest trainer needs to get there."""
        self._waits_for_peers = True
        try:
            with watchdog.one_operation():
                yield
        finally:
            with self._sending:
                self._waits_for_peers, self._stuck = False, watchdog.Stuck(0, "")

    def commands(self, waiting_for: str) -> Iterator[Command]:
        """The supervisor keeps the deadline for this wait, as for every idle worker."""
        while True:
            if self._commands.empty():
                self.doing("idle", f"waiting for {waiting_for}")
            yield self.take(self._commands)

    def use_granted_cores(self) -> None:
        """Call this often, and from the thread that computes: torch's thread count belongs to the calling thread."""
        if self._cores != torch.get_num_threads():
            torch.set_num_threads(self._cores)

    def follow_layers(self, layers: Iterable[torch.nn.Module], *, counted: bool = True) -> None:
        """A pass is long, and others may go idle or wake at any point in it. So look up at each layer, both ways.

        A layer adds to `progress` if it is `counted`. A rollout worker's is its number of tokens.
        """

        def between_layers(*_: object) -> None:
            self.progress += counted
            watchdog.tick()
            self.use_granted_cores()

        def before(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            between_layers()
            if inputs and inputs[0].requires_grad:
                inputs[0].register_hook(between_layers)

        for layer in layers:
            layer.register_forward_pre_hook(before)

    def fail(self, error: BaseException) -> NoReturn:
        try:
            self.send(_as_report(error))
        finally:
            self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        try:
            self.on_stop(CLOSE_DEADLINE_S)
        finally:
            os._exit(status)

    def _send_status(self) -> None:
        with self._sending:
            stuck_s = max(0.0, self._stuck.seconds - self._grace_s)
            stuck_in = self._stuck.place if stuck_s else ""
            self.send(Status(*self._doing, self.progress, self.version, stuck_s, stuck_in, self._waits_for_peers))

    def _beat(self) -> None:
        """Time is counted in beats and not by the clock, since the whole process may have been suspended."""
        while True:
            with self._sending:
                self._stuck = watchdog.look(HEARTBEAT_S, self.progress)
                self._send_status()
            time.sleep(HEARTBEAT_S)

    def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(Command)
        while True:
            match command := decoder.decode(self._connection.recv_bytes()):
                case SetThreads():
                    self._cores, self.peers = command.cores, command.peers
                case GrantPlaces():
                    self.on_places(command.count)
                case Drain():
                    self.draining = True
                    self.on_drain()
                case Stop():
                    self._exit(0)
                case _:
                    self._commands.put(command)


def _as_report(error: BaseException) -> Failed:
    match error:
        case InputError():
            return Failed(str(error), "input")
        case Diverged():
            return Failed(str(error), "diverged")
        case RunError():
            return Failed(str(error), "run")
        case _:
            return Failed("".join(traceback.format_exception(error)).rstrip(), "fault")


class _Forward(logging.Handler):
    def __init__(self, link: Link) -> None:
        super().__init__(logging.WARNING)
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(Notice(self.format(record)))


def serve(loop: Callable[[Link], None], connection: Connection, name: str) -> None:
    """Run a worker's loop. An error in any of its threads goes to the supervisor and ends the process."""
    link = Link(connection, name)
    threading.excepthook = lambda hook: link.fail(hook.exc_value or hook.exc_type())
    logging.getLogger("tailrace").addHandler(_Forward(link))
    logging.getLogger("tailrace.comm.group").setLevel(logging.ERROR)  # the supervisor reports deaths, with their cause
    try:
        with watchdog.watched():
            loop(link)
    except BaseException as error:
        link.fail(error)
    os._exit(0)  # its other threads may be waiting for ever
