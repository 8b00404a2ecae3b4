"""Keeping every post filled: replacing the dead, within a limit, and following `tailrace scale`."""

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass, field

from tailrace.config.settings import Settings
from tailrace.errors import Diverged, InputError, RunError
from tailrace.run.fleet.monitor import Crew, Worker
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import Post
from tailrace.run.messages import DRAINED, Drain
from tailrace.run.pipeline import Flow
from tailrace.run.plan import Plan, role_sizes
from tailrace.run.trainers import Trainers
from tailrace.run.validation import Validation
from tailrace.rundir.control import Answer
from tailrace.rundir.directory import RunDirectory

log = logging.getLogger(__name__)


@dataclass
class Posts:
    """How many workers each role should have, and how often they have died. It outlasts a return to a checkpoint."""

    sizes: dict[str, int]
    max_restarts: int
    furthest_step: int = 0
    deaths: Counter[tuple[str, int]] = field(default_factory=Counter)
    answer: Answer = field(default_factory=Answer)

    @classmethod
    def of(cls, settings: Settings) -> "Posts":
        return cls(role_sizes(settings), settings.max_restarts)

    def all(self) -> list[Post]:
        return [Post(role, rank) for role, size in self.sizes.items() for rank in range(size)]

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


class Staff:
    def __init__(
        self,
        posts: Posts,
        plan: Plan,
        placement: Placement,
        crew: Crew,
        trainers: Trainers,
        flow: Flow,
        validation: Validation,
        directory: RunDirectory,
    ) -> None:
        self.posts, self._plan, self._crew, self._directory = posts, plan, crew, directory
        self._trainers, self._flow, self._validation = trainers, flow, validation
        self._placement, self.vacant, self._surplus = placement, list[Post](), list[Worker]()
        self._room_for_trainers, self.lacking = True, False
        """Whether a post that the run cannot do without is waiting for room."""
        self.failure: Exception | None = None
        """Why a worker cannot be replaced. The run then saves and stops."""
        self._draining: set[Worker] = set()
        crew.on_loss = self._replace
        self._review()

    @property
    def regrouping(self) -> bool:
        """Whether sharded trainers have to change their number, and have the room for it."""
        return self._trainers.must_regroup(self.posts.sizes["trainer"]) and self._room_for_trainers

    def resize(self, sizes: dict[str, int]) -> None:
        """If it raises `InputError`, nothing has changed."""
        wanted = dataclasses.replace(self.posts, sizes=self.posts.sizes | sizes)
        if wanted.sizes["trainer"] % (shards := self._plan.settings.train.shards):
            raise InputError(f"train={sizes['trainer']} is not a multiple of train.shards={shards}")
        self._placement.arrange({*wanted.all(), *(worker.post for worker in self._crew.workers)})
        self.posts.sizes = wanted.sizes
        self._review()

    def fill(self) -> None:
        """Start the workers for which there is room by now."""
        self._room_for_trainers, self.lacking = True, False
        if not self.vacant or self.failure:
            return
        duties, ready = {self._duty(worker.post) for worker in self._crew.workers}, []
        for post in self.vacant:
            later = post.role == "trainer" and self._trainers.must_regroup(self.posts.sizes["trainer"])
            essential = not later and (not self._placement.begun or self._duty(post) not in duties)
            if not self._placement.has_room(post, essential=essential):
                self._room_for_trainers &= not later
                self.lacking |= essential
            elif not later:
                duties.add(self._duty(post))
                ready.append(post)
        if ready:
            self.vacant = sorted(set(self.vacant) - set(ready))
            for post in [*ready, *self._dismiss_crowded()]:
                self._start(post)
            self._directory.write_workers(self._crew.roster())

    def surplus(self) -> list[Worker]:
        """The workers that are no longer wanted, and can go now without any work being lost."""
        return [worker for worker in self._surplus if self._can_go(worker)]

    def dismiss_surplus(self) -> None:
        """Only between the trainers' commands."""
        for worker in self.surplus():
            self._release(worker, self._crew.dismiss(worker))
            self._review()

    def _can_go(self, worker: Worker) -> bool:
        if worker.role == "trainer":  # once one of those that stay has the state
            return any(other.rank < self.posts.sizes["trainer"] for other in self._trainers.active)
        has_engine = self._plan.settings.distill.response_key is None
        return not has_engine or worker.status.state == "starting" or worker.status.activity == DRAINED

    def _start(self, post: Post) -> None:
        if post.role == "trainer":
            self._trainers.start(post)
        elif post.role == "validator":
            self._validation.hand_to(self._crew.start(post, self._plan))
        else:
            self._crew.start(post, self._plan)

    def _dismiss_crowded(self) -> list[Post]:
        """An engine has taken its share of a device's memory, so it has to start again before more can move in."""
        engines = [worker for worker in self._crew.workers if worker.role in ("rollout", "validator")]
        crowded = [w for w in engines if self._placement.sharers(w.post) > w.sharers and w not in self._surplus]
        for worker in crowded:
            self._release(worker, self._crew.dismiss(worker))
        return [worker.post for worker in crowded]

    def _replace(self, worker: Worker, cause: str, error: Exception | None) -> None:
        if isinstance(error, Diverged):
            raise error
        self.failure = self.failure or error or self.posts.count_death(worker.role, worker.rank, cause)
        self._release(worker, cause)
        if not self.failure:
            log.warning("%s; starting another", cause)
        self._review()

    def _release(self, worker: Worker, cause: str) -> None:
        match worker.role:
            case "trainer":
                self._trainers.forget(worker, cause)
            case "storage":
                self._flow.lose_storage()
            case "validator":
                self._validation.collect()
            case _:
                self._flow.take_back(worker.name)

    def _review(self) -> None:
        """After any change in the workers or in their wanted numbers."""
        held, posts = {worker.post for worker in self._crew.workers}, self.posts.all()
        self._placement.arrange({*held, *posts})
        self._crew.keep_posts(set(posts))
        # One that has begun to drain goes even if its post is wanted again, which a new worker then fills.
        self._surplus = [w for w in self._crew.workers if w.rank >= self.posts.sizes[w.role] or w in self._draining]
        for worker in self._surplus:
            if worker.role == "rollout" and worker not in self._draining:
                worker.send(Drain())
        self._draining = {worker for worker in self._surplus if worker.role == "rollout"}
        self.vacant = [post for post in posts if post not in held]
        self._directory.write_workers(self._crew.roster())
        self.fill()

    def _duty(self, post: Post) -> object:
        """Equal for the posts that can stand in for each other."""
        if post.role == "teacher":
            return post.role, post.rank % len(self._plan.teachers)
        return post if post.role == "trainer" and self._plan.settings.train.shards > 1 else post.role
