"""What a source of groups is, and what it may await: `generate`, `together`, `results_of` and `first_of`.

A source is written as plain `async` code, but asyncio does not run it. `loop.py` does, on the engine's thread and
between its steps, so that it knows what every source is waiting for and can resume them in an order that repeats.
"""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from tailrace.engine.interface import Completion, Request
from tailrace.group import Group, Prompt

T = TypeVar("T")

Generate = Callable[[Request], Awaitable[Completion]]
"""A coroutine's latest completion is held for it, so that its next request may name that one in `follows`."""


class Source(Protocol):
    async def rollout(self, prompt: Prompt, generate: Generate, seed: str, version: int) -> Group:
        """Make a group, all but its text. The weights that `generate` uses are of this version or a later one."""

    def close(self, deadline_s: float) -> None:
        """Close what the user's code holds open. Any thread may call it, whatever the engine's thread is doing."""


def as_greedy(request: Request) -> Request:
    """Return the request for ReMax's baseline. It records what the others do, so that their per-token fields align."""
    return replace(request, sampling=replace(request.sampling, temperature=0.0, top_k=None, top_p=1.0))


class Wait(Generic[T]):
    """Awaiting one hands it to the loop, which later resumes the coroutine with the result."""

    def __await__(self) -> Generator["Wait[T]", T, T]:
        return (yield self)


@dataclass
class ForEngine(Wait[Completion]):
    request: Request


@dataclass
class ForCoroutines(Wait[list[T]]):
    coroutines: list[Coroutine[Any, Any, T]]


@dataclass
class ForFutures(Wait[list[T]]):
    futures: list[Future[T]]


@dataclass
class ForFirst(Wait[Completion | None]):
    sequences: list[int]
    future: Future[None]
    holds_up: bool


def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> Awaitable[list[T]]:
    """Run one or more coroutines side by side, and give their results in order."""
    return ForCoroutines(list(coroutines))


def results_of(futures: Iterable[Future[T]]) -> Awaitable[list[T]]:
    """Wait for one or more futures that other threads settle, and give their results in order."""
    return ForFutures(list(futures))


def first_of(sequences: Collection[int], future: Future[None], *, holds_up: bool) -> Awaitable[Completion | None]:
    """Wait until one of the sequences has finished or the future is done, and give the completion or else None.

    It is for a source that adds sequences to the engine by itself, and releases them. Every wait must name all that are
    unfinished. `holds_up` says whether in lockstep the other coroutines wait for this future too.
    """
    return ForFirst(list(sequences), future, holds_up)
