"""Offering a queue's address to a Ray cluster, through a named actor, which is how TransferQueue is found too.

Ray's workers are no descendants of the driver, and may be on other nodes. Only who can call actors can read the
address, and the actor dies with the process that offers it. Ray is never imported or started here.
"""

import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from tailrace.system.fork_safety import keep_in_forks
from tailrace.system.resources import RAY_FULL_PRIORITY

# Programs for TransferQueue ask its actor for the configuration by name, so that name is taken if it is not needed.
_USUAL_NAME = {"name": "TransferQueueController", "namespace": "transfer_queue"}
_OWN_NAME = {"name": "default-queue", "namespace": "tailrace-queue"}
_PATIENCE_S = 120.0
_forked_from_ray = False


class Offer:
    """`address` is what the cluster is offered: this process's, unless another offered its own first."""

    def __init__(self, address: str) -> None:
        class QueueAddress:  # a local class travels by value, so the actor does not import torch
            def __init__(self, address: str) -> None:
                self._address = address

            def get_address(self) -> str:
                return self._address

            def get_config(self) -> dict[str, str]:
                return {"address": self._address}

        ray, self._actor, self._pid = sys.modules["ray"], None, os.getpid()
        keep_in_forks(self)
        context = ray.get_runtime_context()
        self._job = _job()
        # On this node and outside any placement group, so that nothing else takes it down.
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(context.get_node_id(), soft=True)
        kind = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, runtime_env=RAY_FULL_PRIORITY)(QueueAddress)
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            name = _OWN_NAME if _transfer_queue_may_run() else _USUAL_NAME
            try:
                self._actor, self.address = kind.options(**name, scheduling_strategy=here).remote(address), address
                return
            except ValueError:  # the name is taken, though perhaps by an actor that is dying
                if found := find():
                    self.address = found
                    return
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def is_current(self) -> bool:
        """Whether this process is still in the cluster that the offer was made to."""
        return self._pid == os.getpid() and joined() and self._job == _job()

    def withdraw(self) -> None:
        if self._actor is not None and self.is_current():
            sys.modules["ray"].kill(self._actor)


def joined() -> bool:
    return not _forked_from_ray and _is_initialized()


def is_driver() -> bool:
    ray = sys.modules["ray"]
    return bool(ray.get_runtime_context().worker.mode == ray.SCRIPT_MODE)


def node_address() -> str | None:
    """Returns the IPv4 address at which the other nodes reach this one, and where Ray itself listens."""
    address = sys.modules["ray"].util.get_node_ip_address() if joined() else None
    return None if address is None or ":" in address else address


def find() -> str | None:
    if _forked_from_ray:
        raise RuntimeError("a forked process cannot ask Ray for its queue: call init() before the fork")
    if not joined():
        return None
    ray = sys.modules["ray"]
    for name in (_USUAL_NAME, _OWN_NAME):
        try:
            if hasattr(actor := ray.get_actor(**name), "get_address"):
                return ray.get(actor.get_address.remote(), timeout=_PATIENCE_S)
        except (ValueError, ray.exceptions.RayActorError):
            continue
        except TimeoutError:
            raise ConnectionError(f"Ray's actor {name['name']} has the queue's address, and does not answer") from None
    return None


def when_joining(callback: Callable[[], None]) -> None:
    """Has `ray.init` call it, if Ray has been imported. Ray has no public hook, so callers must not depend on this."""
    hooks = getattr(sys.modules.get("ray._private.worker"), "_post_init_hooks", [])
    if callback not in hooks:
        hooks.append(callback)


def _transfer_queue_may_run() -> bool:
    """Whether TransferQueue itself is running in this cluster, or could be started by this process."""
    with contextlib.suppress(ValueError):
        if not hasattr(sys.modules["ray"].get_actor(**_USUAL_NAME), "get_address"):
            return True
    if module := sys.modules.get("transfer_queue"):
        return not module.init.__module__.startswith("tailrace.")
    return importlib.util.find_spec("transfer_queue") is not None


def _is_initialized() -> bool:
    """A Ray Client does not count: it is outside the cluster, whose workers could not reach it."""
    ray = sys.modules.get("ray")
    if ray is None or not hasattr(ray, "is_initialized"):  # another thread may be importing it
        return False
    return bool(ray.is_initialized()) and not ray.util.client.ray.is_connected()


def _job() -> tuple[Any, ...]:
    context = sys.modules["ray"].get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _note_fork() -> None:
    global _forked_from_ray
    _forked_from_ray = _is_initialized()


os.register_at_fork(after_in_child=_note_fork)
