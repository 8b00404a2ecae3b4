"""The supervisor's side of the trainers. All that hold the state are alike, so any one can speak for the rest."""

import dataclasses
from itertools import count

from tailrace.errors import Diverged
from tailrace.observe.metrics import Metrics
from tailrace.run.fleet.reconciler import TrainerState
from tailrace.run.fleet.worker import Worker
from tailrace.run.messages import JOINING, AddReplicas, Checksum, Command, Done, Publish, Train
from tailrace.run.plan import Plan
from tailrace.run.waiting import Waiting, until

_UNLIKE = "the trainers no longer have the same weights; the same command resumes from the checkpoint"


class StateLost(Exception):
    """The trainers no longer have the weights between them. The run goes back to its last checkpoint."""


class Trainers:
    fixed_size: int | None = None

    def __init__(self) -> None:
        self.busy = False
        """Whether a command is under way, or was when an error ended the wait for it."""
        self._active: list[Worker] = []  # those that hold the state, oldest first
        self._replicas = count()
        self._newcomers: dict[int, Worker] = {}  # by replica
        self._replies: dict[Worker, Done] = {}
        self._publisher: Worker | None = None

    @property
    def state(self) -> TrainerState:
        return TrainerState([worker.rank for worker in self._active], self.busy, self.fixed_size)

    @property
    def joining(self) -> bool:
        return any(worker.status.activity == JOINING for worker in self._newcomers.values())

    @property
    def complete(self) -> bool:
        return not self._newcomers

    @property
    def publisher_lost(self) -> bool:
        """Engines get the weights from the publisher itself, and some may not have the newest yet."""
        return self._publisher is not None and self._publisher not in self._active

    def plan_for(self, rank: int, plan: Plan) -> Plan:
        return dataclasses.replace(plan, replica=next(self._replicas))

    def add(self, worker: Worker, plan: Plan) -> None:
        """The first loads the weights. Any other gets them from its peers."""
        if plan.replica:
            self._newcomers[plan.replica] = worker
        else:
            self._active.append(worker)

    def forget(self, worker: Worker, cause: str) -> None:
        self._newcomers = {replica: other for replica, other in self._newcomers.items() if other is not worker}
        self._active = [other for other in self._active if other is not worker]
        self._replies.pop(worker, None)
        if not self._active:
            raise StateLost(f"{cause}, and no other trainer has the weights")

    def hear(self, worker: Worker, reply: Done) -> None:
        self._replies[worker] = reply

    def await_founders(self) -> Waiting[None]:
        yield from self._await_replies(self._active, "the trainer to load the model")

    def admit_newcomers(self) -> Waiting[None]:
        replies = yield from self._ask(self._active, AddReplicas(), "new trainers to get the weights")
        self._active += [self._newcomers.pop(replica) for replica in replies[0].replicas if replica in self._newcomers]

    def train(self, command: Train) -> Waiting[tuple[Metrics, str]]:
        """Return the step's metrics, which are empty if it was not taken, and any error of the user's own code.

        A trainer that met such an error has left the others, and still has the state from before the step. So if
        they went on to take it, it no longer counts as one of them.
        """
        replies = yield from self._ask(self._active, command, f"step {command.step}")
        metrics = next((reply.metrics for reply in replies if reply.metrics), {})
        if metrics:
            self._active = [worker for worker, reply in zip(self._active, replies, strict=True) if reply.metrics]
        return metrics, next((reply.error for reply in replies if reply.error), "")

    def publish(self, version: int) -> Waiting[None]:
        yield from self.ask_one(Publish(version), "weights to be published")
        self._publisher = self._active[0]

    def check_alike(self) -> Waiting[None]:
        """A difference can only come from faulty hardware or a fault in Tailrace, and must not reach a checkpoint."""
        if len(self._active) > (shards := len(self._first_replica())):
            checksums = [reply.checksum for reply in (yield from self._ask(self._active, Checksum(), "checksums"))]
            if checksums[shards:] != checksums[:-shards]:
                raise Diverged(_UNLIKE)

    def ask_one(self, command: Command, waiting_for: str) -> Waiting[list[Done]]:
        """Ask the oldest replica, and return a reply for each of its shards. If it dies, the next is asked."""
        while not (replies := (yield from self._ask(self._first_replica(), command, waiting_for))):
            pass
        return replies

    def _first_replica(self) -> list[Worker]:
        return self._active[:1]

    def _ask(self, asked: list[Worker], command: Command, waiting_for: str) -> Waiting[list[Done]]:
        for worker in asked:
            worker.send(command)
        return (yield from self._await_replies(asked, waiting_for))

    def _await_replies(self, asked: list[Worker], waiting_for: str) -> Waiting[list[Done]]:
        """Return the replies of those that live to give one."""
        self.busy = True
        yield from until(waiting_for, lambda: all(each in self._replies or each not in self._active for each in asked))
        self.busy = False
        return [self._replies.pop(worker) for worker in asked if worker in self._active]


class ShardedTrainers(Trainers):
    """All begin together, and none can be replaced alone."""

    fixed_size: int

    def __init__(self, size: int, shards: int) -> None:
        super().__init__()
        self.fixed_size, self._shards = size, shards

    def plan_for(self, rank: int, plan: Plan) -> Plan:
        return dataclasses.replace(plan, replica=rank // self._shards, replicas=self.fixed_size // self._shards)

    def add(self, worker: Worker, plan: Plan) -> None:
        self._active = sorted([*self._active, worker], key=lambda each: each.rank)

    def forget(self, worker: Worker, cause: str) -> None:
        raise StateLost(f"{cause}, and held a shard of the weights")

    def _first_replica(self) -> list[Worker]:
        return self._active[: self._shards]
