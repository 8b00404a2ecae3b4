"""A handle on some rows and fields. It carries no payload."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from copy import deepcopy
from itertools import pairwise
from operator import index as as_index
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorDictBase

from tailrace.queue.encoding import encode
from tailrace.queue.layout import Column
from tailrace.queue.messages import Batch
from tailrace.queue.values import DTYPES, unpack_metadata

Schema = dict[str, Any]
"""`dtype`, `shape` (of one row), `is_nested`, `is_non_tensor`, and `per_sample_shapes` if it is nested."""


class Sample(NamedTuple):
    """A copy of what a batch knows of one row."""

    global_index: int
    partition_id: str
    production_status: int
    custom_meta: dict[str, Any]
    fields: dict[str, Schema]


class _Samples(Sequence[Sample]):
    """Made one at a time, since callers index `meta.samples` in loops."""

    def __init__(self, batch: "BatchMeta") -> None:
        self._batch = batch

    def __len__(self) -> int:
        return self._batch.size

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[row] for row in range(len(self))[at]]
        one = self._batch.select_samples([range(len(self))[at]])
        fields = {name: _select(s, ()) | {"shape": one.get_shapes(name)[0]} for name, s in one.field_schema.items()}
        status = int(one.production_status[0])
        return Sample(one.global_indexes[0], one.partition_ids[0], status, one.custom_meta[0], fields)


class BatchMeta:
    """Made by `put` and `get_meta`. A batch that is derived from another shares nothing with it that can change, and
    each row keeps its lease."""

    def __init__(
        self,
        global_indexes: Iterable[int],
        partition_ids: Iterable[str],
        field_schema: Mapping[str, Schema] | None = None,
        production_status: Iterable[int] | None = None,
        extra_info: Mapping[str, Any] | None = None,
        custom_meta: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        self.global_indexes = list(map(as_index, global_indexes))
        """The row ids. A queue never uses one twice."""
        size = len(self.global_indexes)
        self.partition_ids = list(partition_ids)
        self.field_schema = {name: _select(schema, None) for name, schema in (field_schema or {}).items()}
        self.production_status = np.array([0] * size if production_status is None else production_status, np.int8)
        self.extra_info = deepcopy(dict(extra_info)) if extra_info else {}
        self.custom_meta = [deepcopy(dict(each)) if each else {} for each in custom_meta or [{}] * size]
        self._leases = [0] * size
        self._stored_meta: list[dict[str, Any] | None] = [None] * size  # as the queue had it; never changed in place
        shapes = [schema.get("per_sample_shapes") for schema in self.field_schema.values()]
        per_row: list[Sized] = [self.partition_ids, self.production_status, self.custom_meta, *filter(None, shapes)]
        if any(len(values) != size for values in per_row):
            raise ValueError(f"Length mismatch: for {size} rows there are lists of {[len(each) for each in per_row]}")

    @classmethod
    def empty(cls, extra_info: Mapping[str, Any] | None = None) -> Self:
        return cls([], [], extra_info=extra_info)

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    @property
    def field_names(self) -> list[str]:
        return sorted(self.field_schema)

    @property
    def is_ready(self) -> bool:
        return self.size > 0 and bool(self.production_status.all())

    @property
    def samples(self) -> Sequence[Sample]:
        return _Samples(self)

    def get_dtypes(self, field_name: str) -> list[torch.dtype | None]:
        return [self.field_schema[field_name].get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Any]:
        schema = self.field_schema[field_name]
        return list(schema.get("per_sample_shapes") or [schema.get("shape")] * self.size)

    def select_samples(self, sample_indices: Iterable[int]) -> "BatchMeta":
        at = list(map(as_index, sample_indices))
        if at and not 0 <= min(at) <= max(at) < self.size:
            raise ValueError(f"sample indices must be in range [0, {self.size})")
        batch = BatchMeta(
            [self.global_indexes[row] for row in at],
            [self.partition_ids[row] for row in at],
            {name: _select(schema, at) for name, schema in self.field_schema.items()},
            self.production_status[at],
            self.extra_info,
            [self.custom_meta[row] for row in at],
        )
        batch._leases, batch._stored_meta = [self._leases[row] for row in at], [self._stored_meta[row] for row in at]
        return batch

    def select_fields(self, field_names: Iterable[str]) -> "BatchMeta":
        """Names that the batch does not have are passed over."""
        batch, names = self.copy(), [field_names] if isinstance(field_names, str) else field_names
        batch.field_schema = {name: batch.field_schema[name] for name in names if name in batch.field_schema}
        return batch

    def copy(self) -> "BatchMeta":
        batch = BatchMeta(
            self.global_indexes,
            self.partition_ids,
            self.field_schema,
            self.production_status,
            self.extra_info,
            self.custom_meta,
        )
        batch._leases, batch._stored_meta = list(self._leases), list(self._stored_meta)
        return batch

    def chunk(self, chunks: int) -> list["BatchMeta"]:
        """Earlier chunks take the remainder."""
        return [self[part] for part in even_slices(self.size, chunks)]

    def chunk_by_partition(self) -> list["BatchMeta"]:
        rows: dict[str, list[int]] = {}
        for row, partition in enumerate(self.partition_ids):
            rows.setdefault(partition, []).append(row)
        return [self.select_samples(each) for each in rows.values()]

    @classmethod
    def concat(cls, data: Iterable["BatchMeta"], validate: bool = True) -> "BatchMeta":
        """The rows of several batches that have the same fields, in order."""
        parts = [part for part in data if part]
        names = {tuple(part.field_names) for part in parts}
        if validate and len(names) > 1:
            raise ValueError(f"cannot concatenate batches with different fields: {sorted(names)}")
        common = [name for name in parts[0].field_schema if all(name in each for each in names)] if parts else []
        batch = BatchMeta(
            [row for part in parts for row in part.global_indexes],
            [partition for part in parts for partition in part.partition_ids],
            {name: _join(name, parts, validate) for name in common},
            [status for part in parts for status in part.production_status.tolist()],
            merge_extra_info(part.extra_info for part in parts),
            [each for part in parts for each in part.custom_meta],
        )
        batch._leases = [lease for part in parts for lease in part._leases]
        batch._stored_meta = [each for part in parts for each in part._stored_meta]
        return batch

    def union(self, other: "BatchMeta") -> "BatchMeta":
        """The same rows with the fields of both. `other` wins a conflict, but a lease in `self` is kept."""
        if not (self and other):
            return (self or other or self).copy()
        if (self.global_indexes, self.partition_ids) != (other.global_indexes, other.partition_ids):
            raise ValueError("cannot unite batches whose global_indexes or partition_ids do not match")
        batch, other = self.copy(), other.copy()
        batch.field_schema |= other.field_schema
        batch.extra_info |= other.extra_info
        batch.production_status &= other.production_status
        batch.update_custom_meta(other.custom_meta)
        batch._leases = [ours or theirs for ours, theirs in zip(self._leases, other._leases, strict=True)]
        return batch

    def reorder(self, indices: Sequence[int]) -> None:
        """In place: row i becomes what row `indices[i]` was."""
        check_permutation(indices, self.size)
        vars(self).update(vars(self.select_samples(indices)))

    def add_fields(self, tensor_dict: TensorDictBase, set_all_ready: bool = True) -> Self:
        """In place. This only describes the fields: `put` stores them."""
        if tensor_dict.batch_size[0] != self.size:
            raise ValueError(
                f"batch size mismatch: the data has {tensor_dict.batch_size[0]} rows and the metadata has {self.size}"
            )
        self.field_schema |= {name: schema_of([column]) for name, column in encode(tensor_dict).columns.items()}
        if set_all_ready:
            self.production_status[:] = 1
        return self

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        return self.extra_info.get(key, default)

    def get_all_extra_info(self) -> dict[str, Any]:
        return deepcopy(self.extra_info)

    def set_extra_info(self, key: str, value: Any) -> None:
        self.extra_info[key] = value

    def update_extra_info(self, info_dict: Mapping[str, Any]) -> None:
        self.extra_info.update(info_dict)

    def remove_extra_info(self, key: str) -> Any:
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        self.extra_info.clear()

    def has_extra_info(self, key: str) -> bool:
        return key in self.extra_info

    def get_all_custom_meta(self) -> list[dict[str, Any]]:
        return deepcopy(self.custom_meta)

    def update_custom_meta(self, custom_meta: Sequence[Mapping[str, Any]] | None) -> None:
        """The queue learns of it at the next `put` or `set_custom_meta`."""
        if custom_meta is not None and len(custom_meta) != self.size:
            raise ValueError(f"the length of custom_meta, {len(custom_meta)}, must match the batch size, {self.size}")
        for ours, theirs in zip(self.custom_meta, custom_meta or (), strict=False):
            ours.update(deepcopy(theirs))

    def clear_custom_meta(self) -> None:
        self.custom_meta = [{} for _ in self.custom_meta]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, item: int | slice) -> "BatchMeta":
        rows = range(self.size)
        return self.select_samples(rows[item] if isinstance(item, slice) else [rows[item]])

    def __iter__(self) -> Iterator["BatchMeta"]:
        return (self[row] for row in range(self.size))

    def __copy__(self) -> "BatchMeta":
        return self.copy()

    def __repr__(self) -> str:
        return (
            f"BatchMeta(global_indexes={self.global_indexes}, field_names={self.field_names}, is_ready={self.is_ready})"
        )


def from_reply(batch: Batch, partition: str) -> BatchMeta:
    size = len(batch.rows)
    meta = BatchMeta(batch.rows, [partition] * size, production_status=np.ones(size, np.int8))
    meta.field_schema = {name: schema_of([piece.column for piece in pieces]) for name, pieces in batch.fields.items()}
    meta._leases = batch.leases or meta._leases
    for row in batch.unready:
        meta.production_status[row] = 0
    for row, custom_meta in unpack_metadata(batch.custom_meta).items():
        meta.custom_meta[row], meta._stored_meta[row] = custom_meta, batch.custom_meta[row]
    return meta


def schema_of(columns: Sequence[Column]) -> Schema:
    """Of a field whose rows are those of these columns, in order."""
    shapes: list[tuple[int, ...] | None] = []
    for column in columns:
        if column.kind in ("dense", "jagged"):
            tail = column.tail
            shapes += [(length, *tail) for length in column.lengths] if tail else list(zip(column.lengths))
        else:
            # TransferQueue gives a scalar the shape (1,), though it comes back with none.
            shapes += [(1,) if column.kind == "scalar" else None] * len(column.lengths)
    kinds, dtypes = {c.kind for c in columns}, {c.dtype for c in columns if c.kind != "absent"}
    nested = "jagged" in kinds or len(set(shapes)) > 1
    return {
        "dtype": DTYPES.get(dtypes.pop()) if len(dtypes) == 1 else None,
        "shape": None if nested or not shapes or shapes[0] is None else torch.Size(shapes[0]),
        "is_nested": nested,
        "is_non_tensor": "value" in kinds,
    } | ({"per_sample_shapes": shapes} if nested else {})


def _select(schema: Schema, rows: Sequence[int] | None) -> Schema:
    """A copy, for these rows or for all."""
    copy = dict(schema)
    if (shapes := copy.pop("per_sample_shapes", None)) is not None and rows != ():
        copy["per_sample_shapes"] = list(shapes) if rows is None else [shapes[row] for row in rows]
    return copy


def _join(name: str, parts: list[BatchMeta], validate: bool) -> Schema:
    schemas = [part.field_schema[name] for part in parts]
    if validate and len(dtypes := {schema.get("dtype") for schema in schemas}) > 1:
        raise ValueError(
            f"dtype mismatch: cannot concatenate field {name!r} as {' and '.join(sorted(map(str, dtypes)))}"
        )
    if all(schema == schemas[0] and "per_sample_shapes" not in schema for schema in schemas):
        return schemas[0]
    shapes = [shape for part in parts for shape in part.get_shapes(name)]
    return schemas[0] | {"shape": None, "is_nested": True, "per_sample_shapes": shapes}


def even_slices(size: int, chunks: int) -> list[slice]:
    if chunks < 1:
        raise ValueError(f"chunks must be positive, not {chunks}")
    each, remainder = divmod(size, chunks)
    return [slice(*edges) for edges in pairwise(chunk * each + min(chunk, remainder) for chunk in range(chunks + 1))]


def check_permutation(indices: Sequence[int], size: int) -> None:
    if sorted(map(as_index, indices)) != list(range(size)):
        raise ValueError(f"a new order has each index in range [0, {size}) once, with no duplicates")


def merge_extra_info(infos: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for info in infos:
        for key, value in info.items():
            try:
                np.testing.assert_equal(merged.setdefault(key, value), value)  # looks inside lists, dicts and arrays
            except (AssertionError, RuntimeError):
                if not (isinstance(value, torch.Tensor) and torch.equal(torch.as_tensor(merged[key]), value)):
                    raise ValueError(f"the batches have conflicting values for extra_info {key!r}") from None
    return merged
