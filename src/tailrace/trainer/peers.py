"""The trainers that share a step: replicas, which are peers, and the shards that may make up each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch.distributed as dist
from torch import Tensor

from tailrace.trainer.batches import balance, micro_batches
from tailrace.trainer.objective import Scope
from tailrace.trainer.parts import Part

BUCKET = 8 << 20  # elements in one collective, which bounds the memory that a transport needs


class Peers(Protocol):
    """What a trainer needs of a `tailrace.comm.Group`. Each collective returns the ranks that took part."""

    rank: int

    @property
    def members(self) -> tuple[int, ...]: ...

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> tuple[int, ...]: ...


class Alone:
    rank, members = 0, (0,)

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> tuple[int, ...]:
        return self.members


ALONE = Alone()


class Shards(NamedTuple):
    """The trainers that hold one model between them. Several are the default process group."""

    rank: int = 0
    size: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def passes(self, parts: Sequence[Part], budget: int, scope: Scope, *, padded: bool = False) -> list[list[Part]]:
        """This shard's micro-batches. All go through the layers together, so one that has fewer gets empty ones."""
        shares = [parts] if self.size == 1 else balance(parts, range(self.size), scope).values()
        batches = [micro_batches(share, budget, scope, padded=padded) for share in shares]
        return batches[self.rank] + [[]] * (max(map(len, batches)) - len(batches[self.rank]))


WHOLE = Shards()


def share_out(
    parts: Sequence[Part], scope: Scope, peers: Peers, work: Callable[[list[Part]], None], own: Tensor
) -> tuple[Tensor, tuple[int, ...]]:
    """Each peer calls `work` on its share of the parts, which adds to `own`. The share of one that dies is divided
    among the rest. Returns the sum of `own` over the survivors, and their ranks."""
    done: dict[int, list[Part]] = {rank: [] for rank in peers.members}
    left, alive, total = parts, peers.members, own
    while left:
        for rank, given in balance(left, alive, scope).items():
            done[rank] += given
            if rank == peers.rank:
                work(given)
        alive = peers.all_reduce(total := own.clone())
        left = [part for rank in list(done) if rank not in alive for part in done.pop(rank)]
    return total, alive
