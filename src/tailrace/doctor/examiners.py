"""The child processes that carry out checks. Imports take most of the time, so they are kept until one fails."""

import faulthandler
import os
import pkgutil
import sys
import tempfile
import threading
import time
import traceback
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tailrace.errors import InputError
from tailrace.system.child import NO_PROGRESS_BARS, Child

_DETAIL_LINES, _MESSAGE_LINES = 30, 8
_STACK_S = 10.0  # a child's clock is behind by its start-up, and one that hangs with the GIL held never answers


class Check(NamedTuple):
    name: str
    function: str
    """`module:name`. It is given a `Place`, and raises or returns what it found. Rank 0's is shown."""
    ranks: int = 1
    vital: bool = False
    """If it fails, the later ones would only fail in the same way."""


class Place(NamedTuple):
    device: str
    """As the user named it."""
    rank: int
    folder: Path
    """Empty at first, and shared by the ranks of this check."""


class Finding(NamedTuple):
    well: bool
    summary: str
    detail: str = ""


class Failure(Exception):
    """A wrong result. The message says it all, so no traceback is shown."""


class Examiners:
    def __init__(self, device: str, folder: Path, timeout_s: float) -> None:
        self._device, self._folder, self._timeout_s = device, folder, timeout_s
        self._children: list[Child] = []

    def run(self, check: Check) -> Finding:
        while len(self._children) < check.ranks:
            self._children.append(Child(partial(_serve, self._device, len(self._children), self._timeout_s)))
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        ranks, finding = self._outcome(check, folder)
        if finding.well:
            return finding
        self.close()
        logs = [log for rank in ranks if (log := _log(folder, rank)).exists()]
        printed = [line for log in logs for line in log.read_text(errors="replace").splitlines()[-_DETAIL_LINES:]]
        return finding._replace(detail="\n".join([*printed, finding.detail]).strip("\n"))

    def close(self) -> None:
        while self._children:
            self._children.pop().kill()

    def _outcome(self, check: Check, folder: Path) -> tuple[list[int], Finding]:
        """With the ranks to blame: the first to fail, for which the others would wait in vain, or all that hang."""
        deadline, findings = time.monotonic() + self._timeout_s, {}
        waiting: dict[Any, int] = {child.connection: rank for rank, child in enumerate(self._children[: check.ranks])}
        for child in self._children[: check.ranks]:
            child.send(msgspec.json.encode((check.function, str(folder))))
        while waiting:
            if not (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
                for connection in waiting:
                    connection.poll(max(0, deadline + _STACK_S - time.monotonic()))
                return list(waiting.values()), _overdue(self._timeout_s)
            rank = waiting.pop(ready[0])
            try:
                findings[rank] = msgspec.json.decode(self._children[rank].connection.recv_bytes(), type=Finding)
            except (EOFError, OSError):
                return [rank], Finding(False, f"its process {self._children[rank].kill()}")
            if not findings[rank].well:
                return [rank], findings[rank]
        return [], findings[0]


def _overdue(timeout_s: float) -> Finding:
    return Finding(False, f"did not finish in {timeout_s:g} s")


def _log(folder: Path, rank: int) -> Path:
    return folder.with_suffix(f".{rank}.log")


def _serve(device: str, rank: int, timeout_s: float, connection: Connection) -> None:
    def show_hang(thread: int) -> None:
        traceback.print_stack(sys._current_frames()[thread])
        connection.send_bytes(msgspec.json.encode(_overdue(timeout_s)))

    os.environ.update(NO_PROGRESS_BARS)
    faulthandler.enable(all_threads=False)
    while True:
        function, folder = msgspec.json.decode(connection.recv_bytes())
        with _log(Path(folder), rank).open("wb") as log:  # drivers write to the descriptors, past sys.stderr
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        (late := threading.Timer(timeout_s, show_hang, [threading.get_ident()])).start()
        finding = _carry_out(function, Place(device, rank, Path(folder)))
        late.cancel()
        connection.send_bytes(msgspec.json.encode(finding))


def _carry_out(function: str, place: Place) -> Finding:
    try:
        return Finding(True, pkgutil.resolve_name(function)(place))
    except (Failure, InputError) as error:
        summary, _, more = str(error).partition("\n")
        return Finding(False, summary, more)
    except Exception as error:
        for part in traceback.format_exception(error):  # some of torch's messages would push all the frames out
            print(*part.splitlines()[:_MESSAGE_LINES], sep="\n", file=sys.stderr)
        return Finding(False, f"{type(error).__name__}: {error}".partition("\n")[0])
