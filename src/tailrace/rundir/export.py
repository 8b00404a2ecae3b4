"""`model/` and `adapter/`: folders that a run renews, and in which users keep files of their own.

A new export is written beside the old one, and the two folders are swapped in one act. What the old one holds that
the run did not write, or that someone has edited since, then moves over.
"""

import filecmp
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec

from tailrace.system.disk import Damaged, checksum, exchange, make_durable, reading, replace_file, require_format

log = logging.getLogger(__name__)

FORMAT = 1
RECORD = "tailrace.json"

# What release 0.1.0 wrote, which left no record. Nothing tells whether its small files have been edited since.
_UNRECORDED_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5})?\.safetensors(\.index\.json)?")
_UNRECORDED_TEXT = re.compile(r"(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja")


class Record(msgspec.Struct, frozen=True):
    format: int
    step: int
    checkpoint: str
    """Identifies the checkpoint with the same weights. A step that is taken again gives another."""
    checksums: dict[str, str]
    """Of the files that the run wrote, by their paths in the folder."""


class ExportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = path.resolve()  # it may be a link to a larger disk
        self._draft = self._folder.with_name(f"{self._folder.name}.partial")
        self._replaced = self._folder.with_name(f"{self._folder.name}.replaced")

    def has_weights(self) -> bool:
        return any(self._folder.glob("*.safetensors"))

    def holds(self, checkpoint: str) -> bool:
        """Whether it has that checkpoint's weights, and all the files that go with them."""
        record = read_record(self._folder)
        if record is None or record.checkpoint != checkpoint:
            return False
        return all((self._folder / name).exists() for name in record.checksums)

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Give an empty folder for a trainer to fill. It is removed unless `install` is called within the block."""
        self.recover()
        self._draft.mkdir(parents=True)
        try:
            yield self._draft
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)

    def install(self, step: int, checkpoint: str, written: Mapping[Path, str]) -> None:
        """`written` has the checksums of the draft's files, and perhaps of others."""
        write_record(self._draft, step, checkpoint, written)
        if not self._folder.exists():
            self._draft.rename(self._folder)
        else:
            self._draft.rename(self._replaced)
            if not exchange(self._replaced, self._folder):  # as on NFS, where for an instant there is no folder
                self._replaced.rename(self._draft)
                self._folder.rename(self._replaced)
                self._draft.rename(self._folder)
        make_durable(self._folder.parent)
        self.recover()

    def recover(self) -> None:
        """Finish a swap, which a kill may have cut short at any point."""
        if self._replaced.exists() and not self._folder.exists():
            self._replaced.rename(self._folder)
        if self._replaced.exists():
            self._clear(self._replaced, read_record(self._replaced))
            (self._replaced / RECORD).unlink(missing_ok=True)
            self._replaced.rmdir()
        shutil.rmtree(self._draft, ignore_errors=True)

    def _clear(self, folder: Path, record: Record | None) -> None:
        """Empty a folder of the replaced export: delete what the run wrote, and move the rest to the new export."""
        written = record.checksums if record else {}
        # The user's own files go first, as they need no reading.
        for entry in sorted(folder.iterdir(), key=lambda entry: str(entry.relative_to(self._replaced)) in written):
            name = str(entry.relative_to(self._replaced))
            target = self._folder / name
            if name == RECORD:
                continue
            if entry.is_symlink():
                _move(entry, target)
            elif entry.is_dir() and target.is_dir():
                self._clear(entry, record)
                entry.rmdir()
            elif entry.is_file() and _is_ours(entry, name, record):
                entry.unlink()
            else:
                _move(entry, target, outdated=record is None and bool(_UNRECORDED_TEXT.fullmatch(name)))


def _is_ours(file: Path, name: str, record: Record | None) -> bool:
    if record is None:
        return bool(_UNRECORDED_WEIGHTS.fullmatch(name))
    return name in record.checksums and record.checksums[name] == checksum(file)


def _move(entry: Path, target: Path, *, outdated: bool = False) -> None:
    """The user's file gets another name if the new export has its own, or if under it tools would misread the model."""
    if outdated or target.exists():
        if entry.is_file() and target.is_file() and filecmp.cmp(entry, target, shallow=False):
            entry.unlink()
            return
        names = (target.with_name(f"{target.name}.yours-{number}") for number in count(1))
        taken, target = target, next(name for name in names if not name.exists())
        log.warning("%s may have changes of yours, so it is kept as %s", taken, target.name)
    entry.rename(target)


def write_record(folder: Path, step: int, checkpoint: str, written: Mapping[Path, str]) -> None:
    own = {file: value for file, value in written.items() if file.is_relative_to(folder)}
    checksums = {str(file.relative_to(folder)): value for file, value in own.items() if file.name != RECORD}
    replace_file(folder / RECORD, msgspec.json.format(msgspec.json.encode(Record(FORMAT, step, checkpoint, checksums))))
    make_durable(folder)


def read_record(folder: Path) -> Record | None:
    with suppress(Damaged), reading(file := folder / RECORD):
        require_format(file, FORMAT)
        return msgspec.json.decode(file.read_bytes(), type=Record)
    return None
