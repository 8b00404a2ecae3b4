"""Offering a queue's address to descendants.

The environment would be the usual way, but it is copied when a process starts: a pool or a fork server that started
earlier would have no address, or that of a closed queue. It would also hand the secret to every program that is run. So
the address is kept in a file in memory, which descendants read through /proc. The kernel allows that to the same user
only, and the file goes when its process does.
"""

import contextlib
import os
from pathlib import Path

import psutil

ADDRESS_VARIABLE = "TAILRACE_QUEUE_ADDRESS"
_HOLDER_VARIABLE = "_TAILRACE_QUEUE_HOLDER"  # a process id, for a descendant whose own parent has gone
_FILE_NAME = "tailrace-address-of-queue"


class Offer:
    """Lasts until `withdraw`. Without Linux's /proc, the environment has to do."""

    def __init__(self, address: str) -> None:
        self._descriptor = None
        if hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create(_FILE_NAME)
            os.fchmod(self._descriptor, 0o600)
            os.write(self._descriptor, address.encode())
            self._variable, value = _HOLDER_VARIABLE, str(os.getpid())
        else:
            self._variable, value = ADDRESS_VARIABLE, address
        self._pid, self._before = os.getpid(), os.environ.get(self._variable)
        os.environ[self._variable] = value

    def withdraw(self) -> None:
        """In a forked child, this leaves the parent's offer standing."""
        own = self._pid == os.getpid()
        if self._descriptor is not None:
            if own:
                os.ftruncate(self._descriptor, 0)  # forked children have it open too
            os.close(self._descriptor)
        if own:
            os.environ.pop(self._variable, None)
            if self._before is not None:
                os.environ[self._variable] = self._before


def find() -> str | None:
    """Returns the address that the nearest ancestor offers."""
    holders = []
    with contextlib.suppress(psutil.Error):
        holders += [parent.pid for parent in psutil.Process().parents()]
    if (named := os.environ.get(_HOLDER_VARIABLE, "")).isdecimal():
        holders.append(int(named))
    return next(filter(None, map(_offered_by, holders)), None)


def _offered_by(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        folder = Path(f"/proc/{pid}/fd")
        if folder.stat().st_uid != os.geteuid():  # root could read any user's
            return None
        for link in folder.iterdir():
            with contextlib.suppress(OSError):  # closed meanwhile
                if link.readlink().name.startswith(f"memfd:{_FILE_NAME}") and (address := link.read_text()):
                    return address
    return None
