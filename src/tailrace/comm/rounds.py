"""The one thing that a transport does, and what it knows of the ranks that it does it with."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.comm.coordinator_client import CoordinatorClient
from tailrace.comm.errors import Broken
from tailrace.comm.membership import Member

NOTE_BYTES = 256
POLL_S = 0.05

Pieces = dict[int, Tensor]
"""By rank, the flat piece that it gave to this one. Empty pieces are left out. Good until the next round."""


class Round(NamedTuple):
    """Each rank offers some elements, and gets a piece of each one's offer. No tensor of the caller's is changed."""

    note: str
    """The operation, in words. Ranks whose notes differ exchange nothing."""
    like: Tensor
    """Has the dtype and the device."""
    parts: Sequence[Tensor]
    """The offer, end to end."""
    cut: Callable[[int, int], tuple[int, int]]
    """(source, destination) -> which elements of the source's offer go there. Every rank has the same function."""


def flattened(offer: Round, device: torch.device) -> Tensor:
    parts = [part.detach().reshape(-1).to(device) for part in offer.parts]
    return parts[0] if len(parts) == 1 else torch.cat([offer.like.new_empty(0, device=device), *parts])


class PeerSet:
    """The members on one link. Every wait on that link asks `check` whether it is still worth waiting."""

    def __init__(
        self, coordinator: CoordinatorClient, members: Sequence[Member], name: str, epoch: int | None = None
    ) -> None:
        """With an `epoch`, the link ends when that does."""
        self.coordinator, self.members, self.name, self.me = coordinator, members, name, coordinator.me
        self.peers = [member for member in members if member != coordinator.me]
        self._epoch, self._keys = epoch, set[str]()
        self.begin("", math.inf)

    def begin(self, activity: str, deadline: float) -> None:
        self._activity, self.deadline = activity, deadline

    def check(self, awaited: Iterable[Member], *, only_them: bool = False) -> None:
        self.coordinator.check()
        state = self.coordinator.state
        if any(member.id not in state.present for member in (awaited if only_them else self.peers)):
            raise Broken("a rank has gone")
        if self._epoch is not None and (state.view.epoch != self._epoch or (state.closing and not only_them)):
            raise Broken("the epoch is closing")
        if time.monotonic() > self.deadline:
            ranks = " or ".join(str(member.rank) for member in awaited)
            raise TimeoutError(
                f"rank {self.me.rank} of group {self.coordinator.group!r} timed out in {self._activity}, "
                f"waiting for rank {ranks}"
            )

    def put(self, key: str, value: bytes) -> None:
        self._keys.add(key := f"{self.name}/{key}")
        self.coordinator.put(key, value)

    def has(self, key: str) -> bool:
        return f"{self.name}/{key}" in self.coordinator.store

    def get(self, key: str, author: Member | None = None) -> bytes:
        while not self.coordinator.wait(lambda: self.has(key), POLL_S):
            self.check([author] if author else self.peers)
        self._keys.add(key := f"{self.name}/{key}")
        return self.coordinator.store[key]

    def gather(self, key: str, value: bytes = b"") -> list[bytes]:
        """Every member's value, through the coordinator. For setting a link up."""
        self.put(f"{key}/{self.me.id}", value)
        return [self.get(f"{key}/{member.id}", member) for member in self.members]

    def forget(self) -> None:
        while self._keys:
            self.coordinator.store.pop(self._keys.pop(), None)
