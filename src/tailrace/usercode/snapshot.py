"""The user's Python files as they were when the run started, and importing from those in place of the disk.

Modules keep their real paths, so `__file__` leads to the data files beside them. No bytecode is read or written:
Python knows a stale .pyc file only by its source's size and the second in which that was saved.
"""

# ruff: noqa: PTH100, PTH118  (the import system names files by strings, and does not resolve links)

import contextlib
import linecache
import os
import sys
from dataclasses import dataclass, field
from importlib import machinery
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


@dataclass(frozen=True)
class Snapshot:
    sources: dict[Path, bytes] = field(default_factory=dict)
    """The content of each file, by its absolute path."""
    roots: dict[Path, int] = field(default_factory=dict)
    """The folders from which those files are imported, each with its inode."""
    files: dict[str, Path] = field(default_factory=dict)
    """The path that each FILE.py of the settings led to."""
    working_dir: Path | None = None

    def install(self) -> None:
        """Makes this process import these files from here, whatever becomes of them on the disk."""
        global _installed
        _installed = self
        if not self.sources:
            return
        _sources.update({str(path): source for path, source in self.sources.items()})
        above = {folder for parent in {path.parent for path in self.sources} for folder in (parent, *parent.parents)}
        _folders.update(str(folder) for folder in above if any(map(folder.is_relative_to, self.roots)))
        if self.working_dir:  # a relative entry would follow a working directory that is moved
            sys.path[:] = [os.path.normpath(self.working_dir / entry) for entry in sys.path]
        sys.path_hooks.insert(0, _Finder.for_folder)
        for entry in [entry for entry in sys.path_importer_cache if _known_as(entry)]:
            del sys.path_importer_cache[entry]
        sys.addaudithook(_release_written)


_installed = Snapshot()
_sources: dict[str, bytes] = {}
_folders: set[str] = set()


def installed() -> Snapshot:
    """Returns the snapshot that this process imports from, which is empty outside a run."""
    return _installed


class Loader(machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return _sources[path] if path in _sources else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        code = compile(source, self.path, "exec", dont_inherit=True)
        # Tracebacks and `inspect` read their lines here. An entry without a time is never compared with the disk.
        with contextlib.suppress(UnicodeDecodeError, SyntaxError):  # Python lets a stray byte in a comment pass
            lines = [f"{line}\n" for line in decode_source(source).removesuffix("\n").split("\n")]
            linecache.cache[self.path] = len(source), None, lines, self.path
        return code


class _Finder(machinery.FileFinder):
    """Finds the modules of one folder: in the snapshot, or else on the disk."""

    @classmethod
    def for_folder(cls, entry: str) -> "_Finder":
        if not (folder := _known_as(entry)):
            raise ImportError("this folder is not in the snapshot", path=entry)
        return cls(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        on_disk = super().find_spec(fullname, target)
        if on_disk and isinstance(on_disk.loader, machinery.ExtensionFileLoader):  # it goes before its source
            return on_disk
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if path in _sources:
                return spec_from_file_location(fullname, path, loader=Loader(fullname, path))
        if on_disk is None and stem in _folders:
            namespace = machinery.ModuleSpec(fullname, None)
            namespace.submodule_search_locations = [stem]
            return namespace
        return on_disk


def _known_as(entry: str) -> str | None:
    """Returns the name under which the snapshot has this folder, if it does."""
    with contextlib.suppress(OSError):  # the working directory has gone
        return next((name for name in (os.path.abspath(entry), os.path.realpath(entry)) if name in _folders), None)
    return None


def _release_written(event: str, arguments: tuple[Any, ...]) -> None:
    """A grader may write a program to a file and import it. It must get that, and not what an earlier run left."""
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        path = arguments[0]
    elif event == "os.rename":
        path = arguments[1]
    else:
        return
    if not isinstance(path, int) and (name := os.fsdecode(path)).endswith(".py"):
        with contextlib.suppress(OSError):
            for known in (os.path.abspath(name), os.path.realpath(name)):
                _sources.pop(known, None)
