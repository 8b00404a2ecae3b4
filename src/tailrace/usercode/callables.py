"""Describing a Python callable in words that are the same in every process, as neither its pickle nor its repr is."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MOST_DEPTH = 32
_PLAIN = (type(None), Number, str, bytes, PurePath)


class Description:
    """Follows a callable as cloudpickle does: what can be imported goes by its name, and the rest by its content.

    A function's content is its bytecode and the values that it refers to, so the rest of its script may change freely.
    """

    def __init__(self, given: object) -> None:
        self.modules: set[str] = set()
        """The modules that it comes from or uses."""
        self._seen: dict[int, object] = {}
        self.text = self._describe(given, 0)

    def _describe(self, value: Any, depth: int) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if name := self._importable_name(value):
            return name
        if id(value) in self._seen or depth > _MOST_DEPTH:
            return "..."
        if not isinstance(value, tuple):  # whether equal tuples are one object is up to the compiler
            self._seen[id(value)] = value
        parts = []
        with suppress(Exception):  # a proxy may raise anything when it is looked at
            parts = [self._describe(part, depth + 1) for part in self._parts(value)]
        return f"{type(value).__name__}({', '.join(sorted(parts) if isinstance(value, set | frozenset) else parts)})"

    def _importable_name(self, value: Any) -> str | None:
        if not (inspect.isroutine(value) or inspect.isclass(value)):
            return None
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not value:
            return None
        self.modules.add(module)
        return f"{module}.{name}"

    def _parts(self, value: Any) -> Iterator[Any]:
        match value:
            case FunctionType():
                yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
                names = _operands(value.__code__, "LOAD_GLOBAL")
                yield [value.__globals__[name] for name in names if name in value.__globals__]
                for cell in value.__closure__ or ():
                    with suppress(ValueError):  # it is empty
                        yield cell.cell_contents
            case CodeType():
                self.modules.update(_imports(value))
                yield from (value.co_code, value.co_names, value.co_varnames, value.co_consts)
            case partial():
                yield from (value.func, value.args, value.keywords)
            case MethodType():
                yield from (value.__func__, value.__self__)
            case staticmethod() | classmethod():
                yield value.__func__
            case property():
                yield value.fget
            case type():
                yield value.__bases__
                for name, member in vars(value).items():
                    if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                        yield name, member
            case re.Pattern():
                yield from (value.pattern, value.flags)
            case dict():
                yield from value.items()
            case list() | tuple() | set() | frozenset():
                yield from value
            case _:
                # A library's object is known by its class alone: a client or a logger is full of passing state.
                yield type(value)
                yield getattr(value, "__dict__", {}).get("__wrapped__")
                if callable(value) or not self._importable_name(type(value)):
                    yield getattr(value, "__dict__", None)


def _operands(code: CodeType, operation: str) -> Iterator[str]:
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == operation)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _operands(constant, operation)


def _imports(code: CodeType) -> Iterator[str]:
    """Yields `a` and `a.b` for `from a import b`, since `b` may be a module."""
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
            yield module
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
