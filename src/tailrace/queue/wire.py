"""Messages on a socket.

The two ends first prove to each other that they know the queue's secret, without sending it. After that each request
gets one reply, and both have this form:

    header size (u32) | payload size (u64) | header (MessagePack) | payload (raw bytes)
"""

import contextlib
import hmac
import os
import secrets
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tailrace.queue.errors import LeaseLost, RowGone, RowLost, StaleRows, UnitFailed

MAX_HEADER_BYTES = 64 << 20
PROTOCOL = b"tailrace-queue/1"

_PREFIX = struct.Struct("<IQ")
_NONCE_BYTES, _PROOF_BYTES = 16, 32
_BUNDLE_BYTES = 1 << 16  # smaller parts are joined, since a copy costs less than a system call
_WATCH_S, _MOST_MISSES, _RETRY_EVERY = 1e-3, 4, 32
_watching = threading.Lock()

REFUSALS = (
    LeaseLost,
    RowGone,
    RowLost,
    UnitFailed,
    TimeoutError,
    ConnectionError,
    MemoryError,
    ValueError,
    RuntimeError,
)
_REFUSALS = {kind.__name__: kind for kind in REFUSALS}


def _plain_scalar(value: object) -> object:
    """Names and numbers often come out of NumPy arrays."""
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} is not a name or a number")


_encode = msgspec.msgpack.Encoder(enc_hook=_plain_scalar).encode


class Reply(msgspec.Struct, array_like=True):
    """The encoded result of a request or, if `error` names an exception, of its argument."""

    error: str | None
    value: msgspec.Raw

    def result(self, kind: Any) -> Any:
        if self.error is not None:
            raise _REFUSALS[self.error](msgspec.msgpack.decode(self.value))
        return msgspec.msgpack.decode(self.value, type=kind)


def refusal(error: Exception) -> tuple[str, object]:
    for name, kind in _REFUSALS.items():
        if isinstance(error, kind):
            return name, error.global_indexes if isinstance(error, StaleRows) else str(error)
    return "RuntimeError", f"the queue could not carry this out: {type(error).__name__}: {error}"


def pack(header: object, payload: Sequence[Any] = ()) -> list[Any]:
    """A message, as buffers to send in order. The payload's are flat and of bytes, and are not copied."""
    content = _encode(header)
    _check_size(len(content), MAX_HEADER_BYTES, "metadata")
    return [_PREFIX.pack(len(content), sum(map(len, payload))) + content, *payload]


def encoded(result: object) -> msgspec.Raw:
    """A reply's value, for a server that has to know at once whether it can be sent."""
    content = _encode(result)
    _check_size(len(content) + 2, MAX_HEADER_BYTES, "metadata")
    return msgspec.Raw(content)


def _check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(f"a message has {size:,} bytes of {what} and the limit is {limit:,}; use smaller batches")


class Connection:
    """One end of a connection, for one thread at a time."""

    def __init__(self, sock: socket.socket) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):  # notice a host that vanished within two minutes, not two hours
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
        self.socket = sock
        self.unread = 0
        """What remains of the latest message's payload."""
        self._ahead, self._misses = memoryview(b""), 0

    def challenge(self, secret: bytes, descriptors: Sequence[int]) -> None:
        """The server's side of the greeting. A client that passes it on a Unix socket is given the descriptors."""
        nonce = secrets.token_bytes(_NONCE_BYTES)
        self.socket.sendall(PROTOCOL + nonce)
        both = nonce + self._read(_NONCE_BYTES)
        if not hmac.compare_digest(self._read(_PROOF_BYTES), _proof(secret, b"client", both)):
            self.socket.sendall(bytes(_PROOF_BYTES))
            raise PermissionError("the client does not know the secret")
        if descriptors and self.socket.family == socket.AF_UNIX:
            socket.send_fds(self.socket, [_proof(secret, b"server", both)], descriptors)
        else:
            self.socket.sendall(_proof(secret, b"server", both))

    def answer(self, secret: bytes) -> list[int]:
        """The client's side of the greeting. Returns the descriptors that came with it."""
        if self._read(len(PROTOCOL)) != PROTOCOL:
            raise ConnectionError("it is not a Tailrace queue of this version")
        nonce = secrets.token_bytes(_NONCE_BYTES)
        both = bytes(self._read(_NONCE_BYTES)) + nonce
        self.socket.sendall(nonce + _proof(secret, b"client", both))
        first, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not hmac.compare_digest(first + self._read(_PROOF_BYTES - 1), _proof(secret, b"server", both)):
            raise PermissionError("the queue refused the secret in this address")
        return descriptors

    def send(self, parts: Sequence[Any]) -> None:
        bundle: list[Any] = []
        size = 0
        for part in parts:
            if bundle and size + len(part) > _BUNDLE_BYTES:
                self._send(bundle)
                bundle, size = [], 0
            bundle.append(part)
            size += len(part)
        self._send(bundle)

    def receive(self, max_payload: int) -> memoryview:
        """The next message's header. Sizes are checked before anything is allocated."""
        if not self._ahead:
            self._stay_awake()
            self._ahead = memoryview(self.socket.recv(_BUNDLE_BYTES))
        header_bytes, payload_bytes = _PREFIX.unpack(self._read(_PREFIX.size))
        _check_size(header_bytes, MAX_HEADER_BYTES, "metadata")
        _check_size(payload_bytes, max_payload, "data")
        self.unread = payload_bytes
        return self._read(header_bytes)

    def read_payload(self, into: Any) -> None:
        """Fill a flat buffer of bytes with the next part of the payload."""
        if len(into) > self.unread:
            raise ValueError(f"malformed message: {len(into):,} bytes of data are due, and it has {self.unread:,}")
        self._fill(memoryview(into))
        self.unread -= len(into)

    def skip_payload(self) -> None:
        while self.unread:
            self.read_payload(bytearray(min(self.unread, 1 << 20)))

    def hung_up(self) -> bool:
        """Whether the other end has gone. Only for a socket with no time-out, whose peer awaits a reply."""
        try:
            return not self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    def interrupt(self, how: int = socket.SHUT_RDWR) -> None:
        """Make the thread that is using this connection fail at once. Any thread may call it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(how)

    def close(self) -> None:
        self.socket.close()

    def _stay_awake(self) -> None:
        """Waking a core that has gone to sleep takes longer than most requests. So while messages follow closely on
        each other, one thread of a process watches for the next for a moment before it sleeps."""
        if self._misses >= _MOST_MISSES:
            self._misses = (self._misses + 1) % _RETRY_EVERY
        elif _watching.acquire(blocking=False):
            try:
                poll, until = select.poll(), time.monotonic() + _WATCH_S
                poll.register(self.socket, select.POLLIN)
                while not (arrived := poll.poll(0)) and time.monotonic() < until:
                    os.sched_yield()
                self._misses = 0 if arrived else self._misses + 1
            finally:
                _watching.release()

    def _send(self, bundle: list[Any]) -> None:
        # Not sendall, whose time-out is for the whole of a large payload and not for a silence.
        rest = memoryview(bundle[0] if len(bundle) == 1 else b"".join(bundle))
        while rest:
            rest = rest[self.socket.send(rest) :]

    def _read(self, size: int) -> memoryview:
        if size <= len(self._ahead):
            result, self._ahead = self._ahead[:size], self._ahead[size:]
        else:
            self._fill(result := memoryview(bytearray(size)))
        return result

    def _fill(self, view: memoryview) -> None:
        done = min(len(view), len(self._ahead))
        view[:done], self._ahead = self._ahead[:done], self._ahead[done:]
        while done < len(view):
            if not (received := self.socket.recv_into(view[done:], 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was closed")
            done += received


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")
