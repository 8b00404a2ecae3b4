"""Standard output and error that may go away, as when a terminal closes or a pipe's reader ends."""

import io
import os
import select
import sys
from typing import Any


class _Lossy(io.FileIO):
    """Drops what cannot be written. A `print` is no reason for a worker or a reward function to fail."""

    def write(self, data: Any) -> int:
        try:
            written = super().write(data)
        except OSError:
            written = None
        return memoryview(data).nbytes if written is None else written


def ignore_write_errors() -> None:
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if usual := getattr(sys, f"__{name}__"):
            raw = _Lossy(descriptor, "w", closefd=False)
            stream = io.TextIOWrapper(raw, usual.encoding, usual.errors, write_through=True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


def discard_lost_output(until_readable: int) -> None:
    """Puts /dev/null in the place of an output as soon as it goes, for the sake of C libraries and of subprocesses."""
    events = select.poll()
    events.register(until_readable, select.POLLIN)
    for descriptor in (1, 2):
        events.register(descriptor, 0)  # a hang-up or an error is reported in any case
    while until_readable not in (happened := dict(events.poll())):
        for descriptor, event in happened.items():
            events.unregister(descriptor)
            if event != select.POLLNVAL:
                with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), descriptor)
