"""A worker's side of `reward.max_concurrent`. Each call waits here for a place, before its time begins."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Limit:
    """Whoever keeps the places is told of each `ask` and `release`, and calls `grant`. Any thread may use it."""

    def __init__(self, ask: Callable[[], None], release: Callable[[], None]) -> None:
        self._ask, self._release = ask, release
        self._waiting: deque[Callable[[], Future[Any]]] = deque()

    def run(self, start: Callable[[], Future[Any]]) -> None:
        """Call `start` once there is a place, and hold that until its future is done."""
        self._waiting.append(start)
        self._ask()

    def grant(self, places: int) -> None:
        for _ in range(places):
            self._waiting.popleft()().add_done_callback(lambda _: self._release())
