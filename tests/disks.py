"""Small disks that really fill up. Mounting one needs root, or a mount namespace as under tests/sealed.py."""

import contextlib
import os
import shutil
import subprocess
import threading


@contextlib.contextmanager
def mounted(folder, size):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True, capture_output=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def full(disk):
    """Another job takes all the room, and whatever is freed meanwhile."""
    file, done = disk / "filler", threading.Event()

    def fill():
        with contextlib.suppress(OSError):
            if free := shutil.disk_usage(disk).free:
                os.posix_fallocate(filler.fileno(), file.stat().st_size, free)

    def keep_filling():
        while not done.wait(0.005):
            fill()

    with file.open("wb") as filler:
        while shutil.disk_usage(disk).free:
            fill()
        (thread := threading.Thread(target=keep_filling)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            file.unlink()
