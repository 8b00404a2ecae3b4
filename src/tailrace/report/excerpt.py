"""Which groups a page that stands alone holds, since a long run's do not all fit."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from tailrace.report.files import Split
from tailrace.report.index import Contents, Index, Snapshot
from tailrace.report.responses import Group, thumbnails
from tailrace.report.search import PAGE, Query, matches, read_group

T = TypeVar("T")
Line = tuple[int, int]
"""A group's step, and its offset in that step's file."""

MOST_BYTES = 8 << 20
"""Of responses and images in a page, over all its runs."""

_VALIDATIONS = 4  # More are kept only once these have every prompt that fits.
_MOST_MISFITS = 20  # After so many groups that did not fit, the room counts as full.


class Excerpt(msgspec.Struct):
    groups: list[Group]
    """In the order of the logs."""
    thumbnails: dict[str, str]
    contents: Contents
    """Of the logs, and not only of these groups."""


def excerpts(
    folder: Path, room: int, views: Sequence[Mapping[str, str]] = (), disputed: Collection[int] = ()
) -> dict[Split, Excerpt]:
    """Choose about `room` bytes of a run's groups.

    `views` are those that the diagnosis links to. `disputed` are the rows of validation that runs disagree on.
    """
    train, val = (Index(folder, split, with_text=False).update() for split in ("train", "val"))
    train_bytes = sum(file.size for file in train.files.values())
    of_val = _Selection(folder, val, max(room // 2, room - 2 * train_bytes))
    _choose_validation(of_val, disputed)
    of_train = _Selection(folder, train, room - of_val.size)
    _choose_training(of_train, [query for query in map(Query.of, views) if query.split == "train"])
    return {"train": of_train.excerpt(), "val": of_val.excerpt()}


class _Selection:
    def __init__(self, folder: Path, snapshot: Snapshot, room: int) -> None:
        self.snapshot, self.size = snapshot, 0
        self._folder, self._room, self._misfits = folder, room, 0
        self._groups: dict[Line, Group] = {}
        self._thumbnails: dict[str, str] = {}

    @property
    def full(self) -> bool:
        return self._misfits >= _MOST_MISFITS

    def add(self, lines: Iterable[Line]) -> bool:
        """Keep all of these groups or none, and tell which."""
        read = (read_group(self.snapshot, *line) for line in lines if line not in self._groups)
        groups = [group for group in read if group]
        images = thumbnails(self._folder, groups)
        size = sum(len(msgspec.json.encode(group)) for group in groups)
        size += sum(len(image) for name, image in images.items() if name not in self._thumbnails)
        if self.size + size > self._room:
            self._misfits += 1
            return False
        self.size += size
        self._groups |= {(group.step, group.offset): group for group in groups}
        self._thumbnails |= images
        return True

    def excerpt(self) -> Excerpt:
        groups = [self._groups[line] for line in sorted(self._groups)]
        return Excerpt(groups, self._thumbnails, self.snapshot.contents())


def _choose_training(selection: _Selection, linked: Sequence[Query]) -> None:
    """Take in turn from the top of each view that a reader is likely to open, and from steps all over the run."""
    snapshot = selection.snapshot
    keys = ["reward", "tokens", *(f"extras.{name}" for name in snapshot.contents().extras[:8])]
    queries = [msgspec.structs.replace(query, find="") for query in linked]  # This index has no text.
    queries += [Query(sort=sign + key) for key in keys for sign in ("-", "")]
    queries += [Query(only="truncated"), Query(only="unscored")]
    tops = [[(step, offset) for step, offset, _ in matches(snapshot, query)[:PAGE].tolist()] for query in queries]
    by_step = _lines_by_step(snapshot)
    over_the_run = _in_turn(*(by_step[step] for step in _spread(list(by_step))))
    for line in _in_turn(over_the_run, _in_turn(*tops)):
        if selection.full:
            break
        selection.add([line])


def _choose_validation(selection: _Selection, disputed: Collection[int]) -> None:
    """Keep the same prompts at every step, so that each can be followed through training."""
    by_step = _lines_by_step(selection.snapshot)
    steps = _spread(list(by_step))
    rows = _rows(selection.snapshot)
    by_row: dict[int, list[Line]] = {}
    for line in (line for step in steps[:_VALIDATIONS] for line in by_step[step]):
        by_row.setdefault(rows[line], []).append(line)
    kept = set()
    for row in _in_turn(sorted(by_row.keys() & disputed), _spread(sorted(by_row))):
        if not selection.full and selection.add(by_row[row]):
            kept.add(row)
    for step in steps[_VALIDATIONS:]:
        if not selection.add(line for line in by_step[step] if rows[line] in kept):
            break


def _rows(snapshot: Snapshot) -> dict[Line, int]:
    """Return the row of the data that each group is of."""
    rows: dict[Line, int] = {}
    for table in (batch.table for batch in snapshot.batches):
        firsts = np.flatnonzero(table["place"].to_numpy() == 0)
        steps, offsets, own = (table[name].to_numpy()[firsts].tolist() for name in ("step", "offset", "row"))
        rows.update(zip(zip(steps, offsets, strict=True), own, strict=True))
    return rows


def _lines_by_step(snapshot: Snapshot) -> dict[int, list[Line]]:
    by_step: dict[int, list[Line]] = {}
    for line in sorted(_rows(snapshot)):
        by_step.setdefault(line[0], []).append(line)
    return by_step


def _spread(items: Sequence[T]) -> list[T]:
    """Put the last first, then the first, then ever closer ones between: wherever it is cut, they are even."""
    bits = len(items).bit_length()
    halvings = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits))  # 0, 1/2, 1/4, 3/4, ...
    places = dict.fromkeys([len(items) - 1, *(share * len(items) >> bits for share in halvings)])
    return [items[place] for place in places] if items else []


def _in_turn(*sources: Iterable[T]) -> Iterator[T]:
    return (item for items in zip_longest(*sources) for item in items if item is not None)
