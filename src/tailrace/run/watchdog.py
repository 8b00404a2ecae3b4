"""Telling a worker that is slow from one that is stuck, as in a kernel that never returns.

A heartbeat cannot tell them apart, since it has a thread of its own. So that thread looks at the others. A thread is
advancing if it is at another place in Tailrace's code than at the last look, or has called `tick`. Whatever it does
inside one call into other code does not count, be that sleeping or spinning.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_PACKAGE = str(Path(__file__).parents[1]) + "/"


@dataclass
class _Watch:
    ticks: int = 0
    waiting: bool = False
    position: object = None
    looks: int = 0
    """Looks in a row that have found the thread at that position."""


class Stuck(NamedTuple):
    looks: int
    place: str


_watches: dict[int, _Watch] = {}  # by thread


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Watch the calling thread."""
    _watches[threading.get_ident()] = _Watch()
    try:
        yield
    finally:
        del _watches[threading.get_ident()]


def tick() -> None:
    """Show that the calling thread is advancing, in a loop that spends nearly all its time in one call."""
    if watch := _watches.get(threading.get_ident()):
        watch.ticks += 1


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Excuse a wait for another process. The supervisor keeps its deadline, by watching that process."""
    watch = _watches.get(threading.get_ident(), _Watch())
    before = watch.waiting
    watch.waiting = True
    try:
        yield
    finally:
        watch.waiting = before


def look(progress: int) -> Stuck:
    """Find the watched thread that has stood still for longest. Any change in `progress` counts as advancing."""
    frames, worst = sys._current_frames(), Stuck(0, "")
    for thread, watch in _watches.copy().items():
        if (frame := frames.get(thread)) is None:
            continue
        ours = _innermost_of_ours(frame)
        position = (id(ours), ours.f_lasti, watch.ticks, progress, len(sys.modules))
        watch.looks = watch.looks + 1 if position == watch.position and not watch.waiting else 0
        watch.position = position
        if watch.looks > worst.looks:
            worst = Stuck(watch.looks, f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})")
    return worst


def _innermost_of_ours(frame: FrameType) -> FrameType:
    while frame.f_back and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame
