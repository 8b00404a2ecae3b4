"""What sandboxed code may use, and the two ways in which a sandbox fails."""

import importlib.util
import platform
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from tailrace.errors import InputError

FILE_BYTES = 64 << 20  # of one file, of a program's output, and of a message
SCRATCH_BYTES = 256 << 20
OPEN_FILES = 128


class Sandbox(msgspec.Struct, frozen=True):
    """The fields are the `sandbox` settings."""

    isolation: Literal["bubblewrap", "none"] = "bubblewrap"
    timeout_s: float = 6.0
    memory_mb: int = 1024
    processes: int = 16
    packages: tuple[str, ...] = ("numpy", "sortedcontainers")


class Unavailable(InputError):
    """The sandbox could not start. No untrusted code has run, so it is not that code's fault."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"the sandbox for the model's code cannot start on {platform.node()}: {self.cause}. "
            "To run that code with all your own rights instead, set sandbox.isolation=none"
        )


class Stopped(Exception):
    """The code passed a limit or its process ended, which the message says. The session is of no further use."""


@cache
def package_paths(packages: tuple[str, ...]) -> list[Path]:
    """Return the files and folders of the packages, without importing them."""
    paths = []
    for name in packages:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        if spec is None or not (spec.submodule_search_locations or spec.has_location):
            raise InputError(f"sandbox.packages: {name!r} is not the import name of an installed top-level package")
        for path in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            paths += [path.absolute(), *path.absolute().parent.glob(f"{name}.libs")]  # a wheel's shared libraries
    return paths
