"""Rows by fields: which rows exist, and where each written field is stored."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec import Struct

from tailrace.queue.control.cohorts import Cohort, Partition, Stage
from tailrace.queue.control.space import Space, Stored
from tailrace.queue.errors import RowGone
from tailrace.queue.layout import Column, Piece

_ABSENT = (None, 0)


class Claim(Struct, gc=False):
    """The latest lease of one row by one task."""

    attempts: int
    serial: int = 0
    """Tells this delivery from earlier and later ones."""
    duration_s: float = 0.0
    deadline: float = 0.0
    max_attempts: int | None = None
    holder: str = ""


class Row(Struct, gc=False, eq=False):
    id: int
    cohort: Cohort
    place: int
    cells: dict[str, tuple[Stored, int]] = {}
    """By field: its block, and this row's index in that put."""
    key: str | None = None
    custom_meta: dict[Any, Any] | None = None
    """Replaced and never changed, so a reply can be encoded after the server's lock is released."""
    claims: dict[str, Claim] | None = None
    lost_cells: dict[str, tuple[Stored, int]] | None = None
    """By field: the cell that it lost last."""


class Table:
    def __init__(self, space: Space) -> None:
        self.rows: dict[int, Row] = {}
        self.partitions: dict[str, Partition] = {}
        self.next_id = 0
        self.stirred: set[str] = set()
        """The partitions in which a row has changed stage. Whoever serves waiting clients empties it."""
        self._space = space

    def find(self, ids: Sequence[int]) -> list[Row]:
        try:
            return [self.rows[row] for row in ids]
        except KeyError:
            raise RowGone(row for row in ids if row not in self.rows) from None

    def existing(self, ids: Iterable[int]) -> list[Row]:
        return [self.rows[row] for row in dict.fromkeys(ids) if row in self.rows]

    def insert(self, name: str, size: int, stage: Stage = Stage()) -> list[Row]:  # noqa: B008
        if (partition := self.partitions.get(name)) is None:
            partition = self.partitions[name] = Partition(name)
        if not size:
            return []
        place, first = partition.places if partition.cohorts else 0, self.next_id
        cohort = partition.cohort(stage)
        cohort.add(first, first + size)
        rows = [Row(first + index, cohort, place + index) for index in range(size)]
        self.rows.update(zip(range(first, first + size), rows, strict=True))
        self.next_id, partition.places, partition.made = first + size, place + size, partition.made + size
        self.stirred.add(name)
        return rows

    def by_keys(self, name: str, keys: Sequence[str], create: bool) -> list[Row]:
        """Those that exist, in this order."""
        known = self.partitions[name].keys if name in self.partitions else {}
        if create and (new := [key for key in dict.fromkeys(keys) if key not in known]):
            rows, known = self.insert(name, len(new)), self.partitions[name].keys
            for key, row in zip(new, rows, strict=True):
                row.key, known[key] = key, row.id
        return [self.rows[known[key]] for key in keys if key in known]

    def fill(self, rows: list[Row], stored: Stored, columns: Mapping[str, Column]) -> None:
        """Point these rows' fields at the cells of a block."""
        names = frozenset(columns)
        stored.columns, stored.rows = dict(columns), [row.id for row in rows]
        stored.users += len(rows) * len(names)
        for index, row in enumerate(rows):
            written = dict.fromkeys(columns, (stored, index))
            if row.cells:
                for name in names.intersection(row.cells):
                    self._space.release(row.cells[name][0])
                row.cells.update(written)
            else:
                row.cells = written
        self.move(rows, lambda stage: Stage(stage.written | names, stage.lost - names, *stage[2:]))

    def lose(self, blocks: Iterable[int]) -> int:
        """Storage no longer has these blocks. Returns how many rows that touched."""
        touched = set()
        for stored in [self._space.blocks[block] for block in set(blocks) if block in self._space.blocks]:
            for row in self.existing(stored.rows):
                if names := frozenset(name for name, (home, _) in row.cells.items() if home is stored):
                    row.lost_cells = (row.lost_cells or {}) | {name: row.cells[name] for name in names}
                    row.cells = {name: cell for name, cell in row.cells.items() if name not in names}
                    stage = row.cohort.stage
                    self._shift([row], Stage(stage.written - names, stage.lost | names, *stage[2:]))
                    touched.add(row.id)
            self._space.discard(stored.block)
        return len(touched)

    def recover(self, lost: Stored) -> Stored:
        """Storage has this block after all. Rows get back the fields that have not been written since."""
        # Clients may still hold the old record, and will release it, so the count of users starts in a new one.
        found = Stored(lost.block, 0, lost.columns, lost.rows)
        for row in self.existing(lost.rows):
            stage, cells = row.cohort.stage, row.lost_cells or {}
            if names := frozenset(name for name, (home, _) in cells.items() if home is lost) & stage.lost:
                row.cells.update({name: (found, cells.pop(name)[1]) for name in names})
                found.users += len(names)
                self._shift([row], Stage(stage.written | names, stage.lost - names, *stage[2:]))
        return found

    def delete(self, rows: list[Row]) -> None:
        """`rows` has no repeats."""
        for run in _runs(rows):
            run[0].cohort.remove(run[0].id, run[-1].id + 1)
        for stored, cells in Counter([home for row in rows for home, _ in row.cells.values()]).items():
            self._space.release(stored, cells)
        for row in rows:
            del self.rows[row.id]
            if row.key is not None:
                del row.cohort.partition.keys[row.key]

    def move(self, rows: list[Row], change: Callable[[Stage], Stage]) -> None:
        for run in _runs(rows):
            self._shift(run, change(run[0].cohort.stage))

    def _shift(self, run: list[Row], stage: Stage) -> None:
        old, start, stop = run[0].cohort, run[0].id, run[-1].id + 1
        if stage != old.stage:
            new = old.partition.cohort(stage)
            old.remove(start, stop)
            new.add(start, stop)
            for row in run:
                row.cohort = new
            self.stirred.add(old.partition.name)


def locate(rows: list[Row], fields: Iterable[str]) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = {}
    previous, puts = None, []
    for name in fields:
        cells = [row.cells.get(name, _ABSENT) for row in rows]
        if cells != previous:  # fields mostly arrive together
            previous, puts = cells, [(home, [i for _, i in run]) for home, run in groupby(cells, itemgetter(0))]
        pieces[name] = [
            Piece(None, Column("absent", "", (), 0, indexes, indexes))
            if home is None
            else Piece(home.block, home.columns[name].select(indexes))
            for home, indexes in puts
        ]
    return pieces


def _runs(rows: list[Row]) -> Iterator[list[Row]]:
    """Stretches of consecutive ids in one cohort."""
    start = 0
    for index in range(1, len(rows)):
        before, row = rows[index - 1], rows[index]
        if row.id != before.id + 1 or row.cohort is not before.cohort:
            yield rows[start:index]
            start = index
    if rows:
        yield rows[start:]
