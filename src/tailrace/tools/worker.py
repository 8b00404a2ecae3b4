"""The inside of a tool process. All its requests run at once."""

import asyncio
import os
import pickle
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from tailrace.errors import InputError
from tailrace.tools.functions import Environment, Tool, argument_types
from tailrace.tools.messages import Call, Close, Loaded, Outcome, Request, Reset, Step
from tailrace.usercode import find, naming

Code = str | Callable[..., Any]


class _Toolbox:
    def __init__(self, functions: list[tuple[Code, dict[str, Any] | None]], environment: Code | None) -> None:
        """A function that was pickled comes with its arguments' types."""
        self.tools: dict[str, Tool] = {}
        self._episodes: dict[int, Environment] = {}
        with naming("tools.functions"):
            for given, types in functions:
                tool = Tool(function := find(given), argument_types(function) if types is None else types)
                if self.tools.setdefault(tool.name, tool) is not tool:
                    raise InputError(f"two tools are called {tool.name}")
        if environment:
            with naming("tools.environment"):
                self._environment = find(environment)
                Environment.check(self._environment)

    async def handle(self, request: Request) -> Outcome:
        match request:
            case Call(name, arguments) if name in self.tools:
                return await self.tools[name](arguments)
            case Call(name):
                return Outcome(f"there is no tool {name!r}; the tools are {', '.join(self.tools)}", problem="error")
            case Reset(episode, task):
                return await self._episodes.setdefault(episode, Environment()).reset(self._environment, task)
            case Step(episode, action):
                return await self._episodes[episode].step(action)
            case Close(episode, patience_s):
                await self._episodes.pop(episode).close(patience_s)
        return Outcome()


def serve(pickled: bytes, most_characters: int, connection: Connection) -> None:
    """Load the tools and the environment, say how that went, and answer requests until killed."""
    os.dup2(2, 1)  # the user's prints stay out of the run's standard output
    try:
        toolbox = _Toolbox(*pickle.loads(pickled))
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else f"tools: cannot load them: {error!r}"
        connection.send_bytes(msgspec.json.encode(Loaded(error=reason)))
        return
    connection.send_bytes(msgspec.json.encode(Loaded([tool.schema for tool in toolbox.tools.values()])))
    asyncio.run(_serve(toolbox, most_characters, connection))


async def _serve(toolbox: _Toolbox, most_characters: int, connection: Connection) -> None:
    async def answer(message: bytes) -> None:
        number, request = msgspec.json.decode(message, type=tuple[int, Request])
        if isinstance(request, Step):
            connection.send_bytes(msgspec.json.encode((number, None)))  # it has begun
        try:
            outcome = await toolbox.handle(request)
        except BaseException as error:
            # The model reads a tool's error, and a person reads an environment's.
            lines = traceback.format_exception_only if isinstance(request, Call) else traceback.format_exception
            outcome = Outcome("".join(lines(error)).rstrip(), problem="error")
        text, half = outcome.text, most_characters // 2
        text = text if len(text) <= most_characters else text[:half] + text[-half:]
        outcome = msgspec.structs.replace(outcome, text=text.encode(errors="replace").decode())
        connection.send_bytes(msgspec.json.encode((number, outcome)))

    async with asyncio.TaskGroup() as tasks:
        asyncio.get_running_loop().add_reader(connection, lambda: tasks.create_task(answer(connection.recv_bytes())))
        await asyncio.Future()
