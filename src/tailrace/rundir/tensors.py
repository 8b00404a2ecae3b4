"""The weights in a checkpoint's files, one tensor at a time, however many shards wrote them."""

import json
import os
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tailrace.system.disk import checksum, reading

_SHARDING = "DCP_SHARDING_INFO"  # where torch's writer notes the rows that a file has


class SavedTensors:
    """It keeps its files open, so it can go on reading a checkpoint that a live run has since removed."""

    def __init__(self, checksums: Mapping[Path, str | None]) -> None:
        """`checksums` has the files, each with its checksum if one was recorded."""
        self._parts: dict[str, dict[int, Path]] = defaultdict(dict)  # by name, and then by first row
        self._expected: dict[Path, tuple[Path, str | None]] = {}
        for file, expected in checksums.items():
            with reading(file):
                descriptor = os.open(file, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                if self._index(handle := Path(f"/proc/self/fd/{descriptor}")):
                    self._expected[handle] = file, expected
        self.names = set(self._parts)

    def verify(self) -> None:
        """Raises `Damaged`. Files that hold only the optimiser's state are not read."""
        for handle, (file, expected) in self._expected.items():
            with reading(file):
                if expected is not None and checksum(handle) != expected:
                    raise OSError("its checksum is wrong")

    def read(self, name: str) -> Tensor:
        parts = []
        for _, handle in sorted(self._parts[name].items()):
            with reading(self._expected[handle][0]), safe_open(handle, "pt") as stored:  # or all stays mapped
                parts.append(stored.get_tensor(name))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _index(self, handle: Path) -> bool:
        """Note the model's weights in a file, and return whether it has any."""
        with safe_open(handle, "pt") as stored:
            places = json.loads((stored.metadata() or {}).get(_SHARDING, "{}"))
            names = [name for name in stored.offset_keys() if "/" not in name and not name.startswith("value_head.")]
        for name in names:
            first_row = next(iter(places.get(name, {}).get("saved_offsets", [])), 0)
            self._parts[name][first_row] = handle
        return bool(names)
