"""One set of members, connected by the best transport for each tensor."""

import functools
import zlib
from collections import defaultdict

import torch

from tailrace.comm.mapped import MappedMemory
from tailrace.comm.rounds import NOTE_BYTES, PeerSet, Pieces, Round, flattened
from tailrace.comm.shared import SharedMemory
from tailrace.comm.torch_transport import TorchTransport
from tailrace.device import CPU, device_identity, is_cpu, maps_memory
from tailrace.system.fork_safety import keep_in_forks

_HOST = torch.device(CPU.name)


class Link:
    """A round ends with a vote, which a rank gives only when its own death could no longer keep the result from anyone.
    So if `exchange` returns on any rank, `result` works on all, even on those where `exchange` raised `Broken`."""

    def __init__(self, peer_set: PeerSet) -> None:
        self.peer_set, self.ranks = peer_set, tuple(member.rank for member in peer_set.members)
        self.closed = self.staged = False
        """`staged`: this rank has the whole result in memory of its own, whatever becomes of the vote."""
        self._one_host = len({member.host for member in peer_set.members}) == 1 and peer_set.me.host != peer_set.me.id
        self._shared: SharedMemory | None = None
        self._carriers: dict[torch.device, TorchTransport | MappedMemory] = {}
        self._notes: list[bytes] = []
        self._pieces: Pieces | None = None

    def exchange(self, offer: Round) -> None:
        self._notes, self._pieces, self.staged, note = [], None, False, _encoded(offer.note)
        if not self.peer_set.peers:
            own = flattened(offer, offer.like.device)[slice(*offer.cut(*self.ranks * 2))]
            self._pieces = {self.ranks[0]: own} if len(own) else {}
        elif self._one_host and is_cpu(offer.like.device):
            self._shared_memory().meet(note, offer)
        elif len(set(self._meet(note))) == 1:
            carrier = self._carrier(offer.like.device)
            self._pieces, self.staged = carrier.move(offer), isinstance(carrier, TorchTransport)
            self._meet(note)

    def result(self, offer: Round) -> Pieces:
        if self._pieces is not None:
            return self._pieces
        notes = self._shared.notes() if self._shared else self._notes
        if self._shared and notes.count(notes[0]) == len(notes):
            return self._shared.pieces(offer)
        callers = defaultdict(list)
        for rank, note in zip(self.ranks, notes, strict=False):
            callers[note.decode(errors="replace").rstrip()].append(str(rank))
        calls = "".join(f"\n  rank {', '.join(ranks)}: {note}" for note, ranks in callers.items())
        raise ValueError(f"the ranks of group {self.peer_set.coordinator.group!r} disagree on what to do{calls}")

    def close(self) -> None:
        """Peers that are waiting for this rank find out at once. A forked child leaves its parent's link alone."""
        if not self.closed and not self.peer_set.coordinator.forked:
            self.closed = True
            for transport in filter(None, {self._shared, *self._carriers.values()}):
                transport.close()
            self.peer_set.forget()

    def _meet(self, note: bytes) -> list[bytes]:
        if self._one_host:
            (shared := self._shared_memory()).meet(note)
            return shared.notes()
        gloo = self._carrier(_HOST)
        assert isinstance(gloo, TorchTransport)
        self._notes = gloo.notes(note)
        return self._notes

    def _shared_memory(self) -> SharedMemory:
        if self._shared is None:
            self._shared = SharedMemory(self.peer_set)
        return self._shared

    def _carrier(self, device: torch.device) -> TorchTransport | MappedMemory:
        if device not in self._carriers:
            keep_in_forks(self)
            peer_set = self.peer_set
            devices = set() if is_cpu(device) else set(peer_set.gather("device", device_identity(device).encode()))
            if is_cpu(device) or len(devices) == len(self.ranks):
                self._carriers[device] = TorchTransport(peer_set, device)
            elif len(devices) == 1 and self._one_host and maps_memory(device):  # a rank may not see any other
                self._carriers[device] = MappedMemory(peer_set, device)
            else:
                self._carriers[device] = self._carrier(_HOST)
        return self._carriers[device]


@functools.lru_cache(256)
def _encoded(note: str) -> bytes:
    text = note.encode()
    if len(text) > NOTE_BYTES:
        text = text[: NOTE_BYTES - 16] + f"... ({zlib.crc32(text):08x})".encode()
    return text.ljust(NOTE_BYTES)
