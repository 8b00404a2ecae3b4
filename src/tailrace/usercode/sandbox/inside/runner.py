"""Runs one program after another, each in a fork of this process, with files as its standard streams."""

# ruff: noqa: PTH108, SIM105  (pathlib and contextlib take long to import)

from __future__ import annotations

import builtins
import gc
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_SIGKILL = 9
_STDERR_BYTES = 1 << 16


def main(send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
    while True:
        preamble, source, stdin = marshal.loads(receive())
        module = type(sys)("__main__")
        vars(module).update(__builtins__=builtins)
        exec(preamble, vars(module))  # here, so that only the first program waits for its imports
        streams = [_new_file(".stdin", stdin), _new_file(".stdout", b""), _new_file(".stderr", b"")]
        gc.freeze()  # or the child's collections would copy every page
        child = os.fork()
        if not child:
            break
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            os.killpg(child, _SIGKILL)
        except OSError:
            pass
        _, stdout_bytes, stderr_bytes = (os.fstat(stream).st_size for stream in streams)
        send(b"%d" % status)
        send(os.pread(streams[1], stdout_bytes, 0))
        send(os.pread(streams[2], _STDERR_BYTES, max(0, stderr_bytes - _STDERR_BYTES)))
        for stream in streams:
            os.close(stream)

    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for inherited in range(3, min(streams)):
        os.dup2(0, inherited)  # they stay open, since file objects will close them
    sys.modules["__main__"] = module
    sys.argv = ["program.py"]
    # The interpreter then ends as it does after a script: it waits for threads, and flushes open files.
    exec(compile(source, "program.py", "exec", dont_inherit=True), vars(module))


def _new_file(name: str, content: bytes) -> int:
    try:
        os.unlink(name)
    except FileNotFoundError:
        pass
    file = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
    os.write(file, content)
    os.lseek(file, 0, os.SEEK_SET)
    return file
