"""The `async_` version of a blocking call: the same code, on a thread of its own.

Copies and backends block whoever calls them, so they have to leave the event loop anyway. What a plain thread lacks is
cancellation. Here a cancelled call ends its wait at the server, and gives back rows that arrived too late to be seen.
"""

import asyncio
import functools
import os
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from tailrace.queue.pool import Line

P = ParamSpec("P")
T = TypeVar("T")

_MAX_THREADS = 4096  # they are made on demand, and a call that waits needs one to itself


class _Call:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.cancelled = False
        self.waiting_on: Line | None = None
        self.undo: Callable[[], None] = lambda: None

    def cancel(self) -> None:
        with self.lock:
            self.cancelled = True
            if self.waiting_on:
                # Only our half is closed: the server stops waiting, and a reply that is on its way still arrives.
                self.waiting_on.broken = True
                self.waiting_on.connection.interrupt(socket.SHUT_WR)


_current: ContextVar[_Call | None] = ContextVar("call", default=None)


def async_version(function: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(function)
    async def asynchronous(*args: P.args, **kwargs: P.kwargs) -> T:
        call = _Call()

        def work() -> T:
            _current.set(call)
            return function(*args, **kwargs)

        future = _threads().submit(work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            call.cancel()
            future.add_done_callback(lambda _: call.undo())
            raise

    asynchronous.__name__ = f"async_{function.__name__}"
    return asynchronous


@contextmanager
def cancellable(line: Line) -> Iterator[None]:
    """Around a request that may wait."""
    if (call := _current.get()) is None:
        yield
        return
    call.waiting_on = line
    if call.cancelled:
        call.cancel()
    try:
        yield
    finally:
        with call.lock:
            call.waiting_on = None


def if_cancelled(undo: Callable[[], None]) -> None:
    if call := _current.get():
        call.undo = undo


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "tailrace-queue-call")


os.register_at_fork(after_in_child=_threads.cache_clear)
