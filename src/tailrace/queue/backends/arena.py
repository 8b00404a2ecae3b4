"""A unit's memory, and the blocks in it.

The memory has no name, so nothing can be left behind, and it is not counted against /dev/shm, which a container may
limit to 64 MB. Pages are claimed before they are handed out, so a lack of them is an error and never a SIGBUS.
"""

import fcntl
import mmap
import os
import time
import weakref
from collections.abc import Iterable
from itertools import islice

import numpy as np
from msgspec import Struct

from tailrace.queue.backends import shared
from tailrace.queue.backends.allocator import Allocator
from tailrace.queue.layout import Block, Bytes, aligned
from tailrace.queue.settings import mappable

_SPARE_BYTES = 1 << 30  # idle memory that is kept for the next puts
_GROWTH_BYTES = 2 << 20
_SWEEP_S = 0.25


class Slot(Struct, gc=False, eq=False):
    start: int
    size: int
    head: int
    """The stamp's bytes, in a block that can be mapped."""
    transfers: int = 0
    """Sockets that are reading or writing it now."""


class Arena:
    """For one thread at a time."""

    def __init__(self, capacity: int) -> None:
        # With room for gaps, and for views of cleared rows.
        size = aligned(2 * capacity + mappable(_SPARE_BYTES), _GROWTH_BYTES)
        self.descriptor = -1
        if shared.AVAILABLE:
            self.descriptor = os.memfd_create("tailrace-queue")
            weakref.finalize(self, os.close, self.descriptor)
        try:
            if shared.AVAILABLE:
                os.ftruncate(self.descriptor, size)
            self._mapping = mmap.mmap(self.descriptor, size)
        except OSError as error:
            raise MemoryError(
                f"a storage unit of {capacity:,} bytes cannot map its {size:,} ({error.strerror}): "
                "lower capacity_bytes, or raise `ulimit -v` and `ulimit -f`"
            ) from None
        self.slots: dict[int, Slot] = {}
        self._bytes = np.frombuffer(self._mapping, np.uint8)
        self._allocator, self._claimed = Allocator(size), 0
        self._freed: dict[Slot, None] = {}  # and perhaps still in use; oldest first
        self._swept_at = 0.0

    def allocate(self, block: Block) -> Slot:
        if block.id in self.slots or not block.size:
            raise ValueError(f"block {block.id} is empty, or exists already")
        head = shared.STAMP_BYTES if shared.AVAILABLE and block.size >= shared.MAP_BYTES else 0
        size = head + aligned(block.size)
        self._sweep(newest=4)
        if (start := self._allocator.take(size)) is None:
            self._sweep()
            start = self._allocator.take(size)
        if start is None:
            held = sum(slot.size for slot in self._freed)
            raise MemoryError(
                f"the storage unit has no room for {block.size:,} bytes. Tensors from get_data still point at "
                f"{held:,} bytes of cleared rows: drop or clone them, or raise capacity_bytes"
            )
        try:
            self._claim(start + size)
        except OSError as error:
            self._allocator.give(start, size)
            raise MemoryError(f"the storage unit's host has no memory for {block.size:,} more bytes: {error}") from None
        if head:
            stamp = shared.stamp(block)
            self._mapping[start : start + len(stamp)] = stamp
        slot = self.slots[block.id] = Slot(start, size, head)
        return slot

    def content(self, slot: Slot) -> Bytes:
        return self._bytes[slot.start + slot.head : slot.start + slot.size]

    def free(self, ids: Iterable[int]) -> None:
        fresh = dict.fromkeys(self.slots.pop(block) for block in ids if block in self.slots)
        self._freed |= fresh
        # Each look at a slot is a system call, so those that readers keep for long are looked at only now and then.
        self._sweep(len(fresh) if time.monotonic() < self._swept_at + _SWEEP_S else None)
        keep = aligned(self._allocator.top + _SPARE_BYTES, _GROWTH_BYTES)
        if shared.AVAILABLE and keep < self._claimed:
            self._mapping.madvise(mmap.MADV_REMOVE, keep, self._claimed - keep)
            self._claimed = keep

    def _sweep(self, newest: int | None = None) -> None:
        for slot in list(islice(reversed(self._freed), newest)):
            if not slot.transfers and (not slot.head or self._erase_stamp(slot)):
                del self._freed[slot]
                self._allocator.give(slot.start, slot.size)
        if newest is None:
            self._swept_at = time.monotonic()

    def _erase_stamp(self, slot: Slot) -> bool:
        if not shared.lock(self.descriptor, fcntl.F_WRLCK, slot.start):
            return False
        self._mapping[slot.start : slot.start + slot.head] = bytes(slot.head)
        return shared.lock(self.descriptor, fcntl.F_UNLCK, slot.start)

    def _claim(self, stop: int) -> None:
        if shared.AVAILABLE and stop > self._claimed:
            stop = aligned(stop, _GROWTH_BYTES)
            os.posix_fallocate(self.descriptor, self._claimed, stop - self._claimed)
            self._claimed = stop
