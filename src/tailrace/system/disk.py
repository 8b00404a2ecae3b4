"""Writing so that a crash leaves the old or the new and nothing between, and reading what may be damaged."""

import ctypes
import errno
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash
from safetensors import SafetensorError

from tailrace.errors import InputError, RunError

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE_S, RETRY_S = 120.0, 0.5
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Damaged(InputError):
    pass


class Patience:
    """Waits for a disk that is full or failing, since another job may be about to free it."""

    def __init__(self, place: Path, limit_s: float = PATIENCE_S) -> None:
        self._place, self._limit_s = place, limit_s
        self._used_up = False  # a run that is failing for this cause does not wait again for each of its last writes

    def write(self, write: Callable[[], T]) -> T:
        """Call `write` until it succeeds. It must be harmless to repeat."""
        deadline = None
        while True:
            try:
                return write()
            except OSError as error:
                deadline = self.allow_retry(error, deadline)
            time.sleep(RETRY_S)

    def allow_retry(self, error: OSError, deadline: float | None) -> float:
        """Return the deadline of a write that has failed, which has none at its first failure, or raise `RunError`."""
        passing = error.errno in _PASSING and not self._used_up
        if passing and deadline is None:
            log.warning("cannot write to %s: %s. Trying again for %g s.", self._place, error.strerror, self._limit_s)
            return time.monotonic() + self._limit_s
        if passing and deadline is not None and time.monotonic() < deadline:
            return deadline
        self._used_up |= passing
        raise RunError(f"cannot write to {error.filename or self._place}: {error.strerror}") from None


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def make_durable(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(target: Path, content: bytes, *, private: bool = False) -> None:
    """Only its owner can read a private file, from its first byte on."""
    draft = target.with_suffix(".partial")
    draft.unlink(missing_ok=True)
    try:
        draft.touch(0o600 if private else 0o666)
        draft.write_bytes(content)
        make_durable(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def append(file: Path, content: bytes) -> None:
    """Add all of it to the file, or raise and add nothing."""
    with file.open("ab", buffering=0) as stream:
        size = stream.tell()
        try:
            while content:
                content = content[stream.write(content) :]
        except OSError:
            stream.truncate(size)
            raise


def cut_to_whole_lines(file: Path, most_bytes: int | None = None) -> None:
    """Remove a torn last line, which would otherwise spoil the next one too."""
    with file.open("a+b") as stream:
        stream.seek(0)
        stream.truncate(stream.read(most_bytes).rfind(b"\n") + 1)


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one act. Returns False, having changed nothing, where the file system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextmanager
def creating(target: Path) -> Iterator[Path]:
    """Give an empty folder that becomes `target`, which must not exist, if the block succeeds."""
    draft = target.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in (*draft.iterdir(), draft):
            make_durable(path)
        draft.rename(target)
        make_durable(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def reading(file: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, msgspec.DecodeError, SafetensorError) as error:
        raise Damaged(f"{file} is damaged ({error}). {remedy}".rstrip()) from None


def read_lines(file: Path, kind: type[T]) -> list[T]:
    """Read a log that may not have begun, and whose last line may be torn by a kill or still be on its way.

    A damaged line is reported and passed over, since no log is worth a resume or a report.
    """
    with reading(file):
        text = file.read_bytes() if file.exists() else b""
    decoder, found = msgspec.json.Decoder(kind), []
    for number, line in enumerate(text.split(b"\n")[:-1], 1):
        try:
            found.append(decoder.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if line.strip():
                _report_once(file, number)
    return found


@cache
def _report_once(file: Path, line: int) -> None:
    log.warning("line %d of %s is damaged, and is left out", line, file)


class _Versioned(msgspec.Struct):
    format: int


def require_format(file: Path, known: int) -> None:
    if (found := msgspec.json.decode(file.read_bytes(), type=_Versioned).format) > known:
        raise InputError(f"{file} has format {found}, and this Tailrace reads up to {known}: upgrade Tailrace")
