"""Why a run is to save and stop: an error, Ctrl-C, SIGTERM or SIGHUP. A second Ctrl-C stops it at once."""

import contextlib
import os
import signal
import threading
from typing import Any, Self


def stop_signals() -> list[signal.Signals]:
    """Under `nohup`, SIGHUP stays ignored."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


class Stopping:
    def __init__(self) -> None:
        self.error: Exception | None = None
        """The first, since later ones may only follow from it."""
        self._signalled = False
        self._previous: dict[int, Any] = {}

    @property
    def requested(self) -> bool:
        return self._signalled or self.error is not None

    def fail(self, error: Exception) -> None:
        self.error = self.error or error

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in stop_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        # Only a person's second Ctrl-C gives up the checkpoint. Job schedulers and wrappers repeat SIGTERM.
        if self._signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signalled = True
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping: finishing the step and saving. Press Ctrl-C again to stop without saving.\n")
