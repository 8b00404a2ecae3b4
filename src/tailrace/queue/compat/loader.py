"""A partition as a stream of micro-batches, for torch's DataLoader."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tailrace.queue.client import Client
from tailrace.queue.compat import default
from tailrace.queue.meta import BatchMeta

log = logging.getLogger(__name__)

Item = tuple[TensorDict, BatchMeta]

_WAIT_S = 0.25  # between looks at whether the partition is finished; rows end the wait at once
_COMPLAIN_S = 60.0


class StreamingDataset(IterableDataset[Item]):
    """`config` is what `init` returned, or an address; anything else means the default queue.

    With `lease_s` the caller acknowledges each micro-batch. `keep_batches=False` gives up `reset` for flat memory.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | str | None,
        batch_size: int,
        micro_batch_size: int,
        data_fields: Sequence[str],
        partition_id: str,
        task_name: str,
        dp_rank: int,
        should_check_consumption_status: bool = False,
        fetch_batch_fn: Callable[..., tuple[TensorDict | None, BatchMeta]] | None = None,
        process_batch_fn: Callable[..., Iterable[Item]] | None = None,
        *,
        lease_s: float | None = None,
        keep_batches: bool = True,
        timeout_s: float | None = None,
    ) -> None:
        if not (1 <= micro_batch_size <= batch_size and data_fields and dp_rank >= 0):
            raise ValueError("need 1 <= micro_batch_size <= batch_size, some data_fields, and dp_rank >= 0")
        self._address = config if isinstance(config, str) else (config or {}).get("address") or default.address()
        self.batch_size, self.micro_batch_size, self.data_fields = batch_size, micro_batch_size, list(data_fields)
        self.partition_id, self.task_name, self.dp_rank = partition_id, task_name, dp_rank
        self._ends, self._fetch_batch, self._process = should_check_consumption_status, fetch_batch_fn, process_batch_fn
        self._lease_s, self._keep, self._timeout_s = lease_s, keep_batches, timeout_s
        self.buffer: list[Item] = []
        self.batch_index = 0

    def __iter__(self) -> Iterator[Item]:
        with Client(self._address) as client:
            while batch := self.buffer[self.batch_index] if self.batch_index < len(self.buffer) else self._next(client):
                if self._keep and self.batch_index == len(self.buffer):
                    self.buffer.append(batch)
                self.batch_index += 1
                yield from (self._process or micro_batches)(*batch, micro_batch_size=self.micro_batch_size)

    def reset(self) -> None:
        """Replay the batches that were fetched, before fetching more."""
        if not self._keep:
            raise RuntimeError("there is nothing to replay with keep_batches=False")
        self.batch_index = 0

    def step(self, partition_id: str) -> None:
        self.buffer, self.batch_index, self.partition_id = [], 0, partition_id

    def _next(self, client: Client) -> Item | None:
        began = complained = time.monotonic()
        while True:
            # Asked before the fetch: a rank that repeats another's batches still has some when all are consumed.
            finished = self._ends and client.check_consumption_status(self.task_name, self.partition_id)
            if batch := self._fetch(client, 0 if finished else _WAIT_S):
                return batch
            if finished:
                return None
            now = time.monotonic()
            text = (
                f"task {self.task_name!r} has waited {now - began:.0f} s for {self.batch_size} rows with fields "
                f"{self.data_fields} in partition {self.partition_id!r}"
            )
            if self._timeout_s is not None and now - began >= self._timeout_s:
                raise TimeoutError(text)
            if now - complained >= _COMPLAIN_S:
                complained = now
                log.warning("%s", text)

    def _fetch(self, client: Client, wait_s: float) -> Item | None:
        worker = get_worker_info()
        index = self.batch_index * worker.num_workers + worker.id if worker else self.batch_index
        config = {"dp_rank": self.dp_rank, "task_name": self.task_name}
        wanted: dict[str, Any] = {
            name: getattr(self, name) for name in ("data_fields", "batch_size", "partition_id", "task_name")
        }
        if self._fetch_batch:
            with contextlib.suppress(TimeoutError):
                data, meta = self._fetch_batch(tq_client=client, sampling_config=config, batch_index=index, **wanted)
                if data is not None:
                    return data, meta
            time.sleep(wait_s)
            return None
        # Only a queue that knows how many rows to expect can tell a last, short batch from a slow producer.
        counted = client._session.settings.expected_rows > 0
        least = 1 if counted and client.check_production_status(self.data_fields, self.partition_id) else None
        wanted["sampling_config"] = config | {"batch_index": index}
        try:
            meta = client.get_meta(**wanted, timeout_s=wait_s, lease_s=self._lease_s, min_size=least)
        except TimeoutError:
            return None
        return (client.get_data(meta), meta) if meta else None


class StreamingDataLoader(DataLoader[Item]):
    """Takes DataLoader's other arguments too. With workers, each has a buffer of its own, out of this one's reach."""

    dataset: StreamingDataset

    def __init__(self, dataset: StreamingDataset, num_workers: int = 0, collate_fn: Any = None, **options: Any) -> None:
        super().__init__(dataset, batch_size=None, num_workers=num_workers, collate_fn=collate_fn or _as_is, **options)

    def reset(self) -> None:
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[Item]:
        return self.dataset.buffer


def micro_batches(data: TensorDict, meta: BatchMeta, micro_batch_size: int) -> Iterator[Item]:
    # A jagged tensor cannot be sliced by rows.
    jagged = {name: field.unbind() for name, field in data.items() if getattr(field, "is_nested", False)}
    rest = data.exclude(*jagged)
    for start in range(0, len(meta), micro_batch_size):
        part = slice(start, start + micro_batch_size)
        piece = rest[part]
        for name, rows in jagged.items():
            piece[name] = torch.nested.as_nested_tensor(list(rows[part]), layout=torch.jagged)
        yield piece, meta[part]


def _as_is(item: Any) -> Any:
    return item
