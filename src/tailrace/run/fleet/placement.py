"""Waiting for the places that the pools hand out, and what to do about one that does not come."""

import dataclasses
import logging
import time
from collections.abc import Collection

from tailrace.config.settings import Settings
from tailrace.errors import RunError
from tailrace.run.fleet.launcher import Launcher, Machine, Process
from tailrace.run.fleet.pools import Pools, WorkerId
from tailrace.run.plan import Plan

log = logging.getLogger(__name__)

_WARN_AFTER_S = 15.0


class Placement:
    """It outlasts a return to a checkpoint, so that no other job takes the devices in between."""

    def __init__(self, launcher: Launcher, settings: Settings) -> None:
        self.kind, self.interface = launcher.kind, launcher.interface
        self.begun = False
        """Until it has, the run wants every worker as it was asked for. After that it makes do."""
        self._launcher, self._timeout_s = launcher, settings.placement_timeout_s
        self._pools = Pools(settings, launcher.kind, launcher.devices)
        self._waiting_since: dict[tuple[WorkerId, bool], float] = {}  # anew when a worker becomes essential
        self._warned: set[str] = set()

    def arrange(self, worker_ids: Collection[WorkerId]) -> None:
        self._pools.arrange(worker_ids)
        self._launcher.reserve(self._pools.bundles)
        self._waiting_since = {key: since for key, since in self._waiting_since.items() if key[0] in worker_ids}

    def has_room(self, worker_id: WorkerId, *, essential: bool) -> bool:
        """Ask again and again. An essential worker that waits too long shares a device, or else ends the run."""
        bundle, now, worker = (
            self._pools.places[worker_id].bundle,
            time.monotonic(),
            f"{worker_id.role} worker {worker_id.rank}",
        )
        self._waiting_since.pop((worker_id, not essential), None)
        if self._launcher.lacks(bundle):
            waited_s = now - self._waiting_since.setdefault((worker_id, essential), now)
            if not (essential and waited_s > self._timeout_s):
                if waited_s > _WARN_AFTER_S and worker_id.role not in self._warned:
                    self._warned.add(worker_id.role)
                    log.warning("no room for %s yet: %s", worker, self._launcher.shortage(bundle))
                return False
            cause = f"no room for {worker} in {self._timeout_s:g} s (placement_timeout_s)"
            self._move_in(worker_id, f"{cause}: {self._launcher.shortage(bundle)}")
        if self._waiting_since.pop((worker_id, essential), None) and not self._waiting_since:
            self._warned.clear()
        return True

    def sharers(self, worker_id: WorkerId) -> int:
        return self._pools.sharers(worker_id)

    def start(self, worker_id: WorkerId, plan: Plan) -> tuple[Process, Machine]:
        settings = plan.settings.model_copy(update={"device": self.kind.name})
        plan = dataclasses.replace(plan, settings=settings, sharers=self._pools.sharers(worker_id))
        return self._launcher.start(worker_id, self._pools.places[worker_id], plan)

    def _move_in(self, worker_id: WorkerId, cause: str) -> None:
        usable = {bundle for bundle in self._pools.bundles if not self._launcher.lacks(bundle)}
        if not (self.begun and self._pools.move_in(worker_id, usable)):
            raise RunError(cause)
        log.warning("%s It shares a device from now on.", cause)
        self._launcher.reserve(self._pools.bundles)
