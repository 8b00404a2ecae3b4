"""The default queue as a key-value store: a key names a row, and its tag is the row's custom metadata."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from tailrace.queue import messages
from tailrace.queue.aio import async_version
from tailrace.queue.client import TIMEOUT_S, draft_of
from tailrace.queue.compat.default import get_client
from tailrace.queue.encoding import Draft
from tailrace.queue.meta import check_permutation, even_slices, merge_extra_info
from tailrace.queue.values import pack_metadata, unpack_metadata


@dataclass
class KVBatchMeta:
    keys: list[str] = field(default_factory=list)
    tags: list[dict[str, Any]] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.tags):
            raise ValueError(f"keys and tags must have the same length, not {len(self.keys)} and {len(self.tags)}")
        for what, names in (("keys", self.keys), ("fields", self.fields or [])):
            if len(set(names)) != len(names):
                raise ValueError(f"there are duplicated {what}")
        self.keys, self.fields = list(self.keys), deepcopy(self.fields)
        self.tags, self.extra_info = [deepcopy(tag) for tag in self.tags], deepcopy(self.extra_info)

    @property
    def size(self) -> int:
        return len(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def select_keys(self, keys_to_select: Sequence[str]) -> "KVBatchMeta":
        tags = dict(zip(self.keys, self.tags, strict=True))
        if unknown := [key for key in keys_to_select if key not in tags]:
            raise RuntimeError(f"keys {unknown} were not found in this batch")
        return replace(self, keys=list(keys_to_select), tags=[tags[key] for key in keys_to_select])

    def reorder(self, indexes: Sequence[int]) -> None:
        """In place."""
        check_permutation(indexes, self.size)
        self.keys, self.tags = [self.keys[index] for index in indexes], [self.tags[index] for index in indexes]

    def chunk(self, chunks: int) -> list["KVBatchMeta"]:
        return [replace(self, keys=self.keys[part], tags=self.tags[part]) for part in even_slices(self.size, chunks)]

    @classmethod
    def concat(cls, data: Iterable["KVBatchMeta"]) -> "KVBatchMeta":
        if not (parts := [part for part in data if part]):
            return cls()
        fields = {frozenset(part.fields) for part in parts if part.fields is not None}
        if len(fields) > 1 or len({part.partition_id for part in parts}) > 1:
            raise ValueError("cannot concatenate batches whose fields or partitions do not match")
        keys, tags = [key for part in parts for key in part.keys], [tag for part in parts for tag in part.tags]
        return replace(parts[0], keys=keys, tags=tags, extra_info=merge_extra_info(p.extra_info or {} for p in parts))


def kv_put(
    key: str,
    partition_id: str,
    fields: TensorDictBase | Mapping[str, Any] | None = None,
    tag: Mapping[str, Any] | None = None,
    data_parser: Callable[[Any], Any] | None = None,
    *,
    timeout_s: float = TIMEOUT_S,
) -> KVBatchMeta:
    """`fields` is a dict of one row's values, or a TensorDict of one row."""
    if isinstance(fields, Mapping) and not isinstance(fields, TensorDictBase):
        fields = TensorDict({name: _one_row(value) for name, value in fields.items()}, batch_size=[1])
    return kv_batch_put([key], partition_id, fields, None if tag is None else [tag], data_parser, timeout_s=timeout_s)


def kv_batch_put(
    keys: Sequence[str],
    partition_id: str,
    fields: TensorDictBase | None = None,
    tags: Sequence[Mapping[str, Any]] | None = None,
    data_parser: Callable[[Any], Any] | None = None,
    *,
    timeout_s: float = TIMEOUT_S,
) -> KVBatchMeta:
    """Make or update the keys' rows and merge their tags, in one act."""
    if fields is None and tags is None:
        raise ValueError("a put needs at least one of fields and tags")
    if isinstance(keys, str) or len(keys) == 0 or len(set(keys)) != len(keys):
        raise ValueError("keys is a list that is not empty, and has no duplicated keys")
    draft = Draft() if fields is None else draft_of(fields, data_parser)
    for what, given in (("fields", fields), ("tags", tags)):
        if given is not None and len(given) != len(keys):
            raise ValueError(f"the length of {what}, {len(given)}, does not match that of keys, {len(keys)}")
    commit = messages.Commit(len(keys), partition=partition_id, keys=list(keys), custom_meta=pack_metadata(tags or []))
    batch = get_client()._session.put(draft, commit, max(0.0, timeout_s))
    merged = unpack_metadata([batch.custom_meta.get(row, {}) for row in range(len(keys))])
    return KVBatchMeta(list(keys), merged, partition_id, list(batch.fields))


def kv_batch_get(
    keys: Sequence[str] | str, partition_id: str, select_fields: Sequence[str] | str | None = None
) -> TensorDict:
    """Leaves out keys that do not exist, and fields that some of the keys lack."""
    client = get_client()
    if not (meta := client.kv_retrieve_meta(keys, partition_id)):
        raise ValueError(f"the keys were not found in partition {partition_id!r}")
    if not meta.field_names:
        raise ValueError("no field is ready in all of these keys")
    return client.get_data(meta if select_fields is None else meta.select_fields(select_fields))


def kv_batch_get_by_meta(meta: KVBatchMeta, select_fields: Sequence[str] | str | None = None) -> TensorDict:
    if meta.partition_id is None:
        raise ValueError("the KVBatchMeta needs a partition_id")
    names = [select_fields] if isinstance(select_fields, str) else select_fields
    if unknown := [name for name in names or () if name not in (meta.fields or ())]:
        raise ValueError(f"select_fields {unknown} were not found in the metadata, which has {meta.fields}")
    return kv_batch_get(meta.keys, meta.partition_id, meta.fields if names is None else names)


def kv_list(partition_id: str | None = None) -> dict[str, dict[str, Any]]:
    """{partition: {key: tag}}"""
    return get_client().kv_list(partition_id)


def kv_clear(keys: Sequence[str] | str, partition_id: str) -> None:
    client = get_client()
    client.clear_samples(client.kv_retrieve_meta(keys, partition_id))


def _one_row(value: object) -> object:
    if isinstance(value, Tensor) and value.is_nested:
        raise ValueError("a nested tensor holds several rows: use kv_batch_put")
    return value[None] if isinstance(value, Tensor) else NonTensorStack(NonTensorData(value))


async_kv_put = async_version(kv_put)
async_kv_batch_put = async_version(kv_batch_put)
async_kv_batch_get = async_version(kv_batch_get)
async_kv_batch_get_by_meta = async_version(kv_batch_get_by_meta)
async_kv_list = async_version(kv_list)
async_kv_clear = async_version(kv_clear)
