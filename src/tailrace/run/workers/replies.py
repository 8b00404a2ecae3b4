"""Bringing what tools and environments return, in other threads, to the engine's thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count

from tailrace.tools import Outcome

Event = Callable[[], None]


class Replies:
    """The engine's thread must call whatever is handed to `post`.

    In lockstep, replies go in together once the engine has nothing else to do. What it batches then never depends on
    which came first, so a synchronous run repeats exactly.
    """

    def __init__(self, post: Callable[[Event], None], engine_busy: Callable[[], bool], *, lockstep: bool) -> None:
        self._post, self._engine_busy, self._lockstep = post, engine_busy, lockstep
        self._keys = count()
        self._missing: dict[int, int] = {}
        self._ready: dict[int, Event] = {}
        self._stopped = False

    def wait_for(self, futures: Sequence[Future[Outcome]], then: Callable[[list[Outcome]], None]) -> None:
        self._missing[key := next(self._keys)] = len(futures)
        arrived = partial(self._arrived, key, lambda: then([future.result() for future in futures]))
        for future in futures:
            future.add_done_callback(lambda _: None if self._stopped else self._post(arrived))

    def stop(self) -> None:
        """Outcomes that come from now on are dropped. Any thread may call it."""
        self._stopped = True

    def deliver(self) -> None:
        """Call it after each step of the engine, too."""
        if not (self._lockstep and (self._missing or self._engine_busy())):
            for key in sorted(self._ready):
                self._ready.pop(key)()

    def _arrived(self, key: int, then: Event) -> None:
        self._missing[key] -= 1
        if not self._missing[key]:
            del self._missing[key]
            self._ready[key] = then
            self.deliver()
