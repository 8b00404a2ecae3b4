"""What each request does to the rows. A request that is refused changes nothing, unless its method says otherwise."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tailrace.queue import messages
from tailrace.queue.control.cohorts import Cohort, Stage, count, in_order
from tailrace.queue.control.leases import Leases, serials
from tailrace.queue.control.space import Space, Stored
from tailrace.queue.control.table import Row, Table, locate
from tailrace.queue.errors import LeaseLost, RowLost
from tailrace.queue.layout import Piece
from tailrace.queue.messages import Batch
from tailrace.queue.samplers import BUILT_IN, BaseSampler, SequentialSampler
from tailrace.queue.values import unpack_metadata


class Controller:
    def __init__(self, sampler: BaseSampler | None = None, expected_rows: int = 0) -> None:
        self.sampler = sampler or SequentialSampler()
        self.space = Space()
        self.table = Table(self.space)
        self.leases = Leases(self.table, self.sampler.forget)
        self.name = secrets.token_hex(8)
        self.inherited: dict[str, int] = {}
        """For each queue whose checkpoint was loaded here, the id below which the two mean the same rows."""
        self._expected_rows = expected_rows

    def commit(self, request: messages.Commit, stored: Stored | None) -> Batch:
        """Make or find the rows and give them the block's fields, all in one act."""
        size = len(request.keys) if request.keys else len(request.rows) if request.partition is None else request.size
        if size != request.size:
            raise ValueError(f"the data has {request.size} rows and the metadata has {size}")
        if len(request.custom_meta) not in (0, size):
            raise ValueError(f"the data has {size} rows and custom_meta has {len(request.custom_meta)}")
        if request.columns and not (stored and all(c.fits(size, stored.block) for c in request.columns.values())):
            raise ValueError("the columns of this put do not fit its block")
        held, lost = self.leases.sort(request.rows, request.leases)
        if request.partition is None:
            rows = self.table.find(request.rows)
        if lost:
            raise LeaseLost(lost)
        if request.partition is not None and request.keys:
            rows = self.table.by_keys(request.partition, request.keys, create=True)
        elif request.partition is not None:
            rows = self.table.insert(request.partition, size, Stage(frozenset(request.columns)))
        if stored and request.columns:
            self.table.fill(rows, stored, request.columns)
        for row, changes in zip(rows, request.custom_meta, strict=False):
            if changes:
                row.custom_meta = (row.custom_meta or {}) | changes
                self.table.stirred.add(row.cohort.partition.name)  # a sampler may have been waiting for it
        for task, leased in held.items() if request.ack else ():
            self.leases.ack(leased, task)
        return describe(rows, _common_fields(rows)) if request.keys else Batch([row.id for row in rows])

    def fetch(self, request: messages.Fetch, now: float) -> Batch | None:
        """The sampler's choice of the ready rows, taken on lease or for good; None if the request has to wait."""
        name, task, fields = request.partition, request.task, frozenset(request.fields)
        ready = self.ready(request)
        config = unpack_metadata(request.config) if request.config else {}
        if count(ready) < request.min_size and not self.sampler.has_cached_result(name, task, config):
            return None
        # A user's sampler may want a list. The built-in ones read no further than they need.
        ids: Any = in_order(ready) if type(self.sampler) in BUILT_IN.values() else list(in_order(ready))
        context = {
            "task_name": task,
            "partition_id": name,
            "partition": _View(self.table, task),
            "min_size": request.min_size,
        }
        selected, consumed = self.sampler.sample(ids, request.batch_size, **config | context)
        if not (rows := self.table.find(selected)):
            return None
        taken = self.table.existing(consumed)
        if any(cohort.partition.name != name for cohort in {row.cohort for row in (*rows, *taken)}):
            raise ValueError(f"{type(self.sampler).__name__} chose rows that are not in partition {name!r}")
        offering = set(ready)
        taken = [row for row in taken if row.cohort in offering]  # a repeated batch was taken the first time
        if request.lease_s is None:
            self.table.move(taken, lambda stage: stage._replace(consumed=stage.consumed | {task}))
        else:
            self.leases.grant(taken, task, request.lease_s, request.max_attempts, now, request.holder)
        batch = describe(rows, dict.fromkeys(request.fields), fields)
        batch.leases = [] if request.lease_s is None else serials(rows, task)
        return batch

    def ready(self, request: messages.Fetch) -> list[Cohort]:
        fields = frozenset(request.fields)
        return self._where(request.partition, lambda stage: stage.offers(request.task, fields))

    def undo(self, request: messages.Undo) -> None:
        """A sampler that remembers the batch will give it again, so its rows stay taken."""
        fetch = request.fetch
        if not self.sampler.has_cached_result(fetch.partition, fetch.task, unpack_metadata(fetch.config)):
            rows = self.table.existing(request.rows)
            if fetch.lease_s is not None:
                rows = self.leases.sort(request.rows, request.leases)[0][fetch.task]
            self.leases.undo(rows, fetch.task)

    def settle(self, request: messages.Settle, now: float) -> None:
        """Acts on the leases that are live, and then refuses those that are lost."""
        held, lost = self.leases.sort(request.rows, request.leases)
        for task, rows in held.items():
            match request.action:
                case "ack":
                    self.leases.ack(rows, task)
                case "nack":
                    self.leases.take_back(rows, task, "returned")
                case "renew":
                    self.leases.renew(rows, task, now)
        if lost:
            raise LeaseLost(lost)

    def locate(self, request: messages.Locate) -> dict[str, list[Piece]]:
        rows, fields = self.table.find(request.rows), frozenset(request.fields)
        stages = [cohort.stage for cohort in {row.cohort for row in rows}]
        if any(stage.lost & fields for stage in stages):
            raise RowLost(row.id for row in rows if row.cohort.stage.lost & fields)
        if unwritten := [name for name in request.fields if any(name not in stage.written for stage in stages)]:
            raise ValueError(f"field {unwritten[0]!r} is not written on all of these rows")
        return locate(rows, request.fields)

    def browse(self, request: messages.Browse) -> Batch:
        tests: dict[str, Callable[[Stage], object]] = {
            "all": lambda _: True,
            "lost": lambda stage: stage.lost,
            "failed": lambda stage: request.task in stage.failed,
        }
        cohorts = self._where(request.partition, tests[request.which])
        if request.which == "lost":
            fields = sorted({name for cohort in cohorts for name in cohort.stage.lost})
        else:
            written = sorted({name for cohort in cohorts for name in cohort.stage.written})
            fields = written if request.fields is None else [name for name in request.fields if name in written]
        return describe(self.table.find(list(in_order(cohorts))), fields, frozenset(request.fields or fields))

    def look_up(self, request: messages.LookUp) -> Batch:
        rows = self.table.by_keys(request.partition, request.keys, request.create)
        return describe(rows, _common_fields(rows))

    def keys_of(self, request: messages.KeysOf) -> list[str | None]:
        rows = [self.table.rows.get(row) for row in request.rows]
        return [row.key if row and row.cohort.partition.name == request.partition else None for row in rows]

    def tags(self, partition: str | None) -> dict[str, dict[str, dict[Any, Any]]]:
        return {
            name: {key: self.table.rows[row].custom_meta or {} for key, row in each.keys.items()}
            for name, each in self.table.partitions.items()
            if partition in (None, name)
        }

    def annotate(self, request: messages.Annotate) -> None:
        if len(request.rows) != len(request.custom_meta):
            raise ValueError(f"there is custom metadata for {len(request.custom_meta)} of {len(request.rows)} rows")
        for row, custom_meta in zip(self.table.find(request.rows), request.custom_meta, strict=True):
            row.custom_meta = custom_meta or None
            self.table.stirred.add(row.cohort.partition.name)

    def check(self, request: messages.Check) -> bool:
        """An empty partition is not a finished one, unless it has had all the rows that were expected."""
        partition = self.table.partitions.get(request.partition)
        if partition is None or partition.made < self._expected_rows or not (partition.cohorts or self._expected_rows):
            return False
        return all(stage.done(request.task) if request.task is not None else stage.written >= set(request.fields)
                   for stage in partition.cohorts)  # fmt: skip

    def status(self, request: messages.Status) -> tuple[list[int], list[list[bool]]] | None:
        if request.partition not in self.table.partitions:
            return None
        rows = self._rows_of(request.partition)
        if (task := request.task) is not None:
            return [row.id for row in rows], [[row.cohort.stage.done(task)] for row in rows]
        return [row.id for row in rows], [[name in row.cells for name in request.fields] for row in rows]

    def reset(self, partition: str, task: str | None) -> bool:
        rows = self._rows_of(partition)
        self.leases.forget(rows, task)
        self.table.move(rows, lambda stage: Stage(*stage[:2]) if task is None else stage.untaken(task))
        self.sampler.forget([row.id for row in rows], task)
        return partition in self.table.partitions

    def clear(self, ids: Sequence[int]) -> None:
        rows = self.table.existing(ids)
        self.leases.forget(rows)
        self.table.delete(rows)
        self.sampler.forget(ids, None)

    def clear_partition(self, partition: str) -> None:
        self.clear(list(in_order(self._where(partition, lambda _: True))))
        self.table.partitions.pop(partition, None)
        self.sampler.clear_cache(partition)

    def stats(self, waiting: int = 0) -> messages.Stats:
        accounts = self.space.accounts.values()
        return {
            "rows": {name: count(each.cohorts.values()) for name, each in self.table.partitions.items()},
            "lost_rows": sum(count(each.where(lambda stage: stage.lost)) for each in self.table.partitions.values()),
            "bytes": sum(account.used for account in accounts),
            "capacity_bytes": sum(account.unit.capacity for account in accounts),
            "units": {account.unit.name: account.used for account in accounts},
            "silent_units": list(self.space.silent),
            "leases": {event: self.leases.events[event] for event in ("acknowledged", "returned", "expired", "failed")},
            "waiting": waiting,
        }

    def _where(self, partition: str, test: Callable[[Stage], object]) -> list[Cohort]:
        return self.table.partitions[partition].where(test) if partition in self.table.partitions else []

    def _rows_of(self, partition: str) -> list[Row]:
        return self.table.find(list(in_order(self._where(partition, lambda _: True))))


class _View:
    """What a sampler is given as `partition`."""

    def __init__(self, table: Table, task: str) -> None:
        self._rows, self._task = table.rows, task

    def get_custom_meta(self, global_indexes: Iterable[int]) -> dict[int, dict[Any, Any]]:
        return unpack_metadata({int(row): self._rows[row].custom_meta or {} for row in global_indexes})

    def place(self, global_index: int) -> int:
        """How many rows the partition was given before this one, since it was last empty."""
        return self._rows[global_index].place

    def came_back(self, global_index: int) -> bool:
        """Whether this task has had the row on lease before."""
        claim = (self._rows[global_index].claims or {}).get(self._task)
        return bool(claim and claim.attempts)


def describe(rows: list[Row], fields: Iterable[str], needed: frozenset[str] | None = None) -> Batch:
    pieces = locate(rows, fields)
    wanted = frozenset(pieces) if needed is None else needed
    lacking = {cohort for cohort in {row.cohort for row in rows} if not wanted <= cohort.stage.written}
    return Batch(
        [row.id for row in rows],
        pieces,
        custom_meta={index: row.custom_meta for index, row in enumerate(rows) if row.custom_meta},
        unready=[index for index, row in enumerate(rows) if row.cohort in lacking] if lacking else [],
    )


def _common_fields(rows: list[Row]) -> list[str]:
    """Lost ones too: reading them is then an error, where leaving them out would hide the loss."""
    known = [cohort.stage.written | cohort.stage.lost for cohort in {row.cohort for row in rows}]
    return sorted(frozenset.intersection(*known)) if known else []
