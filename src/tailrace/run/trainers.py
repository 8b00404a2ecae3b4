"""The supervisor's side of the trainers. All that hold the state are alike, so any one can speak for the rest."""

import dataclasses
from collections.abc import Callable
from itertools import count
from typing import Any

from tailrace.errors import Diverged
from tailrace.observe.metrics import Metrics
from tailrace.run.fleet.monitor import Worker, WorkerMonitor
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.messages import JOINING, AddReplicas, Checksum, Command, Done, Publish, Train
from tailrace.run.plan import Plan

Until = Callable[[str, Callable[[], Any]], Any]

_UNLIKE = "the trainers no longer have the same weights; the same command resumes from the checkpoint"


class StateLost(Exception):
    """The trainers no longer have the weights between them. The run goes back to its last checkpoint."""


class Trainers:
    def __init__(self, monitor: WorkerMonitor, plan: Plan, until: Until) -> None:
        self.active: list[Worker] = []
        """Those that hold the state, oldest first."""
        self.busy = False
        """Whether a command is under way, or was when an error ended the wait for it."""
        self._monitor, self._plan, self._until = monitor, plan, until
        self._replicas, self._newcomers = count(), dict[int, Worker]()
        self._publisher: Worker | None = None
        self._asked: Worker | None = None  # by the latest `ask_one`

    @property
    def joining(self) -> bool:
        return any(worker.status.activity == JOINING for worker in self._newcomers.values())

    @property
    def complete(self) -> bool:
        return not self._newcomers

    @property
    def publisher_lost(self) -> bool:
        """Engines get the weights from the publisher itself, and some may not have the newest yet."""
        return self._publisher is not None and self._publisher not in self.active

    def must_regroup(self, size: int) -> bool:
        """Whether there can be this many only by way of a checkpoint."""
        return False

    def start(self, worker_id: WorkerId) -> None:
        replica = next(self._replicas)
        worker = self._monitor.start(worker_id, dataclasses.replace(self._plan, replica=replica))
        if replica:
            self._newcomers[replica] = worker
        else:
            self.active.append(worker)

    def forget(self, worker: Worker, cause: str) -> None:
        self._newcomers = {replica: other for replica, other in self._newcomers.items() if other is not worker}
        self.active = [other for other in self.active if other is not worker]
        if not self.active:
            raise StateLost(f"{cause}, and no other trainer has the weights")

    def await_founder(self) -> None:
        self._replies(self.active, "the trainer to load the model")

    def admit(self) -> None:
        replicas = self.ask_all(AddReplicas(), "new trainers to get the weights")[0].replicas
        self.active += [self._newcomers.pop(replica) for replica in replicas if replica in self._newcomers]

    def publish(self, version: int) -> None:
        self.ask_one(Publish(version), "weights to be published")
        self._publisher = self._asked

    def check_alike(self) -> None:
        """A difference can only come from faulty hardware or a fault in Tailrace, and must not reach a checkpoint."""
        if len(self.active) > 1 and len({done.checksum for done in self.ask_all(Checksum(), "checksums")}) > 1:
            raise Diverged(_UNLIKE)

    def train(self, command: Train) -> tuple[Metrics, str]:
        """Return the step's metrics, which are empty if it was not taken, and any error of the user's own code.

        A trainer that met such an error has left the others, and still has the state from before the step. So if
        they went on to take it, it no longer counts as one of them.
        """
        replies = self.ask_all(command, f"step {command.step}")
        metrics = next((reply.metrics for reply in replies if reply.metrics), {})
        if metrics:
            self.active = [worker for worker, reply in zip(self.active, replies, strict=True) if reply.metrics]
        return metrics, next((reply.error for reply in replies if reply.error), "")

    def ask_all(self, command: Command, waiting_for: str) -> list[Done]:
        for worker in self.active:
            worker.send(command)
        return self._replies(self.active, waiting_for)

    def ask_one(self, command: Command, waiting_for: str) -> list[Done]:
        """Ask one replica, and return a reply for each of its shards. If it dies, the next is asked."""
        while True:
            self._asked = self.active[0]
            self._asked.send(command)
            if replies := self._replies([self._asked], waiting_for):
                return replies

    def _replies(self, asked: list[Worker], waiting_for: str) -> list[Done]:
        """Of those that live to give one."""
        self.busy = True
        self._until(waiting_for, lambda: all(worker.replies or worker not in self.active for worker in asked) or None)
        self.busy = False
        replies = [worker.replies.pop() for worker in asked if worker in self.active]
        return [reply for reply in replies if isinstance(reply, Done)]


class ShardedTrainers(Trainers):
    """All begin together, and none can be replaced alone. The shards of the first replica speak for the rest."""

    def __init__(self, monitor: WorkerMonitor, plan: Plan, until: Until, size: int) -> None:
        super().__init__(monitor, plan, until)
        self._size, self._shards = size, plan.settings.train.shards

    def must_regroup(self, size: int) -> bool:
        return size != self._size

    def start(self, worker_id: WorkerId) -> None:
        plan = dataclasses.replace(
            self._plan, replica=worker_id.rank // self._shards, replicas=self._size // self._shards
        )
        self.active = sorted([*self.active, self._monitor.start(worker_id, plan)], key=lambda worker: worker.rank)

    def forget(self, worker: Worker, cause: str) -> None:
        raise StateLost(f"{cause}, and held a shard of the weights")

    def check_alike(self) -> None:
        sums = [done.checksum for done in self.ask_all(Checksum(), "checksums")] if self._size > self._shards else []
        if sums[self._shards :] != sums[: -self._shards]:
            raise Diverged(_UNLIKE)

    def ask_one(self, command: Command, waiting_for: str) -> list[Done]:
        for worker in (first := self.active[: self._shards]):
            worker.send(command)
        self._asked = first[0]
        return self._replies(first, waiting_for)
