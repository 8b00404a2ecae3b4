"""Joining a Ray cluster, and reserving bundles on it as placement groups."""

import logging
import os
import secrets
import signal
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Self

import cloudpickle
import ray
from ray.util.placement_group import placement_group, remove_placement_group

from tailrace.config.settings import Settings
from tailrace.device import ACCELERATORS, CPU, KINDS, ray_options
from tailrace.errors import InputError, RunError
from tailrace.run.fleet.launcher import Machine, environment, work
from tailrace.run.fleet.pools import Bundle, Place, WorkerId
from tailrace.run.fleet.ray.arrival import arrive
from tailrace.run.fleet.ray.bundle import RemoteProcess, ReservedBundle
from tailrace.run.plan import Plan
from tailrace.system.fork_safety import keep_in_forks

log = logging.getLogger(__name__)

_CPU_SHARE = 0.1  # enough to spread the workers over the nodes. They share a node's cores as they do on a laptop.


class RayLauncher:
    def __init__(self, settings: Settings) -> None:
        keep_in_forks(self)
        self._joined = not ray.is_initialized()
        alone = self._joined and _join()
        resources = ray.cluster_resources()
        self.kind = KINDS.get(settings.device) or next((k for k in ACCELERATORS if k.resource in resources), CPU)
        if settings.device == "auto" and self.kind == CPU and not alone:
            log.warning(
                "using CPUs, since the cluster has no accelerator. If it can add some, set `device` to their kind"
            )
        self.devices = int(resources.get(self.kind.resource, 0)) or None if alone else None
        self.interface: str = ray.util.get_node_ip_address()
        self._reserved: dict[Bundle, ReservedBundle] = {}
        self._silent: dict[str, float] = {}
        self._cores: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reserve([])
        if self._joined:
            ray.shutdown()

    def reserve(self, bundles: Sequence[Bundle]) -> None:
        unwanted = [self._reserved.pop(bundle) for bundle in self._reserved.keys() - set(bundles)]
        for reserved in unwanted:
            reserved.close()
        for group in {reserved.group for reserved in unwanted} - {
            reserved.group for reserved in self._reserved.values()
        }:
            remove_placement_group(group)
        teams = defaultdict(list)
        for bundle in bundles:
            if bundle not in self._reserved:
                teams[bundle.team].append(bundle)
        for team, members in teams.items():
            name = f"tailrace-{team.role}-{team.rank}-{secrets.token_hex(4)}"
            group = placement_group([{bundle.kind.resource: _amount(bundle)} for bundle in members], "PACK", name)
            for index, bundle in enumerate(members):
                self._reserved[bundle] = ReservedBundle(
                    group, index, ray_options(bundle.kind, _amount(bundle)), self._silent
                )

    def lacks(self, bundle: Bundle) -> bool:
        return not self._reserved[bundle].ready()

    def shortage(self, bundle: Bundle) -> str:
        resource = bundle.kind.resource
        wanted = sum(_amount(other) for other in self._reserved if other.kind == bundle.kind)
        sizes = [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]
        free = ray.available_resources().get(resource, 0)
        team = sum(reserved.group == self._reserved[bundle].group for reserved in self._reserved.values())
        need = f"{_amount(bundle):g} {resource} on one node" + (
            f", as do all {team} shards at once" if team > 1 else ""
        )
        advice = ""
        if wanted > sum(sizes):
            advice = " Add nodes, ask for fewer workers, or set `devices` so that they share."
        elif any(node["Alive"] and node["NodeID"] in self._silent for node in ray.nodes()):
            advice = " That counts a node which does not answer, and which Ray has not given up yet."
        return (
            f"it needs {need}, and the whole run {wanted:g}. The cluster has {sum(sizes):g}, "
            f"of which {free:g} are free, and at most {max(sizes):g} on one node.{advice}"
        )

    def start(self, worker_id: WorkerId, place: Place, plan: Plan) -> tuple[RemoteProcess, Machine]:
        reserved = self._reserved[place.bundle]
        node = reserved.node
        if node.tailrace != (ours := version("tailrace")):
            raise RunError(f"node {node.address} has Tailrace {node.tailrace}, and this machine has {ours}")
        if node.id not in self._cores:
            self._cores = {each["NodeID"]: max(1, int(each["Resources"].get("CPU", 0))) for each in ray.nodes()}
        machine = Machine(node.address, self._cores[node.id])
        # Ascend hides every device if their numbers are not in rising order.
        own = sorted(node.accelerators.get(self.kind.resource, []), key=lambda number: (len(number), number))
        visible = [own[place.bundle.devices.index(device)] for device in place.devices]
        env = environment(self.kind, visible) | {"OMP_NUM_THREADS": str(machine.cores)}
        arrival = partial(
            arrive, worker_id.role, machine.name, plan.code, cloudpickle.dumps(plan.for_role(worker_id.role))
        )
        return reserved.start(
            cloudpickle.dumps(partial(work, worker_id, plan.name, arrival)), env, self.interface
        ), machine


def _amount(bundle: Bundle) -> float:
    return len(bundle.devices) or _CPU_SHARE


def _join() -> bool:
    """Whether the cluster is this machine alone, started just now."""
    address = os.environ.get("RAY_ADDRESS")
    if address and "://" in address:
        raise InputError(
            f"RAY_ADDRESS={address} leads to a cluster from outside, but the workers must reach this process: "
            "use `ray job submit`, or run on one of its nodes with RAY_ADDRESS=auto"
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = {"address": "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**{} if address else own, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise RunError(f"no Ray cluster answers at RAY_ADDRESS={address}: {error}") from None
    if signal.getsignal(signal.SIGTERM) != handler:  # Ray's would end the process with no more ado
        signal.signal(signal.SIGTERM, handler)
    if not address and (listening := ray.util.get_node_ip_address()) != "127.0.0.1":
        log.warning("Ray listens on %s and not on loopback alone, as it was imported before the run began", listening)
    return not address
