"""What holds the payloads. A backend stores blocks of bytes, and knows nothing of rows, fields or tensors."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Protocol

from tailrace.queue.layout import Block, Bytes, Span, Unit
from tailrace.queue.settings import Settings
from tailrace.system.extras import install_command

_CLASSES = {"units": "units:UnitsBackend", "mooncake": "mooncake:MooncakeBackend", "ray": "ray:RayBackend"}
_SLOWEST_BYTES_PER_S = 10e6
_first_process: dict[str, int] = {}


class BlocksMissing(Exception):
    """Storage answers, and does not have these blocks: they were freed or lost."""

    def __init__(self, ids: Sequence[int]) -> None:
        super().__init__(ids)
        self.ids = list(ids)


class Backend(Protocol):
    """The server and every client each make one, from the same settings and secret. Threads share it.

    A call raises `ConnectionError` if storage does not answer within `settings.unit_timeout_s`.
    """

    def __init__(self, settings: Settings, secret: bytes) -> None: ...

    def start(self) -> list[Unit]:
        """In the server only: bring up `settings.capacity` bytes of storage, which lasts until `close`."""

    def write(self, block: Block, parts: Sequence[Bytes]) -> int:
        """Store the parts end to end, `block.size` bytes in all, so that they outlive the writer. Returns a handle."""

    def read(self, spans: Sequence[Span]) -> list[Bytes]:
        """Each span's bytes, or `BlocksMissing`. Spans are not empty, and may be from any blocks and units.

        The buffers are the caller's own: it may write to them and keep them for ever, and no one else can tell. Each
        is aligned to 16 bytes, or at least as well as its span's start.
        """

    def free(self, unit: str, blocks: Sequence[Block]) -> None:
        """In the server only. Unknown blocks are passed over. With none, this is the check that the unit lives."""

    def close(self) -> None: ...


def open_backend(settings: Settings, secret: bytes) -> Backend:
    try:
        kind: type[Backend] = pkgutil.resolve_name(f"{__name__}.{_CLASSES[settings.backend]}")
    except ModuleNotFoundError as error:
        wanted = f"the {settings.backend} backend needs {error.name}"
        raise ImportError(f"{wanted}: {install_command(settings.backend)}") from error
    return kind(settings, secret)


def patience_s(settings: Settings, size: int) -> float:
    """For a library that shows no progress in mid-transfer, so that silence cannot be told from work."""
    return settings.unit_timeout_s + size / _SLOWEST_BYTES_PER_S


def forked(backend: str) -> bool:
    return _first_process.setdefault(backend, os.getpid()) != os.getpid()


def refuse_fork(backend: str) -> None:
    """For a library whose threads a forked child lacks. There, its calls would never return."""
    if forked(backend):
        raise RuntimeError(f"the {backend} backend does not work in a forked process; start it with spawn")
