"""The checks that need no torch, and so still work where it cannot be imported."""

import mmap
import os
import platform
import resource
import shutil
import sys
import time
from importlib import metadata

from packaging.requirements import Requirement

from tailrace.doctor.examiners import Failure, Place
from tailrace.system.extras import install_command
from tailrace.system.resources import free_memory, usable_cores, usable_memory
from tailrace.usercode.sandbox import Programs, Sandbox, Unavailable, bubblewrap

_FOR_DEVELOPERS = {"dev", "bench"}
_SHARED_BYTES = 128 << 20  # twice what a container's /dev/shm has by default


def versions(place: Place) -> str:
    """pip only warns when a later install replaces a package with one that Tailrace cannot use."""
    packages = (f"{name} {_version(name) or 'not installed'}" for name in ("tailrace", "torch", "transformers"))
    summary = f"{', '.join(packages)}, Python {platform.python_version()}, {platform.platform()}"
    if unmet := [need for need in _needs("") if not _met(need)]:
        found = ", ".join(f"{need.name} is {_version(need.name) or 'not installed'}" for need in unmet)
        raise Failure(f"{found}: pip install {' '.join(repr(str(need)) for need in unmet)}. There is {summary}")
    return summary


def extras(place: Place) -> str:
    """Nothing is imported, since that alone can start a server or wake a driver. A missing extra is no fault."""
    if not _version("tailrace"):
        return "unknown, since tailrace itself is not installed"
    present, missing = [], []
    for extra in sorted({*metadata.metadata("tailrace").get_all("Provides-Extra", ())} - _FOR_DEVELOPERS):
        if all(map(_met, needs := _needs(extra))):
            present.append(f"{extra} ({', '.join(f'{need.name} {_version(need.name)}' for need in needs)})")
        else:
            missing.append(f"{extra} ({install_command(extra)})")
    return f"installed: {', '.join(present) or 'none'}; missing: {', '.join(missing) or 'none'}"


def resources(place: Place) -> str:
    disk, files = shutil.disk_usage("."), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return (
        f"{usable_cores()} cores to use, {free_memory() / 2**30:.1f} of {usable_memory() / 2**30:.1f} GiB of memory "
        f"free, {disk.free / 2**30:,.1f} GiB of disk free here, up to {files:,} open files"
    )


def shared_memory(place: Place) -> str:
    if sys.platform != "linux":
        return "used only on Linux; here sockets carry everything"
    with os.fdopen(os.memfd_create("tailrace-doctor"), "r+b") as file:
        os.posix_fallocate(file.fileno(), 0, _SHARED_BYTES)
        mmap.mmap(file.fileno(), _SHARED_BYTES).close()
    # The devices' own collective libraries keep their buffers there.
    named = f"has {shutil.disk_usage('/dev/shm').free / 2**20:,.0f} MiB free" if os.access("/dev/shm", os.W_OK) else ""
    return f"claimed and mapped {_SHARED_BYTES >> 20} MiB; /dev/shm {named or 'cannot be written to'}"


def sandbox(place: Place) -> str:
    """To have none is no fault, since only a run that scores code needs one."""
    planted = place.folder / "planted"
    planted.touch()
    try:
        with Programs(Sandbox()) as programs:
            programs.wait_until_ready()
            output = programs.run(f"import os; print(os.path.exists({str(planted)!r}))", "", time.monotonic() + 20)
    except Unavailable as error:
        return f"none, so the code scorer is refused: {error.cause}"
    if output.stdout != b"False\n":
        raise Failure(f"a program in the sandbox should not see {planted}, but its result was {output}")
    found = bubblewrap.find()
    return f"bubblewrap {'.'.join(map(str, found.version))} ({found.path}) ran Python, which saw no file of ours"


def _needs(extra: str) -> list[Requirement]:
    """Of one extra alone, or with "" of Tailrace itself."""
    needs = map(Requirement, metadata.requires("tailrace") or () if _version("tailrace") else ())
    own = (need for need in needs if (need.marker.evaluate({"extra": extra}) if need.marker else not extra))
    return [need for need in own if need.name != "tailrace"]


def _met(need: Requirement) -> bool:
    return bool(found := _version(need.name)) and need.specifier.contains(found, prereleases=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
