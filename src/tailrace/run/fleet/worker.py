"""What the supervisor knows of one live worker."""

import threading
from dataclasses import dataclass, field

import msgspec

from tailrace.run.fleet.launcher import Machine, Process
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.messages import Command, SetThreads, Status


@dataclass(eq=False)
class Worker:
    role: str
    rank: int
    name: str
    """It holds its leases under this name, which no other worker gets."""
    process: Process
    machine: Machine
    sharers: int
    """How many workers used its device when it started."""
    heard_at: float
    status: Status = field(default_factory=Status)
    threads: SetThreads | None = None
    """What it was last told."""
    draining: bool = False
    deaf: bool = False
    """It froze with part of a command unread, so it cannot go on even if it wakes."""
    hung_up: threading.Event = field(default_factory=threading.Event)

    def __str__(self) -> str:
        return f"{self.role} worker {self.rank} (pid {self.process.pid} on {self.machine.name})"

    @property
    def id(self) -> WorkerId:
        return WorkerId(self.role, self.rank)

    def send(self, command: Command) -> None:
        try:
            if not self.deaf:
                self.process.connection.send_bytes(msgspec.msgpack.encode(command))
        except OSError as error:  # a dead worker is reported once its connection is seen to close
            self.deaf = isinstance(error, BlockingIOError)
