"""The user's tools and environment, loaded. They run in a tool process."""

import asyncio
import contextlib
import inspect
import json
import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from tailrace.errors import InputError
from tailrace.system.values import unpack
from tailrace.tools.messages import Outcome, Task
from tailrace.usercode import wanted_arguments
from tailrace.usercode.threads import CallThread


def argument_types(function: Callable[..., Any]) -> dict[str, Any]:
    """Of the arguments that the model gives. Call it before pickling, which drops what only an annotation names."""
    bound, plain = getattr(function, "keywords", ()), inspect.unwrap(_plain(function))
    parameters = [parameter for name, parameter in inspect.signature(function).parameters.items() if name not in bound]
    for parameter in parameters:
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if not named or parameter.annotation is parameter.empty or isinstance(parameter.default, FieldInfo):
            raise InputError(
                f"{_name(function)}({parameter.name}): each argument needs a name and a type, as in x: int "
                "or x: Annotated[int, Field(description=...)]"
            )
    written = SimpleNamespace(__annotations__={parameter.name: parameter.annotation for parameter in parameters})
    try:
        return get_type_hints(written, getattr(plain, "__globals__", {}), include_extras=True)
    except NameError as error:
        raise InputError(f"the types of {_name(function)} cannot be read: {error}") from None


class Tool:
    """A typed function. Its signature is both the schema that the model is shown and the check on what it sends."""

    def __init__(self, function: Callable[..., Any], types: dict[str, Any]) -> None:
        self._function, self.name = function, _name(function)
        if not self.name.isidentifier():
            raise InputError(f"{function!r} has no name for the model to call it by: define it with def")
        try:
            self._arguments = _model_of(function, types)
            parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        except PydanticUserError as error:
            raise InputError(f"the types of {self.name} have no JSON schema: {str(error).splitlines()[0]}") from None
        del parameters["title"], parameters["additionalProperties"]
        described = {"name": self.name, "description": inspect.getdoc(_plain(function)) or "", "parameters": parameters}
        self.schema = {"type": "function", "function": described}

    async def __call__(self, arguments: dict[str, Any]) -> Outcome:
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            return Outcome(f"wrong arguments for {self.name}: {'; '.join(faults)}", problem="error")
        given = {name.removeprefix("p_"): getattr(checked, name) for name in checked.model_fields_set}
        with contextlib.closing(CallThread()) as thread:
            return Outcome(_as_text(await thread.run(self._function, **given)))


class Environment:
    """One episode's instance of the user's class. It keeps to one thread, as a database connection needs it to."""

    def __init__(self) -> None:
        self._thread = CallThread()
        self._own: Any = None
        self._made = asyncio.Event()
        self._latest: asyncio.Task[Any] | None = None  # the task that called reset or step last

    @staticmethod
    def check(kind: Callable[..., Any]) -> None:
        reset, step = (getattr(_plain(kind), name, None) for name in ("reset", "step"))
        if not (inspect.isclass(_plain(kind)) and callable(reset) and callable(step)):
            raise InputError(f"{_name(kind) or kind} is not a class with the methods reset and step")
        wanted_arguments(kind, ())
        wanted_arguments(partial(reset, None), Task.__struct_fields__)
        try:
            inspect.signature(step).bind(None, "")
        except TypeError as error:
            raise InputError(f"{_name(kind)}.step should take the action and nothing else: {error}") from None

    async def reset(self, kind: Callable[..., Any], task: Task) -> Outcome:
        self._latest = asyncio.current_task()
        try:
            self._own = await self._thread.run(kind)
        finally:
            self._made.set()
        names = wanted_arguments(self._own.reset, Task.__struct_fields__)
        match await self._thread.run(self._own.reset, **{name: unpack(getattr(task, name)) for name in names}):
            case tuple((observation, dict())) | observation:  # the first is Gymnasium's form
                return Outcome(_observed(observation))

    async def step(self, action: str) -> Outcome:
        self._latest = asyncio.current_task()
        match await self._thread.run(self._own.step, action):
            case (observation, reward, done) | (observation, reward, done, dict()) if math.isfinite(reward):
                return Outcome(_observed(observation), float(reward), bool(done))
            case (observation, reward, terminated, truncated, dict()) if math.isfinite(reward):
                return Outcome(_observed(observation), float(reward), bool(terminated or truncated))
            case other:
                raise TypeError(f"step must return (observation, a finite reward, done), not {other!r:.80}")

    async def close(self, patience_s: float) -> None:
        """A method that does not return must not keep the environment open, and closing it often frees that method."""
        await self._made.wait()
        if self._latest and not self._latest.done():
            await asyncio.wait([self._latest], timeout=patience_s)
            self._latest.cancel()
        if self._thread.busy:
            self._thread.close()
            self._thread = CallThread()
        with contextlib.closing(self._thread):
            if hasattr(self._own, "close"):
                await self._thread.run(self._own.close)


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _model_of(function: Callable[..., Any], types: dict[str, Any]) -> type[BaseModel]:
    parameters, fields = inspect.signature(function).parameters, dict[str, Any]()
    for name, kind in types.items():
        default = ... if parameters[name].default is inspect.Parameter.empty else parameters[name].default
        fields[f"p_{name}"] = kind, Field(default, alias=name)  # so that none can clash with pydantic's own
    return create_model("Arguments", __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _plain(function: Callable[..., Any]) -> Any:
    return function.func if isinstance(function, partial) else function


def _name(function: Callable[..., Any]) -> str:
    return getattr(_plain(function), "__name__", "")


def _observed(observation: Any) -> str:
    return "" if observation is None else _as_text(observation)


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
