"""All that can happen to a run. Other threads only queue these, and the supervisor handles them one at a time."""

from dataclasses import dataclass

from tailrace.group import Group
from tailrace.run.fleet.worker import Worker
from tailrace.run.messages import Done, Validated


@dataclass(frozen=True)
class GroupReady:
    """A row has all the fields that the trainers need."""

    row: int
    number: int
    """Of the group, in the ledger."""
    group: Group


@dataclass(frozen=True)
class RowsLost:
    rows: list[int]


@dataclass(frozen=True)
class QueueFailed:
    error: Exception


@dataclass(frozen=True)
class Replied:
    worker: Worker
    reply: Done | Validated


@dataclass(frozen=True)
class WorkerLost:
    """A worker has died, failed, frozen or hung, and its process is gone."""

    worker: Worker
    cause: str
    error: Exception | None = None
    """Set if a replacement would fail in the same way."""


@dataclass(frozen=True)
class Stalled:
    """Nothing has made progress for `stall_timeout_s`."""

    description: str


Event = GroupReady | RowsLost | QueueFailed | Replied | WorkerLost | Stalled
