"""Rounds between ranks that share a GPU, which NCCL refuses. Each maps the others' offers and reads them there."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from tailrace.comm.errors import breaking
from tailrace.comm.rounds import PeerSet, Pieces, Round
from tailrace.device import map_device_memory, share_device_memory, synchronize


class MappedMemory:
    """As in host memory, a rank has two buffers and uses them in turn."""

    def __init__(self, peer_set: PeerSet, device: torch.device) -> None:
        self._peer_set, self._device, self._turn = peer_set, device, 0
        self._ranks = [member.rank for member in peer_set.members]
        self._buffers: list[Tensor] = []  # by member, each [2, capacity] bytes
        self._earlier: list[Tensor] = []  # a peer may be reading the round before
        self._capacity = 0

    def move(self, offer: Round) -> Pieces:
        """The pieces may be read only after the round's vote, which says that every offer is written."""
        me, dtype = self._peer_set.me, offer.like.dtype
        needed = max(offer.cut(source, to)[1] for source in self._ranks for to in self._ranks) * dtype.itemsize
        if needed > self._capacity or not self._buffers:
            self._grow(1 << max(20, (needed - 1).bit_length()))
        self._turn ^= 1
        boxes = {rank: buffer[self._turn].view(dtype) for rank, buffer in zip(self._ranks, self._buffers, strict=True)}
        at = 0
        for part in offer.parts:
            boxes[me.rank][at : at + part.numel()].view(part.shape).copy_(part.detach())
            at += part.numel()
        synchronize(self._device)  # which also ends this rank's reading of the round before
        pieces = {rank: box[slice(*offer.cut(rank, me.rank))] for rank, box in boxes.items()}
        return {rank: piece.to(self._device) for rank, piece in pieces.items() if len(piece)}

    def close(self) -> None:
        """The buffers go with the object, since the latest round may still be read."""

    def _grow(self, capacity: int) -> None:
        peer_set = self._peer_set
        own = torch.empty(2, capacity, dtype=torch.uint8, device=self._device)
        # A handle counts its users, so each peer gets its own.
        handles = {peer.id: share_device_memory(own) for peer in peer_set.peers}
        offered: list[Any] = list(
            map(msgspec.msgpack.decode, peer_set.gather(f"{capacity}", msgspec.msgpack.encode(handles)))
        )
        self._earlier, self._capacity = self._buffers, capacity
        with breaking():
            self._buffers = [
                own
                if member == peer_set.me
                else map_device_memory(theirs[peer_set.me.id], self._device).view(2, capacity)
                for member, theirs in zip(peer_set.members, offered, strict=True)
            ]
