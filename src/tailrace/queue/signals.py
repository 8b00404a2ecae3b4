"""The signals that end a serving process. They are only noted, so that none can cut a save short."""

import contextlib
import os
import signal
import time
from typing import Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """While it is entered, Ctrl-C, SIGTERM and SIGHUP set `made`, except one that is ignored, as under `nohup`."""

    def __init__(self) -> None:
        self.made = False
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}

    def wait(self, seconds: float) -> bool:
        """Sleeps unless the request has been made, and returns whether it has."""
        if not self.made:
            time.sleep(seconds)  # `signal.pause` would miss a signal that another thread is given
        return self.made

    def __enter__(self) -> Self:
        for number, handler in self._handlers.items():
            if handler != signal.SIG_IGN:
                signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        """After a request the process is about to exit, and a further signal must not change its status."""
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_IGN if self.made else handler)

    def _note(self, *_: object) -> None:
        self.made = True


def say(text: str, descriptor: int = 1) -> None:
    """Prints a line if it can. The terminal may have hung up, or the log may be on the disk that is full."""
    with contextlib.suppress(OSError):
        os.write(descriptor, os.fsencode(f"{text}\n"))
