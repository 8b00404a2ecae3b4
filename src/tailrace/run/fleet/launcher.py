"""What starts workers: `local.py` on this machine, and `cluster/` on Ray. They only start and end processes."""

import importlib
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from tailrace.config.settings import Settings
from tailrace.device import Kind, process_environment
from tailrace.run.fleet.placement import Room
from tailrace.run.fleet.pools import Bundle, Place, WorkerId
from tailrace.run.messages import Announcement
from tailrace.run.plan import Plan
from tailrace.run.stages import roles
from tailrace.run.workers.link import Link, serve
from tailrace.system.child import NO_PROGRESS_BARS
from tailrace.system.collector import collector_paused

MODULES = {name: f"tailrace.run.workers.{role.module}" for name, role in roles(Settings()).items()}


class Machine(NamedTuple):
    name: str
    cores: int


class Process(Protocol):
    connection: Connection

    @property
    def pid(self) -> int: ...

    def kill(self) -> str:
        """Says how it ended."""


class Launcher(Room, Protocol):
    interface: str
    """The address at which workers reach this process."""

    def reserve(self, bundles: Sequence[Bundle]) -> None:
        """Ask for these, and give up any others. It does not wait, so call it again for as long as one lacks room."""

    def start(self, worker_id: WorkerId, place: Place, plan: Plan) -> tuple[Process, Machine]: ...


def environment(kind: Kind, visible: Sequence[str] = ()) -> dict[str, str]:
    """For a worker that is to see only these devices."""
    variables = NO_PROGRESS_BARS | process_environment(kind)
    return variables | ({kind.visibility: ",".join(visible)} if kind.visibility and visible else {})


def work(worker_id: WorkerId, name: str, plan: Callable[[], Plan], connection: Connection) -> None:
    """A worker's process. The link comes first, so that it shows signs of life while it loads what it needs."""

    def loop(link: Link) -> None:
        with collector_paused():
            own = plan()
            role = importlib.import_module(MODULES[worker_id.role])
        own.check_models()
        if own.models and roles(own.settings)[worker_id.role].devices:
            from transformers.utils.logging import disable_progress_bar  # late, as the roles are

            from tailrace.run.workers.memory import with_memory

            disable_progress_bar()  # a fork of the supervisor read its variables before it had NO_PROGRESS_BARS
            own = with_memory(own, worker_id, lambda line: link.send(Announcement(line)))
        role.work(own, worker_id.rank, link)

    serve(loop, connection, name)
