"""The files in samples/, which a live run may be adding to, or writing anew after a resume."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from tailrace.rundir.samples import Sample

Split = Literal["train", "val"]
SPLITS: tuple[Split, ...] = ("train", "val")

_NAMES = {"train": re.compile(r"step-([0-9]{1,12})\.jsonl"), "val": re.compile(r"val-([0-9]{1,12})\.jsonl")}
_decode = msgspec.json.Decoder(Sample).decode
_DAMAGED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class SamplesFile(NamedTuple):
    """A file as it was when it was listed. Once it has been written again, it no longer equals this."""

    step: int
    path: str
    size: int
    changed_ns: int

    def read(self) -> tuple[dict[int, Sample], int]:
        """Return its groups by the offset of their lines, and how many lines are damaged.

        A last line with no end may still be on its way, so it counts as neither.
        """
        samples, damaged, offset = {}, 0, 0
        try:
            with Path(self.path).open("rb", buffering=1 << 17) as stream:
                for line in stream:
                    try:
                        samples[offset] = _decode(line)
                    except _DAMAGED:
                        if line.endswith(b"\n") and line.strip():
                            damaged += 1
                    offset += len(line)
        except OSError:
            damaged += 1
        return samples, damaged

    def read_at(self, offset: int) -> Sample | None:
        """Return the group at that offset, or None if the file has changed and so may have another there."""
        with suppress(OSError, *_DAMAGED), Path(self.path).open("rb") as stream:
            stream.seek(offset)
            line = stream.readline()
            status = os.fstat(stream.fileno())
            if (status.st_size, status.st_ctime_ns) == (self.size, self.changed_ns):
                return _decode(line)
        return None


def list_files(folder: Path, split: Split) -> dict[int, SamplesFile]:
    """Return a split's files by step, in the order of the steps."""
    files = {}
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if name := _NAMES[split].fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    files[int(name[1])] = SamplesFile(int(name[1]), entry.path, status.st_size, status.st_ctime_ns)
    return dict(sorted(files.items()))
