"""Keeping the wanted workers alive: replacing the dead, within a limit, and following `tailrace scale`."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass, field

from tailrace.config.settings import Settings
from tailrace.errors import Diverged, InputError, RunError
from tailrace.run.fleet.monitor import Worker, WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.messages import DRAINED, Drain
from tailrace.run.pipeline import Pipeline
from tailrace.run.plan import Plan
from tailrace.run.stages import roles
from tailrace.run.trainers import Trainers
from tailrace.run.validation import Validation
from tailrace.rundir.control import ScaleReply
from tailrace.rundir.directory import RunDirectory

log = logging.getLogger(__name__)


@dataclass
class Replicas:
    """How many workers each role should have, and how often they have died. It outlasts a return to a checkpoint."""

    sizes: dict[str, int]
    max_restarts: int
    furthest_step: int = 0
    deaths: Counter[tuple[str, int]] = field(default_factory=Counter)
    reply: ScaleReply = field(default_factory=ScaleReply)

    @classmethod
    def of(cls, settings: Settings) -> "Replicas":
        return cls({name: role.workers for name, role in roles(settings).items()}, settings.max_restarts)

    def all(self) -> list[WorkerId]:
        return [WorkerId(role, rank) for role, size in self.sizes.items() for rank in range(size)]

    def reached(self, step: int) -> None:
        """Deaths are forgiven only by a step that was never taken before, so no run can go round in circles."""
        if step > self.furthest_step:
            self.furthest_step = step
            self.deaths.clear()

    def count_death(self, role: str, rank: int, cause: str) -> RunError | None:
        """Return the error that ends the run, if this death was one too many."""
        self.deaths[role, rank] += 1
        if self.deaths[role, rank] <= self.max_restarts:
            return None
        return RunError(f"{cause}\nIt has used up max_restarts={self.max_restarts} with no new step between.")


class Reconciler:
    def __init__(
        self,
        replicas: Replicas,
        plan: Plan,
        placement: Placement,
        monitor: WorkerMonitor,
        trainers: Trainers,
        pipeline: Pipeline,
        validation: Validation,
        directory: RunDirectory,
    ) -> None:
        self.replicas, self._plan, self._monitor, self._directory = replicas, plan, monitor, directory
        self._trainers, self._pipeline, self._validation = trainers, pipeline, validation
        self._placement, self.vacant, self._surplus = placement, list[WorkerId](), list[Worker]()
        self._room_for_trainers, self.lacking = True, False
        """Whether a worker that the run cannot do without is waiting for room."""
        self.failure: Exception | None = None
        """Why a worker cannot be replaced. The run then saves and stops."""
        self._draining: set[Worker] = set()
        monitor.on_loss = self._replace
        self._review()

    @property
    def regrouping(self) -> bool:
        """Whether sharded trainers have to change their number, and have the room for it."""
        return self._trainers.must_regroup(self.replicas.sizes["trainer"]) and self._room_for_trainers

    def resize(self, sizes: dict[str, int]) -> None:
        """If it raises `InputError`, nothing has changed."""
        wanted = dataclasses.replace(self.replicas, sizes=self.replicas.sizes | sizes)
        if wanted.sizes["trainer"] % (shards := self._plan.settings.train.shards):
            raise InputError(f"train={sizes['trainer']} is not a multiple of train.shards={shards}")
        self._placement.arrange({*wanted.all(), *(worker.id for worker in self._monitor.workers)})
        self.replicas.sizes = wanted.sizes
        self._review()

    def fill(self) -> None:
        """Start the workers for which there is room by now."""
        self._room_for_trainers, self.lacking = True, False
        if not self.vacant or self.failure:
            return
        duties, ready = {self._duty(worker.id) for worker in self._monitor.workers}, []
        for worker_id in self.vacant:
            later = worker_id.role == "trainer" and self._trainers.must_regroup(self.replicas.sizes["trainer"])
            essential = not later and (not self._placement.begun or self._duty(worker_id) not in duties)
            if not self._placement.has_room(worker_id, essential=essential):
                self._room_for_trainers &= not later
                self.lacking |= essential
            elif not later:
                duties.add(self._duty(worker_id))
                ready.append(worker_id)
        if ready:
            self.vacant = sorted(set(self.vacant) - set(ready))
            for worker_id in [*ready, *self._dismiss_crowded()]:
                self._start(worker_id)
            self._directory.write_workers(self._monitor.roster())

    def surplus(self) -> list[Worker]:
        """The workers that are no longer wanted, and can go now without any work being lost."""
        return [worker for worker in self._surplus if self._can_go(worker)]

    def dismiss_surplus(self) -> None:
        """Only between the trainers' commands."""
        for worker in self.surplus():
            self._release(worker, self._monitor.dismiss(worker))
            self._review()

    def _can_go(self, worker: Worker) -> bool:
        if worker.role == "trainer":  # once one of those that stay has the state
            return any(other.rank < self.replicas.sizes["trainer"] for other in self._trainers.active)
        has_engine = self._plan.settings.distill.response_key is None
        return not has_engine or worker.status.state == "starting" or worker.status.activity == DRAINED

    def _start(self, worker_id: WorkerId) -> None:
        if worker_id.role == "trainer":
            self._trainers.start(worker_id)
        elif worker_id.role == "validator":
            self._validation.hand_to(self._monitor.start(worker_id, self._plan))
        else:
            self._monitor.start(worker_id, self._plan)

    def _dismiss_crowded(self) -> list[WorkerId]:
        """An engine has taken its share of a device's memory, so it has to start again before more can move in."""
        engines = [worker for worker in self._monitor.workers if worker.role in ("rollout", "validator")]
        crowded = [w for w in engines if self._placement.sharers(w.id) > w.sharers and w not in self._surplus]
        for worker in crowded:
            self._release(worker, self._monitor.dismiss(worker))
        return [worker.id for worker in crowded]

    def _replace(self, worker: Worker, cause: str, error: Exception | None) -> None:
        if isinstance(error, Diverged):
            raise error
        self.failure = self.failure or error or self.replicas.count_death(worker.role, worker.rank, cause)
        self._release(worker, cause)
        if not self.failure:
            log.warning("%s; starting another", cause)
        self._review()

    def _release(self, worker: Worker, cause: str) -> None:
        match worker.role:
            case "trainer":
                self._trainers.forget(worker, cause)
            case "storage":
                self._pipeline.lose_storage()
            case "validator":
                self._validation.collect()
            case _:
                self._pipeline.take_back(worker.name)

    def _review(self) -> None:
        """After any change in the workers or in their wanted numbers."""
        held, wanted = {worker.id for worker in self._monitor.workers}, self.replicas.all()
        self._placement.arrange({*held, *wanted})
        self._monitor.keep_workers(set(wanted))
        # One that has begun to drain goes even if its rank is wanted again, which a new worker then takes.
        self._surplus = [
            w for w in self._monitor.workers if w.rank >= self.replicas.sizes[w.role] or w in self._draining
        ]
        for worker in self._surplus:
            if worker.role == "rollout" and worker not in self._draining:
                worker.send(Drain())
        self._draining = {worker for worker in self._surplus if worker.role == "rollout"}
        self.vacant = [worker_id for worker_id in wanted if worker_id not in held]
        self._directory.write_workers(self._monitor.roster())
        self.fill()

    def _duty(self, worker_id: WorkerId) -> object:
        """Equal for the workers that can stand in for each other."""
        if worker_id.role == "teacher":
            return worker_id.role, worker_id.rank % len(self._plan.teachers)
        return worker_id if worker_id.role == "trainer" and self._plan.settings.train.shards > 1 else worker_id.role
