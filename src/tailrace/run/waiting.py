"""How the training loop waits without holding up anything else.

The loop is a generator. When it has to wait it yields what for, and the supervisor handles events before resuming it.
"""

import time
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")

Waiting = Generator[str, None, T]
"""Work that may have to wait, and then returns a `T`. Call it with `yield from`."""


def until(waiting_for: str, condition: Callable[[], object]) -> Waiting[None]:
    while not condition():
        yield waiting_for


def pause(waiting_for: str, seconds: float) -> Waiting[None]:
    end = time.monotonic() + seconds
    yield from until(waiting_for, lambda: time.monotonic() > end)
