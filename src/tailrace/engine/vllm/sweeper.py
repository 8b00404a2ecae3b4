"""Removing the files which vLLM would leave behind when it is killed.

vLLM keeps sockets and a rendezvous file in the temporary folder, and with several ranks it names shared memory.
Python's own tracker would remove some of that, but it dies with the worker. So every such name gets a mark, and the
worker's keeper is told to remove whatever has that mark before any of it exists.
"""

import glob
import multiprocessing
import os
import secrets
import shutil
import tempfile
from multiprocessing import shared_memory
from pathlib import Path

from tailrace.system.child import remove_at_end

_SHARED = Path("/dev/shm")
_MARK_VARIABLE = "TAILRACE_VLLM_MARK"


class Sweeper:
    def __init__(self) -> None:
        self._mark = os.environ[_MARK_VARIABLE] = secrets.token_hex(6)
        self.folder = Path(tempfile.gettempdir(), f"tailrace-vllm-{self._mark}")
        """Only this user may enter it. It goes when this process does, and its name has the mark."""
        remove_at_end(glob.escape(str(self.folder)))
        remove_at_end(f"{_SHARED}/*{self._mark}*")
        self.folder.mkdir(mode=0o700)
        mark_shared_memory()

    def started(self) -> None:
        """All ranks have mapped the shared memory, which therefore needs its names no longer."""
        for segment in _SHARED.glob(f"*{self._mark}*"):
            segment.unlink(missing_ok=True)

    def close(self) -> None:
        self.started()
        shutil.rmtree(self.folder, ignore_errors=True)


def mark_shared_memory() -> None:
    """Puts the mark in the names that this process gives to segments and semaphores. Each rank must call it too."""
    if mark := os.environ.get(_MARK_VARIABLE):
        # Python has no public way to do either.
        shared_memory._make_filename = lambda: f"/psm_{mark}_{secrets.token_hex(4)}"  # type: ignore[attr-defined]
        multiprocessing.current_process()._config["semprefix"] = f"/mp-{mark}"  # type: ignore[attr-defined]
