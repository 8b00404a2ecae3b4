"""All that the page shows of its runs, bar the responses."""

import os
import threading
from contextlib import suppress

import msgspec
import xxhash

from tailrace.report.comparison import Comparison, compare_validations
from tailrace.report.summary import Summary, summarise
from tailrace.rundir.directory import RunDirectory

Stamp = frozenset[tuple[str, int, int]]


class Overview(msgspec.Struct):
    runs: list[Summary]
    comparison: Comparison | None

    @classmethod
    def of(cls, runs: dict[str, RunDirectory]) -> "Overview":
        return cls([summarise(name, run) for name, run in runs.items()], compare_validations(list(runs.values())))


class LiveOverview:
    """The overview as it is now. A run that has ended is read again only once its directory changes."""

    def __init__(self, runs: dict[str, RunDirectory]) -> None:
        self._runs, self._lock = runs, threading.Lock()
        self._ended: dict[str, tuple[Stamp, Summary]] = {}

    def encoded(self) -> tuple[msgspec.Raw, str]:
        """Return it as JSON, with a tag by which a page can tell that it has it already."""
        with self._lock:
            summaries = [self._summary(name, run) for name, run in self._runs.items()]
        content = msgspec.json.encode(Overview(summaries, compare_validations(list(self._runs.values()))))
        return msgspec.Raw(content), xxhash.xxh3_64_hexdigest(content)

    def _summary(self, name: str, run: RunDirectory) -> Summary:
        stamp = _stamp(run)
        if name in self._ended and self._ended[name][0] == stamp:
            return self._ended[name][1]
        summary = summarise(name, run)
        if summary.state not in ("starting", "running"):  # Those end with a kill, which changes no file.
            self._ended[name] = stamp, summary
        return summary


def _stamp(run: RunDirectory) -> Stamp:
    found = set()
    with os.scandir(run.path) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                found.add((entry.name, entry.stat().st_size, entry.stat().st_ctime_ns))
    return frozenset(found)
