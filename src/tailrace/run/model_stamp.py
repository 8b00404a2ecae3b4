"""Noticing that a model's folder has changed since the run read it. Weights are too large to keep a copy of."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tailrace.errors import InputError
from tailrace.rundir.identity import SAMPLE_BYTES, SAMPLES, samples

_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
# These are watched too, but are no part of the fingerprint, which runs that can be resumed have stored without them.
_PROCESSOR, _CODE = "*processor_config.json", "*.py"


class _Status(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int


@dataclass(frozen=True)
class ModelStamp:
    key: str
    """The setting that names the folder."""
    folder: Path
    files: dict[str, tuple[_Status, str]]
    """The status and the hash of each file that a worker reads, by name."""
    taken_ns: int

    @classmethod
    def of(cls, key: str, folder: Path) -> "ModelStamp":
        files = {name: (_status(folder / name), _digest(folder / name)) for name in _names(folder)}
        return cls(key, folder, files, time.time_ns())

    @property
    def fingerprint(self) -> str:
        digests = [(name, digest) for name, (_, digest) in self.files.items() if any(map(Path(name).match, _FILES))]
        return hashlib.sha256(repr(digests).encode()).hexdigest()

    def check(self) -> None:
        """Raises `InputError` unless the folder holds the same model. A node's own copy of it passes."""
        names = _names(self.folder)
        for name in sorted({*names, *self.files}):
            if name not in names:
                change = "has gone"
            elif name not in self.files:
                change = "is new"
            elif self._differs(name):
                change = "has been rewritten"
            else:
                continue
            raise InputError(
                f"{self.key}: {self.folder} has changed since the run started: {name} {change}. "
                "Put the model back as it was, and start the run again."
            )

    def _differs(self, name: str) -> bool:
        (status, digest), now = self.files[name], _status(self.folder / name)
        if now == status:
            return False
        # The samples of a large file can miss a change, so there any writing counts as one.
        written = now.modified_ns != status.modified_ns and now.modified_ns > self.taken_ns
        return (written and now.size > SAMPLES * SAMPLE_BYTES) or _digest(self.folder / name) != digest


def _names(folder: Path) -> list[str]:
    """Python files count only where the configuration points to some. Others are the user's own business."""
    config = folder / "config.json"
    patterns = [*_FILES, _PROCESSOR]
    if config.is_file() and b'"auto_map"' in config.read_bytes():
        patterns.append(_CODE)
    return sorted({path.name for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _status(path: Path) -> _Status:
    status = path.stat()
    return _Status(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for sample in samples(path):
        digest.update(sample)
    return digest.hexdigest()
