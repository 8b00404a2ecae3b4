"""The inside of a tool process. All its requests run at once."""

import traceback
from collections.abc import Callable
from typing import Any

import msgspec

from tailrace.errors import InputError
from tailrace.tools.functions import Environment, Tool, argument_types
from tailrace.tools.messages import Call, Close, Outcome, Request, Reset, Step
from tailrace.usercode import find, naming
from tailrace.usercode.worker import Service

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


def load(
    functions: list[tuple[Code, dict[str, Any] | None]], environment: Code | None, most_characters: int
) -> Service:
    """Loads the tools and the environment. The service's description is the list of the tools' schemas."""
    toolbox = _Toolbox(functions, environment)

    async def answer(request: Request) -> Outcome:
        try:
            outcome = await toolbox.handle(request)
        except BaseException as error:
            # The model reads a tool's error, and a person reads an environment's.
            lines = traceback.format_exception_only if isinstance(request, Call) else traceback.format_exception
            outcome = Outcome("".join(lines(error)).rstrip(), problem="error")
        text, half = outcome.text, most_characters // 2
        text = text if len(text) <= most_characters else text[:half] + text[-half:]
        return msgspec.structs.replace(outcome, text=text.encode(errors="replace").decode())

    return Service(answer, Request, description=[tool.schema for tool in toolbox.tools.values()])
