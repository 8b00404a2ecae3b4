"""Child processes that cannot outlive their parent.

A child is a fresh interpreter, so a user's script needs no `__main__` guard. It leads a process group of its own:
Ctrl-C reaches only the parent, and killing a child also kills whatever the child started.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Protocol

import cloudpickle

NO_PROGRESS_BARS = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}

Setup = Callable[[], object]

_own_setup: Setup | None = None
_next_setup: ContextVar[Setup | None] = ContextVar("setup", default=None)


@contextlib.contextmanager
def setting_up(setup: Setup) -> Iterator[None]:
    """Children that this thread starts meanwhile call `setup` before they unpickle their target, and so do theirs."""
    token = _next_setup.set(setup)
    try:
        yield
    finally:
        _next_setup.reset(token)


def set_up(setup: Setup | None) -> None:
    """Calls `setup` in this process, and has each of its children do the same."""
    global _own_setup
    _own_setup = setup
    if setup:
        setup()


class Process(Protocol):
    pid: int

    def wait(self) -> int: ...


def new_interpreter(descriptors: Sequence[int], env: Mapping[str, str] | None = None) -> Process:
    return subprocess.Popen(
        [sys.executable, "-P", "-u", __file__, *map(str, descriptors)],  # -u: a kill loses no output
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
        env={**os.environ, **(env or {})},
    )


class Child:
    """Runs `target(connection)` in a new process. `self.connection` is the other end; use its `*_bytes` methods.

    `start` makes a process that leads a group and calls `run_child` with the descriptors.
    """

    def __init__(
        self, target: Callable[[Connection], object], start: Callable[[Sequence[int]], Process] = new_interpreter
    ) -> None:
        # The target travels in a nameless file that only the two processes hold, never over a socket.
        with tempfile.TemporaryFile() as job:
            pickle.dump(sys.path, job)
            cloudpickle.dump(_next_setup.get() or _own_setup, job)
            cloudpickle.dump(target, job)
            job.seek(0)
            self.connection, theirs = Pipe()
            lifeline, self._lifeline = os.pipe()
            self._process = start((job.fileno(), theirs.fileno(), lifeline))
        self._status: int | None = None
        self._writer = ThreadPoolExecutor(1, "child-writer")
        self.pid = self._process.pid
        _kill_group_on_close(lifeline, self.pid)
        os.close(lifeline)
        theirs.close()

    def send(self, message: bytes) -> None:
        """In order, and without waiting, since a frozen child takes nothing. If it fails, so does the next read."""
        self._writer.submit(self.connection.send_bytes, message)

    def limit_reads(self, seconds: float) -> None:
        """A child may freeze halfway through a message."""
        limit_waits(self.connection, socket.SO_RCVTIMEO, seconds)

    def kill(self) -> str:
        """End the child and its process group, and say how the child ended. Harmless to repeat."""
        if self._status is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._status = self._process.wait()
            self._writer.shutdown(cancel_futures=True)
            self.connection.close()
            os.close(self._lifeline)
            # A process that has shared device memory and is killed leaves torch's count of its users behind.
            for file in Path("/dev/shm").glob(f"torch_{self.pid}_*"):
                file.unlink(missing_ok=True)
        status = self._status
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def limit_waits(connection: Connection, option: int, seconds: float) -> None:
    """A read (SO_RCVTIMEO) or a write (SO_SNDTIMEO) that gets nowhere for this long then raises BlockingIOError."""
    with socket.socket(fileno=os.dup(connection.fileno())) as own:
        limit = struct.pack("ll", *divmod(max(1, int(min(seconds, 1e6) * 1e6)), 10**6))
        own.setsockopt(socket.SOL_SOCKET, option, limit)


def _kill_group_on_close(pipe: int, group: int) -> None:
    """Have Linux send the signal itself: that works on a child that is stopped, or that never lets go of the GIL."""
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def run_child(job: int, connection: int, lifeline: int) -> None:
    # The target gets a duplicate, so that the parent sees the connection close only once the exit status is known.
    os.set_inheritable(connection, False)
    duplicate = Connection(os.dup(connection))

    def follow_parent() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    def become_ordinary() -> None:
        """A fork of the child must die of `terminate()`, and must not hide the child's death from the parent."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not duplicate.closed:
            duplicate.close()
            os.close(connection)

    threading.Thread(target=follow_parent, daemon=True).start()
    # Job schedulers signal every process at once, and the parent needs its children in order to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=become_ordinary)
    try:
        with os.fdopen(job, "rb") as file:
            sys.path[:] = pickle.load(file)
            from tailrace.child import set_up

            set_up(pickle.load(file))
            target = pickle.load(file)
        target(duplicate)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An ordinary exit would wait for the target's threads, and the parent would wait with it.


if __name__ == "__main__":
    run_child(*map(int, sys.argv[1:]))
