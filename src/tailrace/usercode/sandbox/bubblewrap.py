"""bubblewrap's command line: what exists inside a sandbox, and whose it is."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tailrace.usercode.sandbox.rules import SCRATCH_BYTES, Unavailable, package_paths

PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()  # outside any virtual environment
SCRATCH = "/tmp"

_SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
_NAMESPACES = ("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")


class Bubblewrap(NamedTuple):
    path: str
    version: tuple[int, ...]
    changes_user: bool
    """Root runs the code as a user that owns nothing, since Linux does not limit root's processes."""

    def command(self, packages: tuple[str, ...]) -> list[str]:
        """When the first process in the sandbox ends, Linux kills the others. It ends with the thread that ran this."""
        command = [self.path, *_NAMESPACES, "--hostname", "sandbox", "--die-with-parent", "--new-session"]
        if self.changes_user:
            command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            command += ["--unshare-user", *(["--cap-drop", "ALL"] if os.getuid() == 0 else [])]
        size = ["--size", str(SCRATCH_BYTES)] if self.version >= (0, 7) else []
        command += [*size, "--perms", "1777", "--tmpfs", SCRATCH, "--chdir", SCRATCH]
        return [*command, *_files(packages), "--remount-ro", "/"]


@cache
def find() -> Bubblewrap:
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    path = shutil.which("bwrap") or shutil.which("bwrap", path=PYTHON.parent)
    if path is None:
        raise Unavailable("bwrap is not on the PATH. Install the package bubblewrap, with apt, dnf or conda")
    said = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=60).stdout
    version = tuple(int(part) for part in said.rpartition(" ")[2].strip().split(".") if part.isdecimal())
    if version < (0, 5):
        raise Unavailable(f"it needs bubblewrap 0.5 or later, and {path} says {said.strip()!r}")
    return Bubblewrap(path, version, changes_user=_is_full_root())


def _is_full_root() -> bool:
    """Whether this process has every user id, and may make namespaces. Root in a container often has only one."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    needed = 1 << 6 | 1 << 7 | 1 << 12 | 1 << 21  # CAP_SETGID, CAP_SETUID, CAP_NET_ADMIN and CAP_SYS_ADMIN
    if os.getuid() != 0 or int(status["CapEff"], 16) & needed != needed:
        return False
    users = Path("/proc/self/uid_map")
    return not users.exists() or users.read_text().split() == ["0", "0", str(2**32 - 1)]


@cache
def _files(packages: tuple[str, ...]) -> list[str]:
    """Python and the system's libraries are there to read. Installed packages are not, since some hold data sets."""
    libraries = [Path(prefix, name) for prefix in (sys.base_prefix, PYTHON.parents[1]) for name in ("lib", "lib64")]
    arguments: list[str] = []
    shown: list[Path] = []
    for path in [*map(Path, _SYSTEM), *libraries, PYTHON]:
        if not path.exists() or any(map(path.is_relative_to, shown)):
            continue
        if path.is_symlink() and path.resolve() in shown:
            arguments += ["--symlink", str(path.resolve()), str(path)]
        else:
            arguments += _bind("--ro-bind", path)
            shown.append(path)
    hidden = [str(path) for folder in shown for path in folder.glob("python3*/*-packages") if not path.is_symlink()]
    for folder in hidden:
        arguments += ["--tmpfs", folder]
    for package in package_paths(packages):
        arguments += _bind("--ro-bind", package)
    for folder in hidden:
        arguments += ["--remount-ro", folder]
    for device in ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
        arguments += _bind("--dev-bind", Path(device))
    for stream in ("stdin", "stdout", "stderr"):
        arguments += ["--symlink", f"{SCRATCH}/.{stream}", f"/dev/{stream}"]
    arguments += ["--symlink", SCRATCH, "/dev/shm"]
    # There is no /proc, but the dynamic linker reads this link to find libraries that lie beside Python.
    return [*arguments, "--dir", "/proc/self", "--symlink", str(PYTHON), "/proc/self/exe"]


def _bind(option: str, path: Path) -> list[str]:
    """The folders that bubblewrap makes for a mount by itself are closed to other users."""
    return ["--dir", str(path.parent), option, str(path), str(path)]
