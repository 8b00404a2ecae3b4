"""The inside of a scoring process."""

import asyncio
import contextlib
import inspect
import os
import pickle
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection

import msgspec

from tailrace.errors import InputError
from tailrace.rewards import algebra
from tailrace.rewards.function import Reward, to_score
from tailrace.rewards.messages import CRASHED, TIMED_OUT, Clock, Loaded, Reply, Request, Score

_sending = threading.Lock()  # a reward function may call a built-in scorer from a thread of its own


def serve(pickled: bytes, timeout_s: float, connection: Connection) -> None:
    """Load the function and its kwargs, say how that went, and score cases until killed."""
    os.dup2(2, 1)  # the user's prints stay out of the run's standard output
    # An answer that defeats the algebra is wrong, so the algebra must give up before the pool does.
    algebra.checker.time_limit_s = min(algebra.TIME_LIMIT_S, timeout_s / 2)
    try:
        reward = Reward(*pickle.loads(pickled))
    except Exception as error:
        _send(connection, Loaded(error=str(error) if isinstance(error, InputError) else f"cannot load it: {error!r}"))
        return
    algebra.checker.while_starting = partial(_clock_stopped, connection)
    _send(connection, Loaded(is_async=reward.is_async))
    if reward.is_async:
        asyncio.run(_serve_together(reward, timeout_s, connection))
    else:
        _serve_in_turn(reward, connection)


def _serve_in_turn(reward: Reward, connection: Connection) -> None:
    """On the main thread and outside any event loop, so that the function may use signals and `asyncio.run`."""
    loop = asyncio.new_event_loop()
    while True:
        request = _receive(connection)
        try:
            result = reward(request.case)
            if inspect.isawaitable(result):  # a lambda or a decorator around an async function
                result = loop.run_until_complete(result)
            reply = Reply(request.id, to_score(result))
        except BaseException as error:
            reply = _failure(request, error)
        _send(connection, reply)


async def _serve_together(reward: Reward, timeout_s: float, connection: Connection) -> None:
    async def score(request: Request) -> Reply:
        try:
            return Reply(request.id, to_score(await reward(request.case)))
        except BaseException as error:
            return _failure(request, error)

    async def answer(request: Request) -> None:
        # Unlike `wait_for`, this reports in time on a function that ignores its cancellation.
        task = asyncio.create_task(score(request))
        done, _ = await asyncio.wait([task], timeout=timeout_s)
        _send(connection, task.result() if done else Reply(request.id, TIMED_OUT))
        task.cancel()

    async with asyncio.TaskGroup() as tasks:
        asyncio.get_running_loop().add_reader(connection, lambda: tasks.create_task(answer(_receive(connection))))
        await asyncio.Future()


@contextlib.contextmanager
def _clock_stopped(connection: Connection) -> Iterator[None]:
    _send(connection, Clock(running=False))
    try:
        yield
    finally:
        _send(connection, Clock(running=True))


def _failure(request: Request, error: BaseException) -> Reply:
    text = f"On a case from {request.case.data_source!r}:\n" + "".join(traceback.format_exception(error)).rstrip()
    # A program under test that calls sys.exit() would have ended the grader.
    score = CRASHED if isinstance(error, SystemExit) else Score(None, problem="error")
    return Reply(request.id, score, text.encode(errors="replace").decode())


def _receive(connection: Connection) -> Request:
    return msgspec.json.decode(connection.recv_bytes(), type=Request)


def _send(connection: Connection, message: Loaded | Reply | Clock) -> None:
    with _sending:
        connection.send_bytes(msgspec.json.encode(message))
