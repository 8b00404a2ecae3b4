"""A group of ranks that goes on when some of them die."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tailrace.comm import operations
from tailrace.comm.channel import Channel
from tailrace.comm.coordinator_client import CoordinatorClient
from tailrace.comm.errors import Broken, RankLost
from tailrace.comm.link import Link
from tailrace.comm.membership import View
from tailrace.comm.operations import Place, Rounds
from tailrace.comm.reduction import copy
from tailrace.comm.rounds import PeerSet, Round
from tailrace.comm.shared import host_identity

log = logging.getLogger(__name__)

_MOST_FAILURES = 5  # of one operation, with nobody lost

Ranks = tuple[int, ...]
Tensors = Tensor | Sequence[Tensor]
"""One for each rank from 0 up, or a single tensor that holds them end to end. Those of absent ranks are left alone."""


class Group:
    """Ranks 0 to `size - 1` found the group `name` at a `Coordinator`'s address. Any other, and any that
    comes again, waits here until the members call `admit`. No default process group is needed.

    Every collective returns the ranks that took part, which are the same on all of them. If one dies halfway, then
    either all the others get the full result, or all of them do it again without that rank.
    """

    def __init__(
        self, address: str, name: str, rank: int, size: int, *, timeout_s: float = 600.0, shared_memory: bool = True
    ) -> None:
        if size < 1:
            raise ValueError(f"a group is founded by at least one rank, not {size}")
        self.rank, self._timeout_s = rank, timeout_s
        self._coordinator = coordinator = CoordinatorClient(
            address, name, rank, size, host_identity() if shared_memory else ""
        )
        self._links: dict[str, Link | Channel] = {}
        self._pairing = threading.Lock()
        self._finalizer = weakref.finalize(self, _leave, coordinator, self._links)
        self._deadline = time.monotonic() + timeout_s
        try:
            if not coordinator.wait(lambda: coordinator.me.id in coordinator.state.present, timeout_s):
                missing = [other for other in range(size) if other not in coordinator.state.waiting]
                cause = "its members to call admit()" if coordinator.state.present else f"ranks {missing}"
                raise TimeoutError(f"rank {rank} of group {name!r} waited {timeout_s:g} s for {cause}")
            self._enter(coordinator.state.view)
        except BaseException:
            self.close()
            raise

    @property
    def members(self) -> Ranks:
        """As of this rank's latest collective. Ranks are never renumbered."""
        return self._link.ranks

    @property
    def epoch(self) -> int:
        return self._view.epoch

    @property
    def active(self) -> Tensor:
        """[highest member + 1], true for each member."""
        return torch.bincount(torch.tensor(self.members)).bool()

    def barrier(self) -> Ranks:
        return self._perform(operations.barrier)

    def broadcast(self, tensor: Tensor, src: int) -> Ranks:
        return self._perform(operations.broadcast, tensor, src)

    def reduce(self, tensor: Tensor, dst: int, op: Any = "sum") -> Ranks:
        return self._perform(operations.reduce, tensor, dst, op)

    def all_reduce(self, tensor: Tensor, op: Any = "sum") -> Ranks:
        """`op` is "sum", "product", "min", "max", "avg", "band", "bor" or "bxor", or the same from `ReduceOp`."""
        return self._perform(operations.reduce, tensor, None, op)

    def gather(self, outputs: Tensors | None, tensor: Tensor, dst: int) -> Ranks:
        return self._perform(operations.gather, outputs, tensor, dst)

    def all_gather(self, outputs: Tensors, tensor: Tensor) -> Ranks:
        return self._perform(operations.gather, outputs, tensor, None)

    def scatter(self, output: Tensor, inputs: Tensors | None, src: int) -> Ranks:
        return self._perform(operations.scatter, output, inputs, src)

    def reduce_scatter(self, output: Tensor, inputs: Tensors, op: Any = "sum") -> Ranks:
        return self._perform(operations.reduce_scatter, output, inputs, op)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Ranks:
        return self._perform(operations.all_to_all, outputs, inputs)

    def send(self, tensor: Tensor, dst: int, tag: int = 0) -> None:
        """Returns once `dst` is receiving. Transfers between two ranks are taken in order, so tags must match."""
        note = f"send with tag {tag} of {operations.describe(tensor)}"
        self.channel(self.rank, dst).transfer(note, tensor, tensor.numel(), [tensor], self._timeout_s)

    def recv(self, tensor: Tensor, src: int, tag: int = 0) -> None:
        note = f"send with tag {tag} of {operations.describe(tensor)}"
        piece = self.channel(src, self.rank).transfer(note, tensor, tensor.numel(), None, self._timeout_s)
        if piece is not None:
            copy(tensor, piece)

    def channel(self, src: int, dst: int, use: str = "") -> Channel:
        """Returns the one-way channel between this rank and another. Each `use` has its own."""
        coordinator, other = self._coordinator, dst if src == self.rank else src
        coordinator.check()
        state = coordinator.state
        if src == dst:
            raise ValueError(f"rank {src} cannot send to itself")
        if not (peer := next((m for m in state.view.members if m.rank == other and m.id in state.present), None)):
            raise RankLost(f"rank {other} is not a member of group {coordinator.group!r}")
        with self._pairing:
            channel = self._links.get(key := f"{src} to {dst} {use}")
            if not isinstance(channel, Channel) or channel.peer != peer:
                channel = self._links[key] = Channel(coordinator, peer, f"{key} {sorted([peer.id, coordinator.me.id])}")
            return channel

    def admit(self, wait_for: Iterable[int] = ()) -> Ranks:
        """A collective: let in whoever is waiting, and return their ranks. They take part from the next one on."""
        coordinator, wanted = self._coordinator, set(wait_for)

        def missing() -> set[int]:
            return (
                wanted
                - coordinator.state.waiting
                - {m.rank for m in coordinator.state.view.members if m.id in coordinator.state.present}
            )

        if not coordinator.wait(lambda: not missing(), self._timeout_s):
            raise TimeoutError(
                f"waited {self._timeout_s:g} s for ranks {sorted(missing())} to join {coordinator.group!r}"
            )
        admitted: list[int] = []

        def admission(place: Place) -> Rounds:
            own = torch.tensor(bool(coordinator.state.waiting))
            pieces = yield Round("admit", own, [own], lambda *_: (0, 1))
            if any(pieces.values()):
                while (view := self._next_view(admit=True)).admitted is None:
                    pass  # some member had not yet heard that the round was complete
                admitted.extend(view.admitted)
                self._catch_up()

        self._perform(admission)
        return tuple(admitted)

    def close(self) -> None:
        """Leave the group, which goes on without this rank. Harmless to repeat."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _perform(self, operation: Callable[..., Rounds], *arguments: object) -> Ranks:
        self._coordinator.check()
        with self._coordinator.busy:
            self._deadline, self._failures = time.monotonic() + self._timeout_s, 0
            try:
                while True:
                    self._catch_up()
                    if self._attempt(operation(Place(self.rank, self.members), *arguments)):
                        return self.members
            except (ValueError, TypeError, RankLost):  # raised on every rank after the same round, so they are in step
                raise
            except BaseException as error:
                self._abandon(error)
                raise

    def _abandon(self, error: BaseException) -> None:
        """This rank is out of step with the others, who can go on only without it."""
        self._coordinator.close(f"{type(error).__name__} in an earlier collective")
        self.close()

    def _attempt(self, rounds: Rounds) -> bool:
        """False if it has to be begun again, in the next epoch."""
        try:
            offer = next(rounds)
        except (ValueError, TypeError, RankLost) as error:  # the others must hear of it, or they would wait in vain
            refusal = operations.signal(f"nothing, because {error}")
            if self._exchange(refusal):
                raise
            return False
        while self._exchange(offer):
            try:
                offer = rounds.send(self._link.result(offer))
            except StopIteration:
                return True
        return False

    def _exchange(self, offer: Round) -> bool:
        """Whether the round counts as complete. All ranks that go on get the same answer."""
        coordinator, link = self._coordinator, self._link
        if link.closed:
            return False
        link.peer_set.begin(offer.note, self._deadline)
        try:
            link.exchange(offer)
            coordinator.confirm(self._timeout_s)
        except Broken as cause:
            view = self._next_view(cause=cause, staged=link.staged)
            if view.rounds == coordinator.rounds:
                self._failures += view.members == self._view.members
                if self._failures == _MOST_FAILURES:
                    raise ConnectionError(
                        f"the ranks of group {coordinator.group!r} live, and cannot connect: {cause}"
                    ) from None
                return False
        except BaseException as error:
            self._abandon(error)
            raise
        coordinator.rounds += 1
        return True

    def _catch_up(self) -> None:
        coordinator = self._coordinator
        while coordinator.state.closing:
            self._next_view()
        if coordinator.state.view.epoch != self._view.epoch:
            self._link.close()
            if lost := [member.rank for member in self._view.members if member not in coordinator.state.view.members]:
                log.warning("group %r goes on without ranks %s", coordinator.group, lost)
            self._enter(coordinator.state.view)

    def _next_view(self, *, cause: Exception | None = None, staged: bool = False, admit: bool = False) -> View:
        coordinator, epoch = self._coordinator, self._coordinator.state.view.epoch
        self._link.close()
        coordinator.arrive(epoch, staged, admit)
        left_s = self._deadline - time.monotonic()
        if left_s < 0 or not coordinator.wait(lambda: coordinator.state.view.epoch > epoch, left_s):
            raise TimeoutError(
                f"rank {self.rank} of group {coordinator.group!r} waited {self._timeout_s:g} s for a working epoch"
                + (f", after: {cause}" if cause else "")
            )
        return coordinator.state.view

    def _enter(self, view: View) -> None:
        peer_set = PeerSet(self._coordinator, view.members, f"epoch {view.epoch}", view.epoch)
        self._view, self._link = view, Link(peer_set)
        self._links["epoch"] = self._link


def _leave(coordinator: CoordinatorClient, links: dict[str, Link | Channel]) -> None:
    coordinator.close()
    while links:
        links.popitem()[1].close()
