"""Running whole programs in a sandbox, from standard input to standard output."""

import marshal
from typing import NamedTuple

from tailrace.usercode.sandbox.rules import FILE_BYTES, Sandbox, Stopped
from tailrace.usercode.sandbox.session import Session


class Output(NamedTuple):
    status: int
    """The exit status, or minus the number of the signal that ended the program."""
    stdout: bytes
    stderr: bytes
    """Only its end."""


class Programs(Session):
    """Each program is a new process, at the cost of a fork. They share the sandbox, and can affect each other."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox, "tailrace.usercode.sandbox.inside.runner")

    def run(self, source: str, stdin: str, deadline: float, preamble: str = "") -> Output:
        """Run `preamble` and then `source`. Raises Stopped at `deadline`, by `time.monotonic`, or at another limit."""
        self.send(marshal.dumps((preamble, source, stdin.encode(errors="replace"))), deadline)
        status, stdout, stderr = (self.receive(deadline) for _ in range(3))
        if len(stdout) >= FILE_BYTES:
            raise Stopped("it printed too much")
        if len(status) > 4 or not status.removeprefix(b"-").isdigit():
            raise Stopped("it broke the process that ran it")
        return Output(int(status), stdout, stderr)
