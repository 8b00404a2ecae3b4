"""The driver runs a source on an engine, for many prompts at once. The rollout worker and the validator each have one.

Everything here happens on the engine's thread, and nothing blocks. A coroutine runs until it awaits, and is resumed:

    generate(request)       by the step that finishes its sequence
    together(coroutines)    when the last of them returns
    results_of(futures)     at the start of a step, once their threads have each posted an event
"""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from tailrace.engine.interface import Request, RolloutEngine
from tailrace.errors import InputError
from tailrace.group import Group, Media, Prompt
from tailrace.rollout.source import ForCoroutines, ForEngine, ForFutures, Source

Key = TypeVar("Key")
Event = Callable[[], None]


@dataclass(eq=False)
class _Task:
    coroutine: Coroutine[Any, Any, Any]
    on_return: Callable[[Any], None]
    held: int | None = None
    """The id of its latest sequence, which the engine holds until the next one begins or the task ends."""
    missing: int = 0
    """How many of the futures or coroutines that it awaits are not done."""


class Driver(Generic[Key]):
    """The engine's thread must call whatever is handed to `post`. When the driver is not `busy`, wait for that.

    In lockstep, the results of futures go in together, once the engine has nothing else to do. What it batches then
    never depends on which came first, so a synchronous run repeats exactly.
    """

    def __init__(
        self,
        engine: RolloutEngine,
        source: Source,
        post: Callable[[Event], None],
        *,
        lockstep: bool,
        encode: Callable[[Prompt], Media] | None = None,
    ) -> None:
        """`encode` is for prompts with images. Each request of the group gets its result, so no source has to know."""
        self.engine, self._encode = engine, encode
        self.unfinished = 0
        """How many groups have been added, and not yet returned by a step."""
        self._source, self._post, self._lockstep = source, post, lockstep
        self._generating: dict[int, _Task] = {}  # by the id of the sequence
        self._waiting: dict[_Task, list[Future[Any]]] = {}  # in the order in which they began to wait
        self._ready: set[_Task] = set()  # those of them whose futures are all done
        self._finished: list[tuple[Key, Group]] = []
        self._closed = False

    @property
    def busy(self) -> bool:
        """Whether a step would do anything."""
        return self.engine.busy or self._results_are_due() or bool(self._finished)

    def add(self, key: Key, prompt: Prompt, seed: str) -> None:
        self.unfinished += 1
        media = None
        if prompt.images:
            if self._encode is None:
                raise InputError(f"row {prompt.row} has images, which none of the rows checked at the start had")
            media = self._encode(prompt)

        def generate(request: Request) -> ForEngine:
            return ForEngine(request if media is None else replace(request, media=media))

        def finish(group: Group) -> None:
            group.media = media
            self._finished.append((key, group))

        self._resume(_Task(self._source.rollout(prompt, generate, seed, self.engine.version), finish), None)

    def step(self) -> list[tuple[Key, Group]]:
        """Take one step of the engine, and return the groups that are finished. They have no text yet."""
        if self._results_are_due():
            for task in [task for task in self._waiting if task in self._ready]:
                self._ready.remove(task)
                self._resume(task, [future.result() for future in self._waiting.pop(task)])
        for completion in self.engine.step():
            task = self._generating.pop(completion.id)
            task.held = completion.id
            self._resume(task, completion)
        finished, self._finished = self._finished, []
        self.unfinished -= len(finished)
        return finished

    def close(self, deadline_s: float) -> None:
        """Close every open environment, and wait for that at most `deadline_s` in all.

        Any thread may call it, whatever the engine's thread is doing. From then on no environment is opened, and a
        group that still needs a tool or its environment never finishes.
        """
        self._closed = True  # first, so that no response finishes with a failure that the closing itself has caused
        self._source.close(deadline_s)

    def _resume(self, task: _Task, result: object) -> None:
        """Run a coroutine up to its next `await`, and begin what it awaits there."""
        try:
            awaited = task.coroutine.send(result)
        except StopIteration as returned:
            self._release(task)
            task.on_return(returned.value)
            return
        match awaited:
            case ForEngine(request):
                self._generating[self.engine.add(request)] = task
                self._release(task)
            case ForCoroutines(coroutines):
                self._fork(task, coroutines)
            case ForFutures(futures):
                self._watch(task, futures)
            case _:
                raise TypeError(f"a source may await only generate, together and results_of, and not {awaited!r}")

    def _release(self, task: _Task) -> None:
        if task.held is not None:
            self.engine.release(task.held)
            task.held = None

    def _fork(self, parent: _Task, coroutines: list[Coroutine[Any, Any, Any]]) -> None:
        results: list[object] = [None] * len(coroutines)

        def on_return(index: int, result: object) -> None:
            results[index] = result
            parent.missing -= 1
            if not parent.missing:
                self._resume(parent, results)

        parent.missing = len(coroutines)
        for index, coroutine in enumerate(coroutines):
            self._resume(_Task(coroutine, partial(on_return, index)), None)

    def _watch(self, task: _Task, futures: list[Future[Any]]) -> None:
        def arrive() -> None:
            task.missing -= 1
            if not task.missing:
                self._ready.add(task)

        def on_done(_: Future[Any]) -> None:  # in the thread that settles the future
            if not self._closed:
                self._post(arrive)

        task.missing = len(futures)
        self._waiting[task] = futures
        for future in futures:
            future.add_done_callback(on_done)

    def _results_are_due(self) -> bool:
        if self._lockstep and (self.engine.busy or len(self._ready) < len(self._waiting)):
            return False
        return bool(self._ready)


def rollout_without_engine(source: Source, prompt: Prompt, seed: str, version: int) -> Group:
    """Return the group of a source that awaits nothing."""

    def generate(request: Request) -> NoReturn:
        raise TypeError("this source has no engine")

    try:
        awaited = source.rollout(prompt, generate, seed, version).send(None)
    except StopIteration as returned:
        return returned.value
    raise TypeError(f"a source with no engine has no driver either, and cannot await {awaited!r}")
