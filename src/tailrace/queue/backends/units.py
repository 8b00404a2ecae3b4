"""The built-in backend: storage units, through shared memory on their own host and over TCP from any other."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from tailrace.queue.backends import BlocksMissing, shared
from tailrace.queue.backends.unit import SPAN_ALIGNMENT, Free, Load, Store, UnitServer
from tailrace.queue.layout import Block, Bytes, Span, Unit, aligned
from tailrace.queue.pool import Pool
from tailrace.queue.settings import Settings


class _Route(NamedTuple):
    pool: Pool
    arena: shared.SharedArena | None


class UnitsBackend:
    def __init__(self, settings: Settings, secret: bytes) -> None:
        self._settings, self._secret = settings, secret
        self._routes: dict[str, _Route] = {}
        self._own: UnitServer | None = None
        self._closed = threading.Event()

    def start(self) -> list[Unit]:
        if not (capacity := self._settings.capacity):
            return []
        self._own = UnitServer(self._settings.host, 0, capacity, self._secret)
        return [self._own.unit]

    def write(self, block: Block, parts: Sequence[Bytes]) -> int:
        route = self._route(block.unit)
        with self._calling(block.unit):
            if route.arena is None or block.size < shared.MAP_BYTES:
                return route.pool.call(Store(block), int, parts)
            handle = route.pool.call(Store(block), int)
            try:
                route.arena.write(msgspec.structs.replace(block, handle=handle), parts)
            except BlocksMissing:
                raise ConnectionError("the block was freed while it was written") from None
        return handle

    def read(self, spans: Sequence[Span]) -> list[Bytes]:
        by_block: dict[int, list[int]] = defaultdict(list)
        for index, span in enumerate(spans):
            by_block[span.block.id].append(index)
        buffers: dict[int, Bytes] = {}
        by_unit: dict[str, list[int]] = defaultdict(list)
        for indexes in by_block.values():
            wanted = [spans[index] for index in indexes]
            block, route = wanted[0].block, self._route(wanted[0].block.unit)
            if route.arena is None or min(block.size, sum(s.stop - s.start for s in wanted)) < shared.MAP_BYTES:
                by_unit[block.unit] += indexes
            else:
                buffers.update(zip(indexes, route.arena.views(wanted), strict=True))
        for unit, indexes in by_unit.items():
            buffers.update(zip(indexes, self._load(unit, [spans[index] for index in indexes]), strict=True))
        return [buffers[index] for index in range(len(spans))]

    def free(self, unit: str, blocks: Sequence[Block]) -> None:
        with self._calling(unit):
            self._route(unit).pool.call(Free([block.id for block in blocks]))

    def close(self) -> None:
        self._closed.set()
        self._close_routes()
        if self._own:
            self._own.close()

    def _load(self, unit: str, spans: list[Span]) -> list[Bytes]:
        with self._calling(unit), self._route(unit).pool.line() as line:
            if missing := line.call(Load([(s.block.id, s.start, s.stop) for s in spans]), list[int]):
                raise BlocksMissing(missing)
            line.read_payload(payload := np.empty(line.connection.unread, np.uint8))
        buffers, at = [], 0
        for _, start, stop in spans:
            buffers.append(payload[at : at + stop - start])
            at += aligned(stop - start, SPAN_ALIGNMENT)
        return buffers

    def _route(self, unit: str) -> _Route:
        if (route := self._routes.get(unit)) is None and not self._closed.is_set():
            route = self._routes.setdefault(unit, self._connect(unit))
        if route is None or self._closed.is_set():  # which may have happened while it was connecting
            self._close_routes()
            raise ConnectionError("the queue client is closed")
        return route

    def _close_routes(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self._routes.popitem()[1].pool.close()

    def _connect(self, unit: str) -> _Route:
        remote, local = (
            Pool(peer, self._secret, self._settings.unit_timeout_s, "storage unit") for peer in unit.split("/")
        )
        if shared.AVAILABLE and self._settings.shared_memory:
            with contextlib.suppress(ConnectionError), local.line():  # refused at once if the unit is on another host
                assert local.descriptor is not None
                try:
                    return _Route(local, shared.SharedArena(os.dup(local.descriptor)))
                except OSError:  # too large for this process's `ulimit -v`
                    return _Route(local, None)
        return _Route(remote, None)

    @contextlib.contextmanager
    def _calling(self, unit: str) -> Iterator[None]:
        """A failure drops the route, whose mapping would keep a dead unit's memory alive. Other calls still finish."""
        try:
            yield
        except ConnectionError:
            self._routes.pop(unit, None)
            raise
