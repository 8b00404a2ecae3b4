"""The outside of the tool processes. Every request gets an outcome within its time limit, whatever the code does."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle
import msgspec

from tailrace.config.settings import ToolSettings
from tailrace.errors import InputError
from tailrace.system.child import Child
from tailrace.tools.functions import argument_types
from tailrace.tools.messages import Close, Loaded, Outcome, Request, Reset, Step
from tailrace.tools.worker import serve
from tailrace.usercode import LOAD_DEADLINE_S, naming

CLOSE_DEADLINE_S = 10.0
_TICK_S = 0.05
_PATIENCE_S = 2.0  # with a reset or step that has timed out, before its environment is closed beside it
_CLOSED = Outcome("the tools have been closed", problem="error")
_CHARACTERS_PER_TOKEN = 64  # at most; the bound spares the tokenizer a result of megabytes


class ToolPool:
    """New work goes to one process, until something in it overruns or it dies. A thread cannot be killed, so that
    process is then left to finish what else it has, and is killed as a whole."""

    def __init__(self, settings: ToolSettings) -> None:
        with naming("tools.functions"):
            functions = [(f, None if isinstance(f, str) else argument_types(f)) for f in settings.functions]
        try:
            packed = cloudpickle.dumps((functions, settings.environment))
        except Exception as error:
            raise InputError(f"tools: they cannot be sent to a process ({error}); give them as FILE.py:NAME") from None
        most_characters = max(1 << 14, settings.max_output_tokens * _CHARACTERS_PER_TOKEN)
        self._start = partial(_Process, partial(serve, packed, most_characters), settings.timeout_s)
        self._processes = [self._start()]
        self._homes: dict[int, _Process] = {}  # of each episode's environment
        self._closing: set[Future[Outcome]] = set()  # the outcomes of each `Close` that is under way
        self._timeout_s = settings.timeout_s
        self._lock, self._closed = threading.Lock(), False
        self._places = ThreadPoolExecutor(settings.max_concurrent, "tool-call")
        loaded = self._processes[0].loaded.result()
        if loaded.error:
            self.close()
            raise InputError(loaded.error)
        self.schemas: list[dict[str, Any]] = loaded.schemas

    def submit(self, request: Request) -> Future[Outcome]:
        """An episode's requests are `Reset`, any number of `Step`, and `Close`, each once the last has its outcome."""
        with self._lock:
            if self._closed:
                return settled(_CLOSED)
            return self._places.submit(lambda: self._send(request).result())

    def close(self, deadline_s: float = CLOSE_DEADLINE_S) -> int:
        """Close every environment at once, and end the processes. Any thread may call it, and more than once.

        Returns the number of environments whose `close` failed, or had not returned by the deadline.
        """
        deadline = time.monotonic() + deadline_s
        with self._lock:
            self._closed = True
            closing = set(self._closing)
            closing.update(self._send_close(episode, deadline_s / 2) for episode in list(self._homes))
        done, late = wait(closing, max(0.0, deadline - time.monotonic() - 2 * _TICK_S))
        for process in self._processes:
            process.end()
        for process in self._processes:
            process.join(deadline - time.monotonic())
        self._places.shutdown(wait=False)
        return len(late) + sum(future.result().problem is not None for future in done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, request: Request) -> Future[Outcome]:
        with self._lock:
            if self._closed:
                return settled(_CLOSED)
            if isinstance(request, Step):
                return self._homes[request.episode].send(request)
            if isinstance(request, Close):
                return self._send_close(request.episode, _PATIENCE_S)
            with self._processes[-1].lock:  # so that it cannot find itself unneeded, and end, in between
                if self._processes[-1].retired:
                    self._processes = [*(old for old in self._processes if not old.ending), self._start()]
                if isinstance(request, Reset):
                    self._homes[request.episode] = self._processes[-1]
                return self._processes[-1].send(request)

    def _send_close(self, episode: int, patience_s: float) -> Future[Outcome]:
        future = self._homes.pop(episode).send(Close(episode, min(patience_s, self._timeout_s / 2)))
        self._closing.add(future)
        future.add_done_callback(self._closing.discard)
        return future


def settled(outcome: Outcome) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    future.set_result(outcome)
    return future


class _Process:
    """A thread reads its replies and keeps their deadlines."""

    def __init__(self, target: Callable[[Connection], None], timeout_s: float) -> None:
        self._child, self._timeout_s = Child(target), timeout_s
        self._child.limit_reads(timeout_s)
        self.loaded: Future[Loaded] = Future()
        self.lock, self.retired, self._closing = threading.RLock(), False, False
        self.ending = ""
        """Once it is gone, how it went."""
        self._waiting: dict[int, tuple[float, Future[Outcome]]] = {}  # oldest first
        self._begun: set[int] = set()  # the steps that have begun and not returned
        self._numbers, self._episodes = itertools.count(), 0
        self._reader = threading.Thread(target=self._follow, name="tool-reader", daemon=True)
        self._reader.start()

    def send(self, request: Request) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        with self.lock:
            if self.ending:
                return settled(Outcome(self.ending, problem="error"))
            self._waiting[number := next(self._numbers)] = time.monotonic(), future
            self._episodes += isinstance(request, Reset) - isinstance(request, Close)
            self._child.send(msgspec.json.encode((number, request)))
        return future

    def end(self) -> None:
        self._closing = True

    def join(self, timeout_s: float) -> None:
        self._reader.join(timeout_s)

    def _follow(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            if self._load():
                self._relay(since=time.monotonic())
        with self.lock:  # so that nothing is sent once it is killed
            ending = f"the tools' process {self._child.kill()}"
            if not self.loaded.done():
                self.loaded.set_result(Loaded(error=f"tools: while they were imported, {ending}"))
            self.retired, self.ending = True, self.loaded.result().error or ending
        for number, (_, future) in self._waiting.items():
            future.set_result(Outcome(self.ending, problem="error", provoked=number in self._begun))

    def _load(self) -> bool:
        deadline = time.monotonic() + LOAD_DEADLINE_S
        while not self._child.connection.poll(_TICK_S):
            if self._closing or time.monotonic() > deadline:
                self.loaded.set_result(Loaded(error=f"tools: still being imported after {LOAD_DEADLINE_S:g} s"))
                return False
        self.loaded.set_result(msgspec.json.decode(self._child.connection.recv_bytes(), type=Loaded))
        return not self.loaded.result().error

    def _relay(self, since: float) -> None:
        """The time before `since` went on importing, and counts against no request."""
        late = f"no result within {self._timeout_s:g} s"
        while not self._closing:
            outcomes = self._receive()
            with self.lock:
                if self.retired and not self._waiting and not self._episodes:
                    return
                for number, (sent_at, _) in self._waiting.items():
                    if number in outcomes or max(sent_at, since) + self._timeout_s > time.monotonic():
                        break
                    outcomes[number] = Outcome(late, problem="timeout", provoked=number in self._begun)
                    self.retired = True
                due = [(self._waiting.pop(n)[1], outcome) for n, outcome in outcomes.items() if n in self._waiting]
            for future, outcome in due:
                future.set_result(outcome)

    def _receive(self) -> dict[int, Outcome]:
        """Wait a tick for a message, and return its outcome, if it has one, by the request's number."""
        if not self._child.connection.poll(_TICK_S):
            return {}
        number, outcome = msgspec.json.decode(self._child.connection.recv_bytes(), type=tuple[int, Outcome | None])
        if outcome is None:
            self._begun.add(number)
            return {}
        self._begun.discard(number)
        return {number: outcome}
