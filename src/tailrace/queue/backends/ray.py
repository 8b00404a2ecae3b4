"""Blocks on a Ray cluster, with one holder actor on each node as a unit.

A Ray object dies with the process that made it, and a row must outlive its writer. So the holder makes the object. With
Ray Direct Transport it keeps a tensor in its own memory instead, which peers fill and read without the object store.
"""

import logging
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import ray
import torch
from ray.exceptions import GetTimeoutError, ObjectStoreFullError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tailrace.queue.backends import BlocksMissing, patience_s, refuse_fork
from tailrace.queue.layout import Block, Bytes, Span, Unit
from tailrace.queue.settings import Settings
from tailrace.system.fork_safety import keep_in_forks
from tailrace.system.resources import RAY_FULL_PRIORITY

_NAMESPACE = "tailrace-queue"
_INLINE_BYTES = 1 << 16  # less than this travels in the call itself
_START_S = 120.0
_NIXL_POLL_US = 1000  # the longest that its thread sleeps; traffic wakes it sooner
_starting_nixl = threading.Lock()


class _Holder:
    """References travel inside lists, which Ray does not open."""

    def __init__(self, direct: bool) -> None:
        self._direct = direct
        self._blocks: dict[int, Any] = {}  # an array, or a reference to one
        if direct:
            _start_nixl()

    def store(self, block: int, content: Any) -> None:
        if isinstance(content, list):
            self._blocks[block] = ray.get(content[0]).numpy()
        else:
            self._blocks[block] = content.copy() if len(content) < _INLINE_BYTES else ray.put(content)

    def load(self, spans: list[tuple[int, int, int]]) -> tuple[list[int], list[Any]]:
        """The missing blocks or, for each span, its bytes or a reference: to its block, or to the span if direct."""
        found = {block: self._blocks.get(block) for block, _, _ in spans}
        if missing := [block for block, content in found.items() if content is None]:
            return missing, []
        return [], [self._lend(found[block], start, stop) for block, start, stop in spans]

    def free(self, blocks: list[int]) -> None:
        for block in blocks:
            self._blocks.pop(block, None)

    def _lend(self, content: Any, start: int, stop: int) -> Any:
        if stop - start < _INLINE_BYTES:
            return (content if isinstance(content, np.ndarray) else ray.get(content))[start:stop]
        return ray.put(torch.from_numpy(content[start:stop]), _tensor_transport="nixl") if self._direct else content


class RayBackend:
    def __init__(self, settings: Settings, secret: bytes) -> None:
        refuse_fork("ray")
        keep_in_forks(self)
        if not ray.is_initialized():
            ray.init(address=settings.ray.address, logging_level=logging.ERROR)
        self._settings, self._direct = settings, settings.ray.tensor_transport == "nixl"
        if self._direct:
            _start_nixl()
        self._holders: dict[str, Any] = {}
        self._own: list[Any] = []

    def start(self) -> list[Unit]:
        nodes, units = _live_nodes(), []
        kind = ray.remote(
            num_cpus=0, max_concurrency=16, enable_tensor_transport=self._direct, runtime_env=RAY_FULL_PRIORITY
        )(_Holder)
        for node, host in nodes.items():
            name, place = f"holder-{secrets.token_hex(8)}", NodeAffinitySchedulingStrategy(node, soft=False)
            self._own.append(
                kind.options(name=name, namespace=_NAMESPACE, scheduling_strategy=place).remote(self._direct)
            )
            units.append(Unit(name, host, self._settings.capacity // len(nodes)))
        with _translating():
            for node, holder, unit in zip(nodes, self._own, list(units), strict=True):
                try:
                    ray.get(holder.free.remote([]), timeout=_START_S)
                except RayError as error:
                    if node in _live_nodes() and isinstance(error, GetTimeoutError):
                        raise ConnectionError(f"the holder on {unit.host} did not start in {_START_S:g} s") from None
                    if node in _live_nodes():
                        raise
                    units.remove(unit)  # Ray lists a node as alive for some seconds after its death
        return units

    def write(self, block: Block, parts: Sequence[Bytes]) -> int:
        content: Any = np.concatenate(parts) if len(parts) > 1 else parts[0]
        with _translating():
            holder = self._holder(block.unit)
            if self._direct and block.size >= _INLINE_BYTES:
                content = [ray.put(torch.from_numpy(np.require(content, requirements="W")), _tensor_transport="nixl")]
            ray.get(holder.store.remote(block.id, content), timeout=patience_s(self._settings, block.size))
        return 0

    def read(self, spans: Sequence[Span]) -> list[Bytes]:
        by_unit: dict[str, list[tuple[int, int, int]]] = {}
        for block, start, stop in spans:
            by_unit.setdefault(block.unit, []).append((block.id, start, stop))
        timeout_s = patience_s(self._settings, sum(block.size for block in {span.block for span in spans}))
        with _translating():
            replies = ray.get([self._holder(unit).load.remote(own) for unit, own in by_unit.items()], timeout=timeout_s)
            if missing := [block for own, _ in replies for block in own]:
                raise BlocksMissing(missing)
            lent = {unit: iter(own) for unit, (_, own) in zip(by_unit, replies, strict=True)}
            items = [next(lent[span.block.unit]) for span in spans]
            references = list({item for item in items if isinstance(item, ray.ObjectRef)})
            fetched = dict(zip(references, ray.get(references, timeout=timeout_s), strict=True))

        def own(item: Any, span: Span) -> Bytes:
            """What comes from the object store is shared and read-only, so it is copied."""
            if not isinstance(item, ray.ObjectRef):
                return item.copy()
            return fetched[item].numpy() if self._direct else fetched[item][span.start : span.stop].copy()

        return list(map(own, items, spans))

    def free(self, unit: str, blocks: Sequence[Block]) -> None:
        with _translating():
            ray.get(
                self._holder(unit).free.remote([block.id for block in blocks]), timeout=self._settings.unit_timeout_s
            )

    def close(self) -> None:
        """The process stays in the cluster, since others in it may use Ray."""
        while self._own and ray.is_initialized():
            ray.kill(self._own.pop())

    def _holder(self, unit: str) -> Any:
        refuse_fork("ray")
        if not ray.is_initialized():  # or Ray would start a cluster of its own
            raise ConnectionError("this process has left the Ray cluster")
        if unit not in self._holders:
            try:
                self._holders[unit] = ray.get_actor(unit, _NAMESPACE)
            except ValueError:
                raise ConnectionError(f"Ray has no actor {unit}: it has died, or this is another cluster") from None
        return self._holders[unit]


def _start_nixl() -> None:
    """Have Ray make this process's NIXL agent, with a progress thread that sleeps while there is no traffic.

    NIXL's Python class always polls with no delay, which takes a whole core for as long as the process lives. Only its
    bindings take another.
    """
    from nixl import _bindings

    def patient_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _NIXL_POLL_US
        return agent(name, config)

    with _starting_nixl:
        agent = _bindings.nixlAgent
        with mock.patch.object(_bindings, "nixlAgent", patient_agent):
            ray.put(torch.zeros(1), _tensor_transport="nixl")


def _live_nodes() -> dict[str, str]:
    """Their host names, by id."""
    return {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]}


@contextmanager
def _translating() -> Iterator[None]:
    try:
        yield
    except ObjectStoreFullError as error:
        raise MemoryError("Ray's object store is full: lower capacity_bytes, or give Ray more memory") from error
    except RayError as error:
        raise ConnectionError(f"a holder on Ray failed: {error}") from error
