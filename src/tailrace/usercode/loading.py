"""Finding the user's own code. Importing it runs it, so this belongs in a worker or a child, never the supervisor."""

import difflib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tailrace.errors import InputError
from tailrace.usercode.snapshot import Loader, installed

_files: dict[Path, ModuleType] = {}  # so that two functions from one file share its globals


def find(given: str | Callable[..., Any], built_in: Collection[str] = ()) -> Callable[..., Any]:
    """`given` is FILE.py:NAME, MODULE:NAME or the thing itself. `built_in` only goes into the message."""
    if not isinstance(given, str):
        return given
    place, _, name = given.rpartition(":")
    if not place:
        others = f" or one of {', '.join(built_in)}" if built_in else ""
        raise InputError(f"{given!r} is not FILE.py:NAME, MODULE:NAME{others}.{_suggest(given, built_in)}")
    module = _import(place)
    if not callable(found := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{place} has no function {name!r}.{_suggest(name, functions)}")
    return found


def wanted_arguments(function: Callable[..., Any], offered: Collection[str], more: Mapping[str, Any] = {}) -> list[str]:
    """Those of `offered` that the function declares. It must be callable by keyword with these and `more`."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    names = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(names), **more)
    except TypeError as error:
        name = getattr(getattr(function, "func", function), "__name__", "the function")
        raise InputError(
            f"{name}({', '.join(signature.parameters)}): {error}. "
            f"It is called by keyword, with those that it declares of {', '.join(offered)}."
        ) from None
    return names


@contextmanager
def naming(key: str) -> Iterator[None]:
    """Says which setting an `InputError` is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _import(place: str) -> ModuleType:
    snapshot = installed()
    working_dir = snapshot.working_dir or Path.cwd()
    path = snapshot.files.get(place) or (working_dir / Path(place).expanduser()).resolve()
    if place.endswith(".py") and path not in snapshot.sources and not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        if place.endswith(".py"):
            return _files.get(path) or _files.setdefault(path, _import_file(path))
        sys.path.append(str(working_dir))
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"importing {place} failed{where}: {type(error).__name__}: {error}") from None


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # as for a script, so that the file finds its siblings
    name = f"user_{path.stem}" if path.stem in sys.modules else path.stem  # math.py must not replace math
    spec = importlib.util.spec_from_file_location(name, path, loader=Loader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _suggest(word: str, known: Collection[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(word, list(known), n=1))
