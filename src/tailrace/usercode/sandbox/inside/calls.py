"""Calling a program's functions from tests in another sandbox. This script is both ends, and the session relays.

Only data crosses, as JSON, and is rebuilt from the standard types. Any other object stays with the program, and the
tests get a `Remote`, which equals nothing but itself. So no comparison ever runs the program's code.
"""

from __future__ import annotations

import builtins
import json
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# The first byte of a message from the tests.
REQUEST, PASSED, FAILED, BROKEN = b"?", b"+", b"-", b"!"
CHECKED = "__checked__"  # the function that the tests call before each assertion

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_COMPARISONS = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint")  # which are told what is expected
_NUMBERS = {"Fraction": "fractions", "Decimal": "decimal", "complex": "builtins"}


def main(send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
    role, *arguments = marshal.loads(receive())
    sys.setrecursionlimit(100_000 if role == "program" else 2000)
    if role == "program":
        _serve(send, receive, *arguments)
    else:
        send(_Tests(send, receive).run(*arguments))
        receive()  # until the session ends it
    os._exit(0)


def encode(value: Any, refer: Callable[[Any], int]) -> Any:
    """Return what JSON can hold. `refer` gives a number to an object that is not data."""
    if isinstance(value, int) and value.bit_length() > 2000:  # Python limits the decimal digits that it converts
        return {"int": hex(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item, refer) for item in value]
    if isinstance(value, dict):
        return {"dict": [[encode(key, refer), encode(item, refer)] for key, item in value.items()]}
    if isinstance(value, bytes | bytearray):
        return {"bytes" if isinstance(value, bytes) else "bytearray": value.hex()}
    if isinstance(value, range | slice):
        return {type(value).__name__: encode([value.start, value.stop, value.step], refer)}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: [encode(item, refer) for item in value]}
    name, module = type(value).__name__, type(value).__module__
    if module == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), refer)
    if (name, module) == ("deque", "collections"):
        return {name: [encode(item, refer) for item in value]}
    if _NUMBERS.get(name) == module:
        return {name: str(value)}
    return {"object": refer(value)}


def decode(data: Any, referent: Callable[[int], Any]) -> Any:
    if isinstance(data, list):
        return [decode(item, referent) for item in data]
    if not isinstance(data, dict):
        return data
    ((name, content),) = data.items()
    if name == "object":
        return referent(int(content))
    if name == "int":
        return int(content, 16)
    if name in _NUMBERS:
        return getattr(__import__(_NUMBERS[name]), name)(str(content))
    if name in ("bytes", "bytearray"):
        return getattr(builtins, name).fromhex(content)
    items = decode(content, referent)
    if name in ("range", "slice"):
        return getattr(builtins, name)(*items)
    if name == "deque":
        return __import__("collections").deque(items)
    return dict(items) if name == "dict" else _COLLECTIONS[name](items)


def _serve(send: Callable[[bytes], None], receive: Callable[[], bytes], *sources: str) -> None:
    module = sys.modules["program"] = type(sys)("program")
    objects: list[Any] = []
    numbers: dict[int, int] = {}

    def refer(value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    try:
        for source in sources[:-1]:
            exec(source, vars(module))
        provided = dict(vars(module))
        exec(compile(sources[-1], "program.py", "exec", dont_inherit=True), vars(module))
    except Exception as error:
        receive()
        send(json.dumps(["raise", "Exception", f"{type(error).__name__}: {error}"[:200]]).encode())
        return

    def find(name: str) -> Any:
        """LeetCode's problems ask for a method of `Solution`."""
        if hasattr(vars(module).get("Solution"), name):
            return getattr(module.Solution(), name)
        if name not in vars(module) or (name in provided and provided[name] is vars(module)[name]):
            raise NameError(f"the program does not define {name}")
        return vars(module)[name]

    operations: dict[str, Callable[..., Any]] = {
        "find": find,
        "call": lambda function, arguments, keywords: function(*arguments, **keywords),
        "next": lambda iterator: [item for _, item in zip(range(1), iterator, strict=False)],
        **{function.__name__: function for function in (getattr, setattr, iter, len, bool, str)},
        "getitem": lambda target, key: target[key],
        "isinstance": lambda value, kind: kind in type(value).__mro__,
        "issubclass": lambda kind, base: base in kind.__mro__,
        "error": _as_error,
    }
    while True:
        operation, *arguments = decode(json.loads(receive()), objects.__getitem__)
        try:
            result = operations[operation](*arguments)
            changed = arguments[1] if operation == "call" and result is None else []
            reply = ["return", encode(result, refer), encode(changed, refer)]
            if type(result).__module__ == "program":  # it may cross as a copy, as a named tuple does
                reply.append(encode(type(result), refer))
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = ["raise", kind.__name__, str(error)[:200]]
            if kind is not type(error):
                reply += encode([type(error), error], refer)
        send(json.dumps(reply).encode())


def _as_error(kind: Any) -> list[Any]:
    """Return the name and the bases of an exception class that is not built in, and nothing for anything else."""
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or kind.__module__ == "builtins":
        return []
    bases = [base for base in kind.__bases__ if issubclass(base, Exception)]
    return [kind.__name__, *(base.__name__ if base.__module__ == "builtins" else base for base in bases)]


def _built_in_error(name: str) -> Any:
    """StopIteration would quietly end a loop of the tests."""
    kind = getattr(builtins, name)
    usable = issubclass(kind, Exception) and not issubclass(kind, StopIteration | UnicodeError)
    return kind if usable else RuntimeError


class _Tests:
    def __init__(self, send: Callable[[bytes], None], receive: Callable[[], bytes]) -> None:
        self._send, self._receive = send, receive
        self._remotes: dict[int, Remote] = {}
        self._program_raised: BaseException | None = None
        self._used_program = self._checked = False
        self._errors: dict[Remote, Any] = {}
        self._copies: dict[int, tuple[Any, Remote]] = {}  # each result that is a copy, by its id, with its class
        # What the tests ask for by name, with its attributes and instances, as opposed to what a function returned.
        self._named: set[Remote] = set()
        self._classes: set[Remote] = set()

    def run(self, given: str, source: str, code: CodeType, names: list[str]) -> bytes:
        module = sys.modules["__main__"] = type(sys)("__main__")
        try:
            exec(given, vars(module))
        except Exception as error:
            return BROKEN + _described(error, "")
        if "random" in source:
            __import__("random").seed(0)
        try:
            found = {name: self._find(name) for name in names}
            self._used_program = not all(isinstance(value, Remote | type) for value in found.values())
            vars(module).update(found | {CHECKED: lambda: setattr(self, "_checked", True)})
            exec(code, vars(module))
        except BaseException as error:
            # Before the first call, all that the program can have caused is a name of the wrong kind.
            in_setup = not self._used_program and not isinstance(error, AssertionError | TypeError | AttributeError)
            broken = (in_setup or isinstance(error, ModuleNotFoundError)) and error is not self._program_raised
            return (BROKEN if broken else FAILED) + _described(error, source)
        if not self._used_program:
            return BROKEN + b"they never call the program"
        return PASSED if self._checked else FAILED + b"no assertion ran"

    def ask(self, operation: str, *arguments: Any) -> Any:
        target = arguments[0] if isinstance(arguments[0], Remote) else None
        request = encode([operation, *arguments], lambda value: self._number(value, target))
        self._send(REQUEST + json.dumps(request).encode())
        self._used_program = True
        try:
            outcome, *contents = json.loads(self._receive())
            result, more, *own = decode(contents, self._remote)
            if outcome == "raise":
                self._program_raised = (self._error(own[0]) if own else _built_in_error(result))(str(more))
                vars(self._program_raised).update({"_remote": own[1]} if own else {})
            elif operation == "call" and result is None:
                _change_in_place(arguments[1], more)
            elif own and not isinstance(result, Remote):
                self._copies[id(result)] = (result, own[0])
        except Exception:
            self._stop(FAILED + b"the program's reply cannot be read")
        if outcome == "raise":
            assert self._program_raised is not None
            raise self._program_raised
        if isinstance(result, Remote) and target in (self._named if operation == "getattr" else self._classes):
            self._named.add(result)
        return result

    def is_instance(self, value: Any, kind: Remote) -> bool:
        if isinstance(value, Remote):
            return self.ask("isinstance", value, kind) is True
        return id(value) in self._copies and self.ask("issubclass", self._copies[id(value)][1], kind) is True

    def _find(self, name: str) -> Any:
        found = self.ask("find", name)
        if not isinstance(found, Remote):
            return found
        self._named.add(found)
        if not name[0].isupper():
            return found
        self._classes.add(found)
        return self._error(found) or found

    def _error(self, kind: Remote) -> Any:
        """Return the class that stands here for one of the program's exceptions, or None if `kind` is not one."""
        if kind not in self._errors and (described := self.ask("error", kind)):
            name, *bases = described
            bases = [_built_in_error(base) if isinstance(base, str) else self._error(base) for base in bases]
            self._errors[kind] = type(name, (*bases, _ProgramsError), {})
        return self._errors.get(kind)

    def _stop(self, verdict: bytes) -> None:
        """End at once, since the tests might catch an exception."""
        self._send(verdict)
        os._exit(0)

    def _remote(self, number: int) -> Remote:
        return self._remotes.setdefault(number, Remote(self, number))

    def _number(self, value: Any, target: Remote | None) -> int:
        """It is the program's fault if a function returned an object where the tests expected data with methods."""
        if not isinstance(value, Remote):
            kind = value if isinstance(value, type) else type(value)
            verdict = BROKEN if target in self._named and not issubclass(kind, _ProgramsError) else FAILED
            self._stop(
                verdict + f"they pass the program a {type(value).__name__}, and only data can be passed".encode()
            )
        return vars(value)["_number"]


class _ProgramsError:
    """An exception of the program's own class, whose attributes stay with the program."""

    def __getattr__(self, name: str) -> Any:
        if "_remote" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["_remote"], name)


class Remote:
    """An object of the program's. It has no comparisons and no arithmetic."""

    def __init__(self, tests: _Tests, number: int) -> None:
        vars(self).update(_ask=tests.ask, _is_instance=tests.is_instance, _number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name in _COMPARISONS or (name.startswith("__") and name != "__name__"):  # numpy compares through these
            raise AttributeError(name)
        return self._ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", self, name, value)

    def __instancecheck__(self, value: Any) -> bool:
        return self._is_instance(value, self)

    def __subclasscheck__(self, kind: Any) -> bool:
        return isinstance(kind, Remote) and self._ask("issubclass", kind, self) is True

    def __getitem__(self, key: Any) -> Any:
        return self._ask("getitem", self, key)

    def __iter__(self) -> Any:
        iterator = self._ask("iter", self)
        while items := self._ask("next", iterator):
            yield items[0]

    def __next__(self) -> Any:
        return next(iter(self._ask("next", self)))

    def __len__(self) -> int:
        return self._ask("len", self)

    def __bool__(self) -> bool:
        return self._ask("bool", self)

    def __str__(self) -> str:
        return self._ask("str", self)


def _change_in_place(arguments: tuple[Any, ...], changed: list[Any]) -> None:
    """This is only for a function that returns None. Any other could pass `f(x) == sorted(x)` by emptying `x`."""
    for old, new in zip(arguments, changed, strict=True):
        if isinstance(old, list):
            old[:] = new
        elif isinstance(old, dict | set):
            old.clear()
            old.update(new)


def _described(error: BaseException, source: str) -> bytes:
    line, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == "tests.py":
            line = f" at {source.splitlines()[trace.tb_lineno - 1].strip()[:200]}"
        trace = trace.tb_next
    return f"{type(error).__name__}{line}: {str(error)[:200]}".removesuffix(": ").encode(errors="replace")
