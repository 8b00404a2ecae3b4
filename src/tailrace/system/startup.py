"""Importing torch and transformers once for a whole run.

A CPU worker needs variables that malloc and OpenMP read only as a process starts. So the `tailrace` command first
starts itself again with those. Once it has imported what the workers need, a fork of it is their fork server, and it
goes back to its own variables. A program that calls `tailrace.train` cannot be started again, and may have threads. Its
fork server is a new interpreter, which imports the same meanwhile.
"""

import ctypes
import gc
import json
import os
import platform
import sys
import threading
from contextlib import suppress
from pathlib import Path

_REPLACED = "TAILRACE_REPLACED_VARIABLES"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8

_replaced: dict[str, str | None] = {}  # what the user's environment had, while this process has a worker's


def cpu_environment() -> dict[str, str]:
    """Variables for a process that will compute on the CPU. Systems that do not know them ignore them."""
    malloc = {
        # Keep freed memory. Handed back to the kernel, it would be faulted in again by the next tensor.
        "mmap_max": 0,
        "trim_threshold": 2**40,
        # Small cached blocks keep the large ones around them from merging, and then the heap only grows.
        "tcache_count": 0,
        "mxfast": 0,
        "arena_max": 1,  # so that what the loading threads free is used again
        "hugetlb": 1,
    }
    tunables = [os.environ.get("GLIBC_TUNABLES"), *(f"glibc.malloc.{name}={value}" for name, value in malloc.items())]
    return {
        "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
        # By default OpenMP threads spin for milliseconds after each operation, on cores that another worker could use.
        "GOMP_SPINCOUNT": "30000",
    }


def restart_as_worker() -> None:
    """Replace this process by the same command with a CPU worker's variables, in which this call returns.

    It does nothing if the command is only a part of another program, which would then run twice.
    """
    if _REPLACED in os.environ:
        _replaced.update(json.loads(os.environ.pop(_REPLACED)))
        return
    words = sys.argv[1:]
    *_, program = sys.orig_argv[: -len(words)] or [""]
    if Path(program).name == "tailrace" and sys.orig_argv[-len(words) :] == words:
        variables = cpu_environment()
        variables[_REPLACED] = json.dumps({name: os.environ.get(name) for name in variables})
        with suppress(OSError):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)


def can_fork_workers() -> bool:
    """Whether a fork of this process would be as good a worker as a new interpreter."""
    return bool(_replaced) and threading.active_count() == 1


def become_supervisor() -> None:
    """End what `restart_as_worker` began, if it did."""
    if not _replaced:
        return
    gc.freeze()  # no collection, not even those at the exit, then visits the modules or copies the workers' pages
    while _replaced:
        name, value = _replaced.popitem()
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
    if platform.libc_ver()[0] == "glibc":  # it tokenises on many threads, and should give back what reading data took
        usual = {_M_TRIM_THRESHOLD: 8 << 20, _M_MMAP_THRESHOLD: 4 << 20, _M_MMAP_MAX: 1 << 16}
        for parameter, amount in (usual | {_M_ARENA_MAX: 8 * (os.cpu_count() or 1)}).items():
            ctypes.CDLL(None).mallopt(parameter, amount)
