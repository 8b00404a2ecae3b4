"""Which responses a view of the explorer lists. A page that stands alone does the same by itself, in `search.js`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace.errors import InputError
from tailrace.report.files import Split
from tailrace.report.index import Batch, Contents, Snapshot
from tailrace.report.responses import Group, thumbnails

PAGE = 50
MOST_COLUMNS = 6
"""How many steps are shown side by side when one prompt is followed."""

_Number = Annotated[int, msgspec.Meta(ge=0, le=10**12)]


class Query(msgspec.Struct, frozen=True):
    """The parameters of the page's address that choose responses."""

    split: Split = "train"
    steps: Annotated[str, msgspec.Meta(pattern=r"^(newest|[0-9]{0,12}(-[0-9]{0,12})?)\Z")] = ""
    """One step, a range of which either end may be open, or `newest`."""
    sort: Annotated[str, msgspec.Meta(pattern=r"^-?((step|reward|tokens)\Z|extras\.)")] = "-step"
    """With a minus, the highest is first."""
    only: Literal["", "truncated", "unscored"] = ""
    source: str | None = None
    find: Annotated[str, msgspec.Meta(max_length=1000)] = ""
    within: Literal["responses", "prompts"] = msgspec.field(default="responses", name="in")
    prompt: _Number | None = None
    """A row of the data."""
    page: Annotated[int, msgspec.Meta(ge=1, le=10**12)] = 1

    @classmethod
    def of(cls, parameters: Mapping[str, str]) -> "Query":
        try:
            return msgspec.convert(parameters, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"The address has a value that cannot be read: {error}") from None

    def step_range(self, newest: int) -> tuple[int, int]:
        if self.steps == "newest":
            return newest, newest
        first, dash, last = self.steps.partition("-")
        return int(first or 0), int((last if dash else first) or newest)


class Found(msgspec.Struct):
    total: int
    steps: int
    """In how many steps those responses are."""
    hits: list[Group]
    """Each has the one response that was found."""
    thumbnails: dict[str, str]
    contents: Contents
    complete: bool
    """If not, the logs are still being read, and only `contents.responses` of them were searched."""


def search(folder: Path, snapshot: Snapshot, query: Query) -> Found:
    found = matches(snapshot, query)
    steps = np.unique(found[:, 0])
    if query.prompt is None:
        shown = found[(query.page - 1) * PAGE : query.page * PAGE]
    else:
        shown = found[np.isin(found[:, 0], _evenly(steps.tolist(), MOST_COLUMNS))]
    groups: dict[tuple[int, int], Group | None] = {}
    hits, complete = [], snapshot.complete
    for step, offset, place in shown.tolist():
        if (step, offset) not in groups:
            groups[step, offset] = read_group(snapshot, step, offset)
        if group := groups[step, offset]:
            hits.append(msgspec.structs.replace(group, responses=[group.responses[place]]))
        else:
            complete = False
    return Found(len(found), len(steps), hits, thumbnails(folder, hits), snapshot.contents(), complete)


def read_group(snapshot: Snapshot, step: int, offset: int) -> Group | None:
    """Return None if its file has changed since the snapshot."""
    sample = snapshot.files[step].read_at(offset)
    return Group.of(sample, step, offset) if sample else None


def matches(snapshot: Snapshot, query: Query) -> np.ndarray:
    """Return [n, 3]: the step, the group's offset and the place in it of every response that matches, in order.

    Those that lack the value to sort by come last. Among equals the newest step is first.
    """
    steps = query.step_range(max(snapshot.files, default=0))
    with ThreadPoolExecutor(pa.cpu_count() if query.find else 1) as threads:
        parts = [part for part in threads.map(partial(_matches_in, query, steps), snapshot.batches) if part]
    if not parts:
        return np.empty((0, 3), np.int64)
    places = np.concatenate([places for places, _ in parts])
    values = np.concatenate([values for _, values in parts])
    return places[np.lexsort((-places[:, 0], -values if query.sort.startswith("-") else values))]


def _matches_in(query: Query, steps: tuple[int, int], batch: Batch) -> tuple[np.ndarray, np.ndarray] | None:
    table = batch.table

    def column(name: str) -> np.ndarray:
        return table[name].to_numpy(zero_copy_only=False)

    wanted = (column("step") >= steps[0]) & (column("step") <= steps[1])
    if query.prompt is not None:
        wanted &= column("row") == query.prompt
    if query.only:
        wanted &= column(query.only)
    if query.source is not None:
        wanted &= _of_each_response(table["source"], pc.equal(table["source"].dictionary, query.source))
    if not wanted.any():
        return None
    if query.find and query.within == "prompts":
        wanted &= _of_each_response(table["prompt"], _contains(table["prompt"].dictionary, query.find))
    elif query.find:
        wanted &= _contains(table["text"], query.find).to_numpy(zero_copy_only=False)
    key = query.sort.removeprefix("-")
    values = column(key) if key in table.schema.names else np.full(len(wanted), np.nan)
    places = np.stack([column(name)[wanted] for name in ("step", "offset", "place")], axis=1)
    return places, values[wanted].astype(np.float64)


def _contains(texts: pa.Array, wanted: str) -> pa.Array:
    if wanted.isascii():  # As bytes it is up to four times as fast, since Unicode has more cases of "k" and "s".
        texts = texts.view(pa.large_binary())
    return pc.match_substring(texts, wanted, ignore_case=True)


def _of_each_response(shared: pa.DictionaryArray, of_each_group: pa.Array) -> np.ndarray:
    return of_each_group.take(shared.indices).to_numpy(zero_copy_only=False)


def _evenly(steps: Sequence[int], most: int) -> list[int]:
    """Choose at most that many, from the first to the last."""
    if len(steps) <= most:
        return list(steps)
    return [steps[place * (len(steps) - 1) // (most - 1)] for place in range(most)]
