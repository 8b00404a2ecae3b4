"""The client. Every call has an `async_` version, which runs the same code."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import index as as_index
from typing import Any, Literal, Self

import msgspec
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tailrace.queue import checkpoint, messages
from tailrace.queue.aio import async_version, cancellable, if_cancelled
from tailrace.queue.decoding import as_field, as_rows
from tailrace.queue.encoding import Draft, encode, parsed
from tailrace.queue.messages import Batch, Stats
from tailrace.queue.meta import BatchMeta, from_reply, schema_of
from tailrace.queue.pool import SILENCE_S
from tailrace.queue.session import Session
from tailrace.queue.values import pack_metadata, unpack_metadata

TIMEOUT_S = 60.0


class Client:
    """Threads may share one, and a forked process may go on using it. A queue that is dead, or silent for `silence_s`
    beyond any wait that was asked of it, makes a call raise `ConnectionError`."""

    def __init__(
        self,
        address: str,
        *,
        silence_s: float = SILENCE_S,
        shared_memory: bool = True,
        unit_timeout_s: float | None = None,
    ) -> None:
        """`unit_timeout_s` is this client's own limit on a silent storage unit, which a put then does not wait for."""
        self._session = Session(address, silence_s, shared_memory, unit_timeout_s)
        self._call = self._session.control.call

    def put(
        self,
        data: TensorDictBase,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Callable[[Any], Any] | None = None,
        *,
        ack: bool = False,
        custom_meta: Sequence[Mapping[str, Any]] | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> BatchMeta:
        """Make new rows in `partition_id`, or add or replace fields on the rows of `metadata`, which gains them too.

        Readers see all of it or none of it, `custom_meta` included; an error leaves every row as it was. `ack`
        acknowledges the leases of `metadata` in the same act. A full queue is waited for until `timeout_s`.
        `data_parser` runs here, in the caller's process, and what it returns is stored.
        """
        if metadata is None and partition_id is None:
            raise ValueError("put needs a partition_id for new rows, or the metadata of existing ones")
        draft, size = draft_of(data, data_parser), data.batch_size[0]
        if metadata is None:
            assert partition_id is not None
            commit = messages.Commit(size, partition=partition_id, custom_meta=pack_metadata(custom_meta or []))
            batch = self._session.put(draft, commit, max(0.0, timeout_s))
            batch.custom_meta = dict(enumerate(commit.custom_meta))
            result = from_reply(batch, partition_id)
        else:
            result = metadata.copy()
            result.update_custom_meta(custom_meta)
            known = [pack_metadata(each) if each else None for each in result.custom_meta]
            changes = [_changes(new, old) for new, old in zip(known, result._stored_meta, strict=True)]
            for change, given in zip(changes, custom_meta or (), strict=False):
                change |= pack_metadata(dict(given))  # even if it equals this copy's, which may be out of date
            commit = messages.Commit(
                size, rows=result.global_indexes, leases=result._leases, custom_meta=changes, ack=ack
            )
            self._session.put(draft, commit, max(0.0, timeout_s))
            result._stored_meta, result.production_status[:] = known, 1
        result.field_schema |= {name: schema_of([column]) for name, column in draft.columns.items()}
        if metadata is not None:
            vars(metadata).update(vars(result.copy()))
        return result

    def get_meta(
        self,
        data_fields: Sequence[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: Mapping[str, Any] | None = None,
        *,
        timeout_s: float | None = None,
        lease_s: float | None = None,
        max_attempts: int | None = None,
        min_size: int | None = None,
        holder: str = "",
    ) -> BatchMeta:
        """Take up to `batch_size` rows that have all of `data_fields` and that this task has not taken.

        Waits for `min_size` of them (by default `batch_size`), and after `timeout_s` raises `TimeoutError` having
        taken none. With `lease_s` the rows are delivered again unless `ack` comes in time, up to `max_attempts` times;
        without, they are consumed. Mode `force_fetch` lists the whole partition, and `insert` makes empty rows.
        """
        fields = _names(data_fields)
        if mode not in ("fetch", "force_fetch", "insert") or (mode != "fetch" and lease_s is not None):
            raise ValueError(f"mode {mode!r} is not 'fetch' or, without lease_s, 'force_fetch' or 'insert'")
        if mode == "force_fetch":
            return self._browse(messages.Browse(partition_id, "all", fields))
        if mode == "insert":
            rows = self._call(messages.Commit(as_index(batch_size), partition=partition_id), Batch).rows
            return BatchMeta(rows, [partition_id] * len(rows), dict.fromkeys(fields, schema_of([])))
        polling = self._session.settings.polling_mode
        request = messages.Fetch(
            partition_id,
            task_name or "",
            fields,
            min_size=as_index(batch_size if min_size is None else min_size),
            batch_size=as_index(batch_size),
            timeout_s=max(0.0, float((0 if polling else TIMEOUT_S) if timeout_s is None else timeout_s)),
            lease_s=lease_s,
            max_attempts=max_attempts,
            config=pack_metadata(dict(sampling_config or {})),
            holder=holder,
        )
        try:
            with self._session.control.line() as line, cancellable(line):
                batch = line.call(request, Batch, wait_s=request.timeout_s)
        except TimeoutError:
            if polling:
                return BatchMeta.empty()
            raise
        if_cancelled(lambda: self._undo(messages.Undo(request, batch.rows, batch.leases)))
        return from_reply(batch, partition_id)

    def get_data(self, metadata: BatchMeta) -> TensorDict:
        """The current values of these rows and fields. They are the caller's to change and to keep."""
        if not metadata:
            return TensorDict({}, batch_size=[0])
        stored = self._session.read(metadata.global_indexes, list(metadata.field_schema))
        fields = {name: as_field(field) for name, field in stored.items()}
        if all(isinstance(field, Tensor) for field in fields.values()):  # asking a jagged one for its shape is slow
            return TensorDict._new_unsafe(fields, batch_size=torch.Size([metadata.size]))
        return TensorDict(fields, batch_size=[metadata.size])

    def get_rows(self, metadata: BatchMeta) -> list[dict[str, Any]]:
        """The same row by row, which needs no copy to bring rows together. Rows that share a tensor share it here."""
        stored = self._session.read(metadata.global_indexes, list(metadata.field_schema))
        fields = {name: as_rows(field) for name, field in stored.items()}
        return [{name: rows[row] for name, rows in fields.items()} for row in range(metadata.size)]

    def ack(self, metadata: BatchMeta) -> None:
        """Consume leased rows for good.

        Like `nack` and `renew` it acts on every row that is still held, passes over rows that are already consumed
        or cleared, and then raises `LeaseLost` if any others remain.
        """
        self._settle("ack", metadata)

    def nack(self, metadata: BatchMeta) -> None:
        """Return leased rows, to be delivered again at once. It counts as an attempt."""
        self._settle("nack", metadata)

    def renew(self, metadata: BatchMeta) -> None:
        """Start each row's `lease_s` afresh."""
        self._settle("renew", metadata)

    def revoke(self, holder: str) -> None:
        """Return every row that was leased with this `holder`. For whoever knows that a consumer has died."""
        self._call(messages.Revoke(holder))

    def clear_samples(self, metadata: BatchMeta) -> None:
        """Delete these rows with all their fields, whoever holds a lease on them. Harmless to repeat."""
        self._call(messages.Clear(metadata.global_indexes))

    def clear_partition(self, partition_id: str) -> None:
        self._call(messages.ClearPartition(partition_id))

    def set_custom_meta(self, metadata: BatchMeta) -> None:
        """Replace each row's custom metadata with what `metadata` has."""
        known = pack_metadata(metadata.custom_meta)
        self._call(messages.Annotate(metadata.global_indexes, known))
        metadata._stored_meta = known

    def check_production_status(self, data_fields: Sequence[str], partition_id: str) -> bool:
        """Whether the partition has rows, and all of them have these fields."""
        return self._call(messages.Check(partition_id, _names(data_fields)), bool)

    def check_consumption_status(self, task_name: str, partition_id: str) -> bool:
        """Whether the partition has rows, and this task has consumed, or run out of attempts on, all of them."""
        return self._call(messages.Check(partition_id, task=task_name), bool)

    def get_production_status(
        self, data_fields: Sequence[str], partition_id: str
    ) -> tuple[Tensor | None, Tensor | None]:
        """Row ids [N], and 0 or 1 for each field [N, fields]; two Nones for an unknown partition."""
        return self._status(messages.Status(partition_id, _names(data_fields)), (len(data_fields),))

    def get_consumption_status(self, task_name: str, partition_id: str) -> tuple[Tensor | None, Tensor | None]:
        """Row ids [N], and 0 or 1 for each [N]; two Nones for an unknown partition."""
        return self._status(messages.Status(partition_id, task=task_name), ())

    def reset_consumption(self, partition_id: str, task_name: str | None = None) -> bool:
        """Make every row untaken again, by one task or by all. False for an unknown partition."""
        return self._call(messages.Reset(partition_id, task_name), bool)

    def get_lost_rows(self, partition_id: str) -> BatchMeta:
        """The rows that lost fields when storage failed, with the names of those fields and their custom metadata."""
        return self._browse(messages.Browse(partition_id, "lost"))

    def get_failed_rows(self, task_name: str, partition_id: str) -> BatchMeta:
        """The rows on which this task has used up its `max_attempts`."""
        return self._browse(messages.Browse(partition_id, "failed", task=task_name))

    def get_partition_list(self) -> list[str]:
        return list(self.get_stats()["rows"])

    def get_stats(self) -> Stats:
        return self._call(messages.GetStats(), Stats)

    def kv_retrieve_meta(self, keys: Sequence[str] | str, partition_id: str, create: bool = False) -> BatchMeta:
        """The rows of the keys that exist, with the fields that all of them have."""
        request = messages.LookUp(partition_id, [keys] if isinstance(keys, str) else list(keys), create)
        return from_reply(self._call(request, Batch), partition_id)

    def kv_retrieve_keys(self, global_indexes: Iterable[int] | int, partition_id: str) -> list[str | None]:
        rows = global_indexes if isinstance(global_indexes, Iterable) else [global_indexes]
        return self._call(messages.KeysOf(partition_id, list(map(as_index, rows))), list[str | None])

    def kv_list(self, partition_id: str | None = None) -> dict[str, dict[str, Any]]:
        """{partition: {key: tag}}"""
        return unpack_metadata(self._call(messages.Tags(partition_id), msgspec.Raw))

    def save_checkpoint(self, checkpoint_dir: str | os.PathLike[str], *, metadata: Any = None) -> None:
        """Save the queue as it is at one instant. Other clients go on meanwhile."""
        checkpoint.save(self._session, checkpoint_dir, metadata)

    def load_checkpoint(self, checkpoint_dir: str | os.PathLike[str]) -> Any:
        """Replace every row with the saved ones, and return the `metadata` that was saved with them."""
        return checkpoint.load(self._session, checkpoint_dir)

    def save_controller_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Half a checkpoint would not be consistent with its other half, so each half is the whole."""
        self.save_checkpoint(path)

    def load_controller_checkpoint(self, path: str | os.PathLike[str]) -> Any:
        return self.load_checkpoint(path)

    def close(self) -> None:
        """Calls in other threads end with `ConnectionError`. Leases run on, and tensors that were read stay valid."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settle(self, action: Literal["ack", "nack", "renew"], metadata: BatchMeta) -> None:
        self._call(messages.Settle(action, metadata.global_indexes, metadata._leases))

    def _undo(self, request: messages.Undo) -> None:
        with contextlib.suppress(ConnectionError):
            self._call(request)

    def _browse(self, request: messages.Browse) -> BatchMeta:
        return from_reply(self._call(request, Batch), request.partition)

    def _status(self, request: messages.Status, tail: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
        rows, marks = self._call(request, Any) or (None, None)
        if rows is None:
            return None, None
        return torch.tensor(rows, dtype=torch.long), torch.tensor(marks, dtype=torch.int8).view(len(rows), *tail)

    check_data_production_status = check_production_status
    save_storage_checkpoint, load_storage_checkpoint = save_checkpoint, load_checkpoint

    async_put = async_version(put)
    async_get_meta = async_version(get_meta)
    async_get_data = async_version(get_data)
    async_get_rows = async_version(get_rows)
    async_ack = async_version(ack)
    async_nack = async_version(nack)
    async_renew = async_version(renew)
    async_revoke = async_version(revoke)
    async_clear_samples = async_version(clear_samples)
    async_clear_partition = async_version(clear_partition)
    async_set_custom_meta = async_version(set_custom_meta)
    async_check_production_status = async_check_data_production_status = async_version(check_production_status)
    async_check_consumption_status = async_version(check_consumption_status)
    async_get_production_status = async_version(get_production_status)
    async_get_consumption_status = async_version(get_consumption_status)
    async_reset_consumption = async_version(reset_consumption)
    async_get_lost_rows = async_version(get_lost_rows)
    async_get_failed_rows = async_version(get_failed_rows)
    async_get_partition_list = async_version(get_partition_list)
    async_get_stats = async_version(get_stats)
    async_kv_retrieve_meta = async_version(kv_retrieve_meta)
    async_kv_retrieve_keys = async_version(kv_retrieve_keys)
    async_kv_list = async_version(kv_list)
    async_save_checkpoint = async_save_storage_checkpoint = async_version(save_checkpoint)
    async_load_checkpoint = async_load_storage_checkpoint = async_version(load_checkpoint)
    async_save_controller_checkpoint = async_version(save_controller_checkpoint)
    async_load_controller_checkpoint = async_version(load_controller_checkpoint)


def draft_of(data: TensorDictBase, data_parser: Callable[[Any], Any] | None) -> Draft:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"the data of a put is a TensorDict, not a {type(data).__name__}")
    if data.batch_dims < 1 or not 0 < data.batch_size[0] <= messages.MAX_ROWS:
        raise ValueError(
            f"put needs a TensorDict with batch_size=[1 to {messages.MAX_ROWS:,}], not {list(data.batch_size)}"
        )
    return encode(data if data_parser is None else parsed(data, data_parser))


def _names(data_fields: Sequence[str]) -> list[str]:
    if isinstance(data_fields, str):
        raise TypeError(f"data_fields is a list of names: pass [{data_fields!r}]")
    return list(data_fields)


def _changes(new: dict[str, Any] | None, old: dict[str, Any] | None) -> dict[str, Any]:
    """Only these are sent, so that two tasks which annotate one row do not undo each other."""
    return {key: value for key, value in (new or {}).items() if not old or key not in old or old[key] != value}
