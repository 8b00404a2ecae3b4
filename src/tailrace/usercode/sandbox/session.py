"""One running sandbox, seen from outside. Nothing that comes out of it is trusted."""

import importlib.util
import marshal
import math
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, Self

import psutil

from tailrace.usercode.sandbox import bubblewrap
from tailrace.usercode.sandbox.rules import (
    FILE_BYTES,
    OPEN_FILES,
    SCRATCH_BYTES,
    Sandbox,
    Stopped,
    Unavailable,
    package_paths,
)
from tailrace.usercode.sandbox.syscalls import seccomp_filter

_START_S, _END_S, _WATCH_S = 20.0, 5.0, 0.1
_OWN_PROCESSES = 2  # bubblewrap's first process, and the script
_UNUSED_USERS = range(0x7000_0000, 0x7F00_0000)  # above the ranges that systemd and container tools give out
_BOOT = "import marshal, sys; code, arguments = marshal.load(sys.stdin.buffer); exec(code); launch(*arguments)"
_PYTHON = [str(bubblewrap.PYTHON), "-S", "-P", "-B", "-X", "utf8", "-X", "int_max_str_digits=0", "-c", _BOOT]
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "PYTHONHASHSEED": "0",
    # Each thread and each arena takes address space, which is what Linux can limit.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


class Session:
    """A sandbox in which the module `script` runs. It must be closed before the thread that made it ends.

    Deadlines are by `time.monotonic`. `send` and `receive` raise Stopped at theirs, and when the code passes a limit.
    """

    def __init__(self, sandbox: Sandbox, script: str) -> None:
        self._sandbox = sandbox
        self._first: psutil.Process | None = None  # of the sandbox's own processes
        self._watch_at = math.inf  # until untrusted code can run
        self._path = list(dict.fromkeys(str(package.parent) for package in package_paths(sandbox.packages)))
        self._socket, theirs = socket.socketpair()
        self._cleanup = ExitStack()
        self._cleanup.enter_context(self._socket)
        try:
            with theirs:
                self._start(theirs, script)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise Unavailable(str(error)) from None
            raise

    def wait_until_ready(self) -> None:
        """Call this before anything else. It is apart from starting so that several sessions can start at once."""
        try:
            self.receive(time.monotonic() + _START_S)
        except Stopped as stopped:
            os.set_blocking(self._errors, False)
            said = ""
            with suppress(BlockingIOError):
                said = os.read(self._errors, 1 << 16).decode(errors="replace").strip().rpartition("\n")[2]
            if said.startswith("bwrap:"):
                said = f"{said.rstrip('.')}. If a container or AppArmor forbids namespaces, docs/code.md has the remedy"
            raise Unavailable(said or f"Python did not start in it: {stopped}") from None
        self._watch_at = time.monotonic() + _WATCH_S
        if self._sandbox.isolation != "none":
            info = re.search(rb'"child-pid": *(\d+)', os.read(self._info, 4096))
            assert info
            self._first = psutil.Process(int(info[1]))

    def send(self, message: bytes, deadline: float) -> None:
        self._write(len(message).to_bytes(4) + message, deadline)

    def receive(self, deadline: float, most_bytes: int = FILE_BYTES) -> bytes:
        length = int.from_bytes(self._read(4, deadline))
        if length > most_bytes:
            raise Stopped("it returned too much")
        return self._read(length, deadline)

    def close(self) -> None:
        """Kill all that runs in the sandbox, and wait until it has gone."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, theirs: socket.socket, script: str) -> None:
        sandbox, user = self._sandbox, None
        limits = {"RLIMIT_CORE": 0, "RLIMIT_FSIZE": FILE_BYTES, "RLIMIT_NOFILE": OPEN_FILES}
        if sys.platform == "linux":
            limits["RLIMIT_AS"] = sandbox.memory_mb << 20
        with ExitStack() as handed:
            self._errors, errors = _pipe(self._cleanup, handed)
            if sandbox.isolation == "none":
                command, inherited = [], []
                scratch = folder = tempfile.mkdtemp(prefix="tailrace-scratch-")
                self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            else:
                scratch, folder = bubblewrap.SCRATCH, "/"
                found = bubblewrap.find()
                user = secrets.choice(_UNUSED_USERS) if found.changes_user else None
                if found.changes_user:
                    limits["RLIMIT_NPROC"] = sandbox.processes + _OWN_PROCESSES - 1  # bubblewrap's stays root's
                elif _counts_processes_by_namespace():
                    limits["RLIMIT_NPROC"] = sandbox.processes + _OWN_PROCESSES
                self._info, info = _pipe(self._cleanup, handed)
                with ExitStack() as written:
                    seccomp, end = _pipe(handed, written)
                    os.write(end, seccomp_filter(as_root=user is None and os.getuid() == 0))
                inherited = [info, seccomp]
                command = [*found.command(sandbox.packages), "--info-fd", str(info), "--seccomp", str(seccomp), "--"]
            environment = _ENVIRONMENT | {"HOME": scratch, "TMPDIR": scratch}
            if "LD_LIBRARY_PATH" in os.environ:  # a Python from a cluster's modules finds its own library by it
                environment["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib"
            self._process = subprocess.Popen(
                command + _PYTHON,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=inherited,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
            self._cleanup.callback(self._end)
        arguments = (user, limits, self._path, marshal.dumps(_code(script)))
        boot = marshal.dumps((_code("tailrace.usercode.sandbox.inside.launcher"), arguments))
        theirs.close()
        with suppress(Stopped):  # `wait_until_ready` finds out why
            self._write(boot, time.monotonic() + _START_S)

    def _end(self) -> None:
        if self._first is None:
            for process in self._processes():
                with suppress(psutil.Error):
                    process.kill()
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        else:
            # Linux lets the first process of a namespace end only after all the others.
            with suppress(psutil.NoSuchProcess):
                self._first.kill()
                deadline = time.monotonic() + _END_S
                while time.monotonic() < deadline and (
                    self._process.poll() is None or self._first.status() != psutil.STATUS_ZOMBIE
                ):
                    time.sleep(0.0005)
            self._process.kill()
        self._process.wait()

    def _write(self, data: bytes, deadline: float) -> None:
        left = memoryview(data)
        while left:
            self._watch(deadline)
            try:
                left = left[self._socket.send(left) :]
            except TimeoutError:
                continue
            except ConnectionError:
                raise Stopped("its process ended") from None

    def _read(self, length: int, deadline: float) -> bytes:
        data = bytearray()
        while len(data) < length:
            self._watch(deadline)
            try:
                piece = self._socket.recv(min(length - len(data), 1 << 20))
            except TimeoutError:
                continue
            except ConnectionError:
                piece = b""
            if not piece:
                raise Stopped("its process ended")
            data += piece
        return bytes(data)

    def _watch(self, deadline: float) -> None:
        """Enforce the limits on the sandbox as a whole. Those on each process are the kernel's to enforce."""
        now = time.monotonic()
        if now >= deadline:
            raise Stopped("it ran out of time")
        self._socket.settimeout(min(deadline - now, _WATCH_S))
        if now < self._watch_at:
            return
        began, memory, threads = time.thread_time(), 0, 0
        for process in self._processes():
            with suppress(psutil.Error):
                memory += process.memory_info().rss
                threads += process.num_threads()
        # Finding them reads every process of the machine, and must not take over a tenth of a core.
        self._watch_at = now + max(_WATCH_S, 10 * (time.thread_time() - began))
        if memory > self._sandbox.memory_mb << 20:
            raise Stopped("it used too much memory")
        if threads > self._sandbox.processes + _OWN_PROCESSES:
            raise Stopped("it started too many processes")
        if self._first is not None:  # before 0.7, bubblewrap cannot give the scratch folder a size
            with suppress(OSError):
                if shutil.disk_usage(f"/proc/{self._first.pid}/root{bubblewrap.SCRATCH}").used > SCRATCH_BYTES:
                    raise Stopped("it wrote too much")

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            started = psutil.Process(self._process.pid)
            return [*([started] if self._sandbox.isolation == "none" else []), *started.children(recursive=True)]
        return []


def check(sandbox: Sandbox) -> None:
    """Raise InputError, with the cause and the remedy, unless this machine can run code under these rules."""
    with Session(sandbox, "tailrace.usercode.sandbox.inside.runner") as session:
        session.wait_until_ready()


def _pipe(closes_reader: ExitStack, closes_writer: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    closes_reader.callback(os.close, reader)
    closes_writer.callback(os.close, writer)
    return reader, writer


def _counts_processes_by_namespace() -> bool:
    """An older Linux counts all of the user's processes against the limit, which would leave the sandbox none."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14)


@cache
def _code(module: str) -> Any:
    spec: Any = importlib.util.find_spec(module)
    return compile(spec.loader.get_source(module), "<sandbox>", "exec", dont_inherit=True)
