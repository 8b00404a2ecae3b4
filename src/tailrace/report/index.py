"""A table with a row for each logged response, by which they are searched, filtered and sorted.

It is a cache that lasts as long as the process. Nothing is written to the run directory, and before each use it is
compared with the files: whatever has changed is read again.
"""

import math
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from tailrace.report.files import SamplesFile, Split, list_files
from tailrace.report.responses import is_unscored, searched_text
from tailrace.rundir.samples import Sample
from tailrace.system.collector import collector_paused

BATCH_BYTES = 4 << 20
"""Files are read this many bytes at a time, so that memory does not grow with the run."""


class Contents(msgspec.Struct):
    """What a split's logs have, for the page's controls and for saying what is left out."""

    responses: int
    groups: int
    steps: int
    first_step: int | None
    last_step: int | None
    sources: list[str]
    extras: list[str]
    rewarded: bool
    damaged_lines: int


@dataclass(frozen=True)
class Batch:
    files: frozenset[SamplesFile]
    table: pa.RecordBatch
    """Each file's responses are together and in their own order. The columns are those of `read_batch`."""
    groups: int
    sources: frozenset[str]
    rewarded: bool
    damaged_lines: int


@dataclass(frozen=True)
class Snapshot:
    files: dict[int, SamplesFile]
    batches: tuple[Batch, ...]
    complete: bool
    """Whether the batches have all the files."""

    def contents(self) -> Contents:
        batches = self.batches
        columns = {name for batch in batches for name in batch.table.schema.names}
        return Contents(
            responses=sum(batch.table.num_rows for batch in batches),
            groups=sum(batch.groups for batch in batches),
            steps=len(self.files),
            first_step=min(self.files, default=None),
            last_step=max(self.files, default=None),
            sources=sorted({source for batch in batches for source in batch.sources}),
            extras=sorted(name.removeprefix("extras.") for name in columns if name.startswith("extras.")),
            rewarded=any(batch.rewarded for batch in batches),
            damaged_lines=sum(batch.damaged_lines for batch in batches),
        )


class Index:
    """One split of one run. Any thread may use it."""

    def __init__(self, folder: Path, split: Split, *, with_text: bool = True) -> None:
        self.folder, self._split, self._with_text = folder, split, with_text
        self._lock = threading.Lock()
        self._latest = Snapshot({}, (), complete=False)

    def update(self, patience_s: float = math.inf) -> Snapshot:
        """Read what is new, the latest steps first, and return what there is after that many seconds."""
        deadline = time.monotonic() + patience_s
        if not self._lock.acquire(timeout=min(patience_s, threading.TIMEOUT_MAX)):
            latest = self._latest
            return Snapshot(latest.files, latest.batches, complete=False)
        try:
            files = list_files(self.folder, self._split)
            batches, unread = _reusable(self._latest.batches, set(files.values()))
            while True:
                if unread:
                    batches.append(read_batch(_take_newest(unread), with_text=self._with_text))
                self._latest = Snapshot(files, tuple(batches), complete=not unread)
                if not unread or time.monotonic() >= deadline:
                    return self._latest
        finally:
            self._lock.release()


def _reusable(batches: tuple[Batch, ...], files: set[SamplesFile]) -> tuple[list[Batch], list[SamplesFile]]:
    """Return the batches that still hold, and the files that are in none of those, in the order of the steps."""
    kept = [batch for batch in batches if batch.files <= files]
    if sum(len(batch.files) for batch in kept) < len(files):
        # A small batch is read again with the new files, or following a run would make a batch of each step.
        kept = [batch for batch in kept if sum(file.size for file in batch.files) >= BATCH_BYTES]
    return kept, sorted(files.difference(*(batch.files for batch in kept)))


def _take_newest(unread: list[SamplesFile]) -> list[SamplesFile]:
    taken, size = [], 0
    while unread and size < BATCH_BYTES:
        taken.append(unread.pop())
        size += taken[-1].size
    return taken


@collector_paused()  # decoded lines have no cycles, and looking for some would double the time
def read_batch(files: list[SamplesFile], *, with_text: bool) -> Batch:
    steps: list[int] = []
    offsets: list[int] = []
    samples: list[Sample] = []
    damaged_lines = 0
    for file in files:
        found, damaged = file.read()
        steps += [file.step] * len(found)
        offsets += found.keys()
        samples += found.values()
        damaged_lines += damaged
    responses = [response for sample in samples for response in sample.responses]
    sizes = np.array([len(sample.responses) for sample in samples], np.int64)
    group_of = np.repeat(np.arange(len(samples)), sizes)

    def shared(texts: list[str]) -> pa.Array:
        """Store a text once for each group, and not for each of its responses."""
        return pa.DictionaryArray.from_arrays(group_of, pa.array(texts, pa.large_string()))

    columns = {
        "step": np.array(steps, np.int64)[group_of],
        "offset": np.array(offsets, np.int64)[group_of],
        "place": np.arange(len(responses)) - (np.cumsum(sizes) - sizes)[group_of],
        "row": np.array([sample.row for sample in samples], np.int64)[group_of],
        "source": shared([sample.data_source for sample in samples]),
        "tokens": pa.array([response.tokens for response in responses], pa.int64()),
        "truncated": pa.array([response.truncated for response in responses], pa.bool_()),
        "unscored": pa.array(list(map(is_unscored, responses)), pa.bool_()),
        "reward": pa.array([response.reward for response in responses], pa.float64()),
    }
    for name in {name for response in responses for name in response.extras}:
        columns[f"extras.{name}"] = pa.array([response.extras.get(name) for response in responses], pa.float64())
    if with_text:
        columns["prompt"] = shared([sample.prompt for sample in samples])
        columns["text"] = pa.array(list(map(searched_text, responses)), pa.large_string())
    return Batch(
        files=frozenset(files),
        table=_on_disk(pa.record_batch(columns)),
        groups=len(samples),
        sources=frozenset(sample.data_source for sample in samples),
        rewarded=any(response.reward is not None or response.problem for response in responses),
        damaged_lines=damaged_lines,
    )


def _on_disk(table: pa.RecordBatch) -> pa.RecordBatch:
    """Map the table from a private file that is at once removed, so that a run's text need not fit in memory."""
    try:
        with tempfile.NamedTemporaryFile(prefix="tailrace-report-") as file:
            with pa.OSFile(file.name, "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
                writer.write_batch(table)
            with pa.memory_map(file.name) as source:
                return pa.ipc.open_file(source).get_batch(0)
    except OSError:  # There is no room for temporary files, so it stays in memory.
        return table
