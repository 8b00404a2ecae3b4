"""Algebra with a time limit that holds in any thread.

sympy cannot be interrupted inside a huge power, so it runs in other processes. One server imports it, once. Each
comparison goes to a fork of that server, which is killed if it is late, and replaced in a few milliseconds.
"""

import atexit
import contextlib
import json
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, Pipe

from tailrace.system.child import Child
from tailrace.usercode.scheduler import LOAD_DEADLINE_S
from tailrace.usercode.worker import clock_paused

TIME_LIMIT_S = 3.0
_MEMORY_LIMIT = 2 * 2**30
_PATH = list(sys.path)  # before a reward file adds its folder, which may hold a math_verify.py of its own

Pairs = list[tuple[str, str]]


class Checker:
    """A scoring process lowers `time_limit_s` to fit its own."""

    def __init__(self) -> None:
        self.time_limit_s = TIME_LIMIT_S
        self._lock = threading.Lock()
        self._server: Child | None = None
        self._idle: list[tuple[int, Connection]] = []

    def any_equal(self, pairs: Pairs) -> bool:
        pid, connection = self._take_fork()
        verdict = None
        try:
            connection.send_bytes(json.dumps(pairs).encode())
            if connection.poll(self.time_limit_s):
                verdict = connection.recv_bytes() == b"1"
        except (EOFError, ConnectionError):
            pass  # the answer used up the fork's memory or stack
        finally:
            if verdict is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                connection.close()
            else:
                self._idle.append((pid, connection))
        return bool(verdict)

    def close(self) -> None:
        """End the processes. They start again when they are needed."""
        while self._idle:
            self._idle.pop()[1].close()
        if server := self._server:
            self._server = None
            server.kill()

    def disown(self) -> None:
        """A fork of the caller leaves these processes to the caller, and starts its own."""
        self._lock, self._server, self._idle = threading.Lock(), None, []

    def _take_fork(self) -> tuple[int, Connection]:
        with self._lock:
            while self._idle:
                pid, connection = self._idle.pop()
                if not connection.poll():  # an idle fork has nothing to read unless it has died
                    return pid, connection
                connection.close()
            if self._server:
                with contextlib.suppress(EOFError, ConnectionError):
                    return _request_fork(self._server)
                self.close()
            with clock_paused():
                self._server = Child(partial(_serve, _PATH))
                try:
                    return _request_fork(self._server)
                except (EOFError, ConnectionError):
                    raise RuntimeError(f"the process that was importing math-verify {self._server.kill()}") from None


def _request_fork(server: Child) -> tuple[int, Connection]:
    if server.connection.closed:
        raise EOFError
    ours, theirs = Pipe()
    with theirs, socket.socket(fileno=os.dup(server.connection.fileno())) as channel:
        socket.send_fds(channel, [b"!"], [theirs.fileno()])
    if not ours.poll(LOAD_DEADLINE_S):
        raise EOFError
    return int(ours.recv_bytes()), ours


def _serve(path: list[str], connection: Connection) -> None:
    sys.path[:] = path
    from tailrace.rewards import symbolic

    symbolic.warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the forks
    channel = socket.socket(fileno=os.dup(connection.fileno()))
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        with Connection(descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    channel.close()
                    _compare_forever(caller, symbolic.equal)
                finally:
                    os._exit(0)


def _compare_forever(caller: Connection, equal: Callable[[str, str], bool]) -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    caller.send_bytes(str(os.getpid()).encode())
    while True:
        pairs = json.loads(caller.recv_bytes())
        caller.send_bytes(b"1" if any(equal(answer, truth) for answer, truth in pairs) else b"0")


checker = Checker()
any_equal = checker.any_equal
atexit.register(checker.close)
os.register_at_fork(after_in_child=checker.disown)
