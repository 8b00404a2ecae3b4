"""A rank's connection to the coordinator. Its threads show signs of life, and keep `state` and `store` up to date."""

import contextlib
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable

import msgspec

from tailrace.comm import messages
from tailrace.comm.errors import Evicted
from tailrace.comm.membership import MAX_RANK, Arrival, Member, State

_DISMISSALS = {kind.__name__: kind for kind in (Evicted, PermissionError, ValueError)}
_CONNECT_S = 30.0


class CoordinatorClient:
    def __init__(self, address: str, group: str, rank: int, size: int, host: str) -> None:
        if not 0 <= rank <= MAX_RANK or not 0 <= size <= MAX_RANK:
            raise ValueError(f"a rank and a size are from 0 to {MAX_RANK:,}, not {rank} and {size}")
        secret, peer = messages.parse_address(address)
        key = secrets.token_hex(12)
        self.group, self.me, self.state = group, Member(rank, key, host or key), State()
        self.store: dict[str, bytes] = {}
        self.rounds = 0
        """How many the group has completed."""
        self.busy = threading.Lock()
        """Held through a collective. Between them this rank arrives by itself, so that it holds nobody up."""
        self.dismissal: Exception | None = None
        self._changed, self._sending = threading.Condition(), threading.Lock()
        self._safe_until = 0.0
        self._arrived_from, self._connected, self._pid = 0, True, os.getpid()
        try:
            self._socket = socket.create_connection(peer, _CONNECT_S)
            self._lines = self._socket.makefile("rb")
            greeting = msgspec.json.decode(self._lines.readline(messages.MAX_LINE_BYTES), type=messages.Greeting)
        except (OSError, msgspec.DecodeError) as error:
            raise ConnectionError(f"no coordinator answers at {peer[0]}:{peer[1]}: {error}") from None
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.interface: str = self._socket.getsockname()[0]
        """This host's address on the way to the coordinator."""
        _seats.add(self)
        self._send(messages.Join(messages.proof(secret, greeting.nonce), group, self.me, size))
        threading.Thread(target=self._listen, name="tailrace-coordinator-client", daemon=True).start()
        threading.Thread(target=self._beat, args=(greeting, size), name="tailrace-beat", daemon=True).start()

    @property
    def forked(self) -> bool:
        return self._pid != os.getpid()

    def put(self, key: str, value: bytes) -> None:
        self._send(messages.Entry(key, value))

    def arrive(self, epoch: int, staged: bool = False, admit: bool = False) -> None:
        """With `busy` held. This rank will take part in no further round of that epoch."""
        if epoch > self._arrived_from:
            self._arrived_from = epoch
            self._send(Arrival(epoch, self.rounds, staged, admit))

    def wait(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """For news from the coordinator. False if the time runs out."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or not self._connected, min(timeout_s, threading.TIMEOUT_MAX))
            self.check()
            if not (met := bool(condition())) and not self._connected:
                raise ConnectionError(f"the coordinator of group {self.group!r} has gone")
            return met

    def confirm(self, timeout_s: float) -> None:
        """That this rank is still in. One that wakes from a freeze can find a round that the others have given up."""

        def safe() -> bool:
            return time.monotonic() < self._safe_until

        if not safe() and not self.wait(lambda: safe() or not self._connected, timeout_s):
            raise TimeoutError(f"the coordinator of group {self.group!r} does not answer")

    def check(self) -> None:
        if self.dismissal:
            raise type(self.dismissal)(*self.dismissal.args)

    def close(self, reason: str = "it was closed") -> None:
        self.dismissal = self.dismissal or ConnectionError(f"this rank has left group {self.group!r}: {reason}")
        if not self.forked:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, message: msgspec.Struct) -> None:
        with self._sending, contextlib.suppress(OSError):  # `_listen` finds out too, and wakes whoever is waiting
            self._socket.sendall(messages.as_line(message))

    def _listen(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            while not self.dismissal:
                message = msgspec.json.decode(self._lines.readline(), type=messages.ToRank)
                with self._changed:
                    if isinstance(message, State):
                        if self.me.id not in self.state.present:
                            self.rounds = message.view.rounds
                        self.state = message
                    elif isinstance(message, messages.Beat):
                        self._safe_until = message.safe_until
                    elif isinstance(message, messages.Entry):
                        self.store[message.key] = message.value
                    else:
                        self.dismissal = _DISMISSALS[message.kind](message.reason)
                    self._changed.notify_all()
                self._arrive_if_idle()
        with self._changed:
            self._connected = False
            self._changed.notify_all()
        with self._sending:
            self._lines.close()
            self._socket.close()

    def _beat(self, greeting: messages.Greeting, size: int) -> None:
        """In a group of size 0 nobody waits for this rank to arrive, so it need only keep from being put out."""
        while self._connected:
            self._send(messages.Beat(time.monotonic() + greeting.safe_s))
            self._arrive_if_idle()
            time.sleep(greeting.beat_s if size else min(greeting.safe_s / 10, 10))

    def _arrive_if_idle(self) -> None:
        if self.state.closing and self.busy.acquire(blocking=False):
            with self._changed:
                if self.state.closing and self.me.id in self.state.present:
                    self.arrive(self.state.view.epoch)
            self.busy.release()


def _after_fork() -> None:
    """A child, such as a data loader's, is no member. If it kept the connection it would hide its parent's death."""
    for coordinator in _seats:
        coordinator.close("this is a forked process")
        if (descriptor := coordinator._socket.detach()) >= 0:
            os.close(descriptor)


_seats: weakref.WeakSet[CoordinatorClient] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
