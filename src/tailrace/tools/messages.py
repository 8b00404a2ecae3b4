"""What travels between the pool and a tool process, as JSON."""

from typing import Any, Literal

import msgspec


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Task(msgspec.Struct, frozen=True):
    """The fields are the arguments of an environment's `reset`."""

    prompt: str
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    seed: int


class Call(Message, frozen=True):
    name: str
    arguments: dict[str, Any] = {}


class Reset(Message, frozen=True):
    episode: int
    task: Task


class Step(Message, frozen=True):
    episode: int
    action: str


class Close(Message, frozen=True):
    episode: int
    patience_s: float = 0.0
    """A `reset` or `step` that is still running gets this long to return. Then `close` is called beside it."""


Request = Call | Reset | Step | Close


class Outcome(msgspec.Struct, frozen=True):
    """With a `problem`, `text` says what went wrong."""

    text: str = ""
    reward: float = 0.0
    done: bool = False
    problem: Literal["timeout", "error"] | None = None
    provoked: bool = False
    """Whether this is of a `Step` that is known to have hung or crashed its process, so the action may be the cause."""
