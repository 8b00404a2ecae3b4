"""What travels between a pool and its processes, as JSON."""

from typing import Any

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Request(Message, frozen=True):
    id: int
    body: msgspec.Raw


class Probe(Message, frozen=True):
    """The pool sends this when a call is overdue. A process that is not frozen sends it back."""

    id: int


class Loaded(Message, frozen=True):
    description: Any
    is_async: bool


class NotLoaded(Message, frozen=True):
    reason: str


class Began(Message, frozen=True):
    id: int


class Returned(Message, frozen=True):
    id: int
    body: msgspec.Raw


class Paused(Message, frozen=True):
    paused: bool


ToProcess = Request | Probe
ToPool = Loaded | NotLoaded | Began | Returned | Probe | Paused
