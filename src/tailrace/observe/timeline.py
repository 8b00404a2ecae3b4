"""What every worker was doing, and when: one line of timeline.jsonl for each change."""

import time
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from tailrace.system.disk import cut_to_whole_lines

Work = Literal["starting", "generating", "scoring", "training", "syncing", "saving", "idle"]
State = Work | Literal["dead", "ended"]


class Change(msgspec.Struct, omit_defaults=True, gc=False):
    time_s: float
    """Since the first launch, not counting the time for which the run was stopped."""
    role: str
    rank: int
    state: State
    cause: str = ""
    """Of a death."""


class Timeline:
    """Unlike the other logs it is never cut back to a checkpoint, since the deaths that lead there are its point."""

    def __init__(self, file: Path, earlier: list[Change], scrub: Callable[[str], str] = str) -> None:
        """`scrub` hides the secrets in a cause."""
        self._scrub, self._unwritten = scrub, b""
        self.resumed = bool(earlier)
        self.states: dict[tuple[str, int], State] = {(change.role, change.rank): change.state for change in earlier}
        self.deaths: Counter[str] = Counter()
        """By role, since this launch."""
        self._zero = time.monotonic() - (earlier[-1].time_s if earlier else 0)
        cut_to_whole_lines(file, None if earlier else 0)
        self._file = file.open("ab", buffering=0)
        for (role, rank), state in self.states.items():
            if state not in ("dead", "ended"):
                self.mark(role, rank, "dead", "the whole run was killed")
                self.mark(role, rank, "ended")
        self.deaths.clear()

    def mark(self, role: str, rank: int, state: State, cause: str = "") -> None:
        if state != self.states.get((role, rank)):
            self.states[role, rank] = state
            self.deaths[role] += state == "dead"
            change = Change(round(time.monotonic() - self._zero, 3), role, rank, state, cause and self._scrub(cause))
            self._write(msgspec.json.encode(change) + b"\n")

    def keep_only(self, wanted: Container[tuple[str, int]]) -> None:
        """A dead worker that is no longer wanted will never be replaced."""
        for worker, state in self.states.items():
            if state == "dead" and worker not in wanted:
                self.mark(*worker, "ended")

    def _write(self, line: bytes) -> None:
        """It must not raise, as workers are marked while a run is ending. What a full disk refuses is kept."""
        self._unwritten += line
        with suppress(OSError):
            while self._unwritten and not self._file.closed:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def close(self) -> None:
        self._write(b"")
        self._file.close()
