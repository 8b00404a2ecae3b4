"""lineage.json: where the weights came from that a run began with, and those of its teachers."""

from pathlib import Path
from typing import Literal

import msgspec

from tailrace.system.disk import reading, require_format

FORMAT = 1
FILE = "lineage.json"

# A run's own copies of trained weights that it began with, by their places in its directory.
START = "start"
MODEL, ADAPTER, TEACHER = f"{START}/model", f"{START}/adapter", f"{START}/teacher-"


class Source(msgspec.Struct, frozen=True, kw_only=True):
    given: str
    """As the setting had it."""
    path: str
    """The absolute path of that, or for a model from the hub, of its snapshot."""
    kind: Literal["model", "run", "checkpoint", "adapter"] = "model"
    step: int | None = None
    """Of the earlier run."""
    digest: str = ""
    """Identifies the checkpoint or the adapter."""
    base: str | None = None
    """The folder of an adapter's base model."""
    kept_in: str | None = None
    """The folder in the run directory that has the run's own copy."""


class Lineage(msgspec.Struct, frozen=True):
    format: int
    model: Source
    teachers: list[Source] = []


def read_lineage(run_dir: Path) -> Lineage | None:
    """Release 0.1.0 did not write it."""
    if not (file := run_dir / FILE).exists():
        return None
    with reading(file):
        require_format(file, FORMAT)
        return msgspec.json.decode(file.read_bytes(), type=Lineage)
