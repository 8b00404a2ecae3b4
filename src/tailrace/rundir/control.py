"""`tailrace status` and `tailrace scale`. They talk to a live run through two small files in its directory."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from tailrace.errors import InputError, RunError

MOST_WORKERS = 1024

_ROLES = {"rollout": "rollout", "train": "trainer"}
_ANSWER_S = 120.0


class WorkerState(msgspec.Struct):
    role: str
    rank: int
    pid: int | None
    host: str
    version: int | None
    activity: str


class ScaleReply(msgspec.Struct):
    """To the latest request to scale."""

    request: str = ""
    refusal: str | None = None


class Snapshot(msgspec.Struct):
    step: int
    last_step: int
    version: int
    """The newest that is published."""
    waiting_for: str
    queue: dict[str, int]
    workers: list[WorkerState]
    reply: ScaleReply
    written_at: float = msgspec.field(default_factory=time.time)


class Request(msgspec.Struct):
    id: str
    sizes: dict[str, int]


class Control:
    def __init__(self, run_dir: Path) -> None:
        self._dir = run_dir
        self._status, self._request = run_dir / "status.json", run_dir / "scale.json"

    def lock(self) -> FileLock:
        return FileLock(self._dir / ".lock")

    def clear(self) -> None:
        for file in (self._status, self._request):
            file.unlink(missing_ok=True)
            file.with_suffix(".partial").unlink(missing_ok=True)

    def show(self, snapshot: Snapshot) -> None:
        with suppress(OSError):  # the disk may be full, and the next one comes soon
            _write(self._status, snapshot)

    def snapshot(self) -> Snapshot | None:
        """The last one shown, which a run that was killed leaves behind."""
        try:
            return msgspec.json.decode(self._status.read_bytes(), type=Snapshot)
        except (FileNotFoundError, msgspec.DecodeError):  # it is not synced, so a machine's crash can empty it
            return None

    def request(self) -> Request | None:
        try:
            return msgspec.json.decode(self._request.read_bytes(), type=Request)
        except (OSError, msgspec.DecodeError):
            return None

    def status(self) -> str:
        if (state := self._live()) is None:
            return "The run is starting."
        age_s = time.time() - state.written_at
        queue = "{queue/unfinished} groups under way, {queue/ready} ready to train, {queue/bytes:,} bytes"
        lines = [
            f"step {state.step}/{state.last_step}, version {state.version} published; waiting for {state.waiting_for}",
            f"queue: {queue.format_map(state.queue)}",
            *([f"This is {age_s:.0f} s old: the run is suspended, or busy with its disk."] if age_s > 10 else []),
        ]
        table = [("worker", "pid", "host", "version", "doing")] + [
            (f"{w.role} {w.rank}", str(w.pid or ""), w.host, "" if w.version is None else str(w.version), w.activity)
            for w in sorted(state.workers, key=lambda worker: (worker.role, worker.rank))
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join([*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)])

    def scale(self, words: list[str]) -> None:
        """Returns once the run has taken the request."""
        request = Request(secrets.token_hex(8), dict(map(_size, words)))
        deadline = time.monotonic() + _ANSWER_S
        if self._live() is None:
            raise InputError(f"the run in {self._dir} is still starting")
        with FileLock(self._dir / ".scale-lock", timeout=_ANSWER_S):
            _write(self._request, request)
            while (state := self._live()) is None or state.reply.request != request.id:
                if time.monotonic() > deadline:
                    self._request.unlink(missing_ok=True)
                    raise RunError(f"the run in {self._dir} did not answer within {_ANSWER_S:g} s")
                time.sleep(0.1)
        if state.reply.refusal:
            raise InputError(state.reply.refusal)

    def _live(self) -> Snapshot | None:
        if not (self._dir / "run.json").exists():
            raise InputError(f"{self._dir} is not a run directory: it has no run.json")
        try:
            with self.lock().acquire(blocking=False):
                raise InputError(f"no run is going in {self._dir}")
        except Timeout:
            pass
        return self.snapshot()


def _size(word: str) -> tuple[str, int]:
    key, _, number = word.partition("=")
    if key not in _ROLES or not (number.isdecimal() and len(number) < 9 and 1 <= int(number) <= MOST_WORKERS):
        raise InputError(f"{word} is not rollout=N or train=N, with N from 1 to {MOST_WORKERS}")
    return _ROLES[key], int(number)


def _write(file: Path, content: msgspec.Struct) -> None:
    (draft := file.with_suffix(".partial")).write_bytes(msgspec.json.encode(content))
    draft.replace(file)
