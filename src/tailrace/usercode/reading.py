"""Reading the user's code when a run starts, without running any of it: a snapshot, and a hash for each setting."""

# ruff: noqa: PTH100, PTH113, PTH114  (`Path` would resolve links, and raise in a folder that may not be entered)

import ast
import contextlib
import functools
import hashlib
import os
import site
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tailrace.usercode.callables import Description
from tailrace.usercode.snapshot import Snapshot

# Of a folder with more Python source than this, only what the code visibly imports is read. A package with more is a
# library, such as transformers installed from a checkout, and is left on the disk.
MOST_BYTES = 16 << 20

Code = str | Callable[..., Any]


def read_code(given: Mapping[str, Sequence[Code]]) -> tuple[Snapshot, dict[str, str]]:
    """Takes the values of each setting. The name of a built-in is no code, and a setting with no code gets no hash."""
    reader, fingerprints = _Reader(), {}
    for key, values in given.items():
        if parts := [part for value in values for part in reader.read(value)]:
            fingerprints[key] = hashlib.sha256(repr(parts).encode()).hexdigest()
    return reader.snapshot, fingerprints


class _Reader:
    def __init__(self) -> None:
        self._working_dir = Path.cwd()
        self.snapshot = Snapshot(working_dir=self._working_dir)
        libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        entries = [Path(os.path.abspath(entry)) for entry in [*sys.path, "."]]
        self._libraries = [entry for entry in entries if any(map(entry.is_relative_to, libraries))]
        self._search_path = [entry for entry in entries if entry not in self._libraries]
        self._listing = functools.cache(_listing)

    def read(self, given: Code) -> list[str]:
        """Returns what to hash. That has no path in it, so a project may be moved."""
        if not isinstance(given, str):
            description = Description(given)
            if getattr(getattr(given, "func", given), "__module__", None) == "__main__":
                self._read_folder(Path(getattr(sys.modules["__main__"], "__file__", "notebook")).resolve().parent)
            return [description.text, *self._read_modules(sorted(description.modules))]
        place, _, name = (given, "", "") if given.endswith(".py") else given.rpartition(":")
        if not place.endswith(".py"):
            return [given, *self._read_modules([place])] if place else []
        file = self.snapshot.files[place] = Path(place).expanduser().resolve()
        self._read_folder(file.parent)
        return [name, *self._follow([file], [file.parent, *self._search_path])]

    def _read_modules(self, names: list[str]) -> list[str]:
        found = [each for name in names for each in self._locate_own(name, self._search_path)]
        for root, _ in found:
            self._read_folder(root)
        return self._follow([file for _, file in found], self._search_path)

    def _follow(self, files: list[Path], roots: list[Path]) -> list[str]:
        """Reads the files and all of the user's that they import, at any depth, and returns their hashes."""
        waiting, hashes = list(files), dict[Path, str]()
        while waiting:
            file = waiting.pop()
            if file in hashes or (source := self._read_file(file)) is None:
                continue
            hashes[file] = hashlib.sha256(source).hexdigest()
            for level, name in _imports(source):
                if level:
                    package = Path(os.path.normpath(file.parent / ("../" * (level - 1))))
                    waiting += [package / "__init__.py", *_module_files(package, name)]
                    continue
                for root, found in self._locate_own(name, roots) or self._locate_nearby(name, file):
                    self._add_root(root)
                    waiting.append(found)
        return sorted(hashes.values())

    def _locate_own(self, name: str, roots: Sequence[Path]) -> list[tuple[Path, Path]]:
        top = name.partition(".")[0]
        return [(root, file) for root, file in _locate(name, roots) if self._listing(root / top) is not None]

    def _locate_nearby(self, name: str, importer: Path) -> list[tuple[Path, Path]]:
        """A module that is nowhere on the path may be one for which the importer extends `sys.path`."""
        if b"sys.path" not in self.snapshot.sources[importer]:
            return []
        if name.partition(".")[0] in sys.stdlib_module_names or _locate(name, self._libraries):
            return []
        above = importer.parent.parent
        return self._locate_own(name, [*sorted(importer.parent.glob("*/")), above, *sorted(above.glob("*/"))])

    def _read_folder(self, folder: Path) -> None:
        """Not every import can be seen in the source, so the neighbours are read too, unless they are too many."""
        self._add_root(folder)
        for file in self._listing(folder) or []:
            self._read_file(file)

    def _add_root(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            self.snapshot.roots[folder] = folder.stat().st_ino

    def _read_file(self, file: Path) -> bytes | None:
        """What is missing or unreadable is left for the import to report."""
        if file not in self.snapshot.sources and os.path.isfile(file):
            with contextlib.suppress(OSError):
                self.snapshot.sources[file] = file.read_bytes()
        return self.snapshot.sources.get(file)


def _imports(source: bytes) -> Iterator[tuple[int, str]]:
    """Yields the number of leading dots and the name of whatever may be a module that it imports, in functions too."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from ((level, f"{module}.{alias.name}" if module else alias.name) for alias in names)
            case ast.Call(
                ast.Attribute(attr="import_module") | ast.Name("import_module" | "__import__"),
                [ast.Constant(str(name)), *_],
            ):
                yield 0, name


def _locate(name: str, roots: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Returns the files that importing the module would run, each with the first of `roots` that has any."""
    if name.partition(".")[0] in ("", "tailrace"):
        return []
    for root in roots:
        if files := _module_files(root, name):
            return [(root, file) for file in files]
    return []


def _module_files(folder: Path, name: str) -> list[Path]:
    files = []
    for part in name.split("."):
        files += [file for file in (folder / part / "__init__.py", folder / f"{part}.py") if os.path.isfile(file)][:1]
        folder /= part
    return files


def _listing(folder: Path) -> list[Path] | None:
    """Returns the folder's Python files, or None if they are too much."""
    files, size = [], 0
    with contextlib.suppress(OSError):
        for file in _python_files(folder):
            files.append(file)
            size += file.stat().st_size
            if size > MOST_BYTES:
                return None
    return files


def _python_files(folder: Path) -> Iterator[Path]:
    """It goes no further into a folder that has none, such as one of data or a virtual environment."""
    yield from filter(os.path.isfile, folder.glob("*.py"))
    for inner in folder.glob("*/"):
        if inner.name.isidentifier() and not os.path.islink(inner) and any(inner.glob("*.py")):
            yield from _python_files(inner)
