import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest

from tailrace.run.fleet.local import LocalLauncher
from tests import disks
from tests.run.harness import Run


@pytest.fixture(scope="session")
def launcher():
    with LocalLauncher("cpu") as launcher:
        yield launcher


@pytest.fixture
def run(tmp_path, tiny_model, launcher, monkeypatch):
    """The runs that are made from Python share a launcher, which spares each the import of torch and transformers."""
    monkeypatch.setattr("tailrace.api._launcher", lambda _: contextlib.nullcontext(launcher))
    shared_memory = set(Path("/dev/shm").glob("*"))
    with contextlib.closing(Run(tmp_path, tiny_model())) as run:
        yield run
    deadline = time.monotonic() + 120
    while left := abandoned(set(Path("/dev/shm").glob("*")) - shared_memory):
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def abandoned(files):
    """Not those that a test beside this one has mapped. A semaphore is mapped under another name, so go by inode."""
    left, mapped = [], set()
    for maps in Path("/proc").glob("[0-9]*/maps") if files else ():
        with contextlib.suppress(OSError):
            if maps.parent.name != str(os.getpid()):
                mapped |= {int(line.split()[4]) for line in maps.read_text().splitlines() if " /dev/shm/" in line}
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            left += [file] * (file.stat().st_ino not in mapped)
    return left


@pytest.fixture
def small_disk(tmp_path, request):
    """small_disk(size) -> the folder of a disk with that many bytes."""
    with contextlib.ExitStack() as stack:

        def mount(size):
            try:
                return stack.enter_context(disks.mounted(tmp_path / "disk", size))
            except subprocess.CalledProcessError as error:
                (pytest.fail if request.config.getoption("--all-backends") else pytest.skip)(error.stderr.decode())

        yield mount
