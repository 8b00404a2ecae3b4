"""The inside of a child: what it does before its target, and what the target may ask of it."""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection

from tailrace.system.child.keeper import STOP_SIGNALS, signal_on_close
from tailrace.system.child.output import discard_lost_output, ignore_write_errors
from tailrace.system.collector import collector_paused

Setup = Callable[[], object]

_own_setup: Setup | None = None
_next_setup: ContextVar[Setup | None] = ContextVar("setup", default=None)
_leftovers: int | None = None


@contextmanager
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


def next_setup() -> Setup | None:
    return _next_setup.get() or _own_setup


def remove_at_end(pattern: str) -> None:
    """Has the keeper remove what matches this glob pattern, however this process ends. Only a child has a keeper."""
    if _leftovers is not None:
        with suppress(BrokenPipeError):
            os.write(_leftovers, os.fsencode(pattern) + b"\0")


def run_child(job: int, connection: int, lifeline: int, leftovers: int | None) -> None:
    global _leftovers
    _leftovers = leftovers
    # The target gets a duplicate, so that the parent sees the connection close only once the exit status is known.
    os.set_inheritable(connection, False)
    duplicate = Connection(os.dup(connection))
    # A handler, unlike SIG_IGN, does not pass to the programs that the child runs. Under nohup, SIG_IGN should.
    handled = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]

    def become_ordinary() -> None:
        """A fork of the child must die of `terminate()`, and must not hide the child's death from the parent."""
        for number in set(handled) - {signal.SIGINT}:
            signal.signal(number, signal.SIG_DFL)
        if not duplicate.closed:
            duplicate.close()
            os.close(connection)

    for number in handled:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(after_in_child=become_ordinary)
    # The group ends with the parent even if the keeper has gone, and even if it is stopped or holds on to the GIL.
    signal_on_close(lifeline, -os.getpid(), signal.SIGKILL)
    threading.Thread(target=_follow_parent, args=(lifeline,), daemon=True).start()
    ignore_write_errors()
    try:
        with os.fdopen(job, "rb") as file:
            file.seek(0)
            sys.path[:] = pickle.load(file)
            set_up(pickle.load(file))
            with collector_paused():
                target = pickle.load(file)
        target(duplicate)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An ordinary exit would wait for the target's threads, and the parent would wait with it.


def _follow_parent(lifeline: int) -> None:
    discard_lost_output(until_readable=lifeline)
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
