"""One thread that hears every worker. With a thread for each, a thousand would spend a core on waiting for the GIL."""

import contextlib
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

Sender = TypeVar("Sender")

_HEADER = 4  # a `Connection` sends each message's length first


class Inbox(Generic[Sender]):
    """It never waits for the rest of a message, since a worker may freeze halfway through one."""

    def __init__(self, receive: Callable[[list[tuple[Sender, bytes | None]]], None]) -> None:
        """`receive` gets whatever has come, with None for a connection that has closed."""
        self._receive, self._selector = receive, selectors.DefaultSelector()
        self._sockets: dict[Sender, socket.socket] = {}
        self._stop, stopped = socket.socketpair()
        self._selector.register(stopped, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._listen, name="tailrace-inbox", daemon=True)
        self._thread.start()

    def add(self, sender: Sender, connection: Connection) -> None:
        self._sockets[sender] = own = socket.socket(fileno=os.dup(connection.fileno()))
        self._selector.register(own, selectors.EVENT_READ, (sender, own, bytearray()))

    def hang_up(self, sender: Sender) -> None:
        """A node that is cut off closes nothing by itself."""
        with contextlib.suppress(OSError):
            self._sockets.pop(sender).shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._stop.close()
        self._thread.join()
        for key in self._selector.get_map().values():
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()

    def _listen(self) -> None:
        while all(ready := [key.data for key, _ in self._selector.select()]):
            self._receive([(sender, message) for sender, own, held in ready for message in self._read(own, held)])
            if not any(held for _, _, held in ready):
                time.sleep(2e-5 * len(self._sockets))  # of many workers, hear several at each waking

    def _read(self, own: socket.socket, held: bytearray) -> list[bytes | None]:
        more, messages = b"", list[bytes | None]()
        with contextlib.suppress(OSError):
            more = own.recv(1 << 22 if held else 1 << 12)
        if not more:
            self._selector.unregister(own)
            own.close()
            return [None]
        held += more
        while len(held) >= (end := _HEADER + int.from_bytes(held[:_HEADER])):
            messages.append(bytes(held[_HEADER:end]))
            del held[:end]
        return messages
