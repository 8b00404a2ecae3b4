"""From a TensorDict to a block: its parts, which are the caller's own memory, and a column for each field."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from tailrace.queue.layout import ALIGNMENT, Bytes, Column
from tailrace.queue.values import encode_value, padding, tensor_bytes

_SHARE_BYTES = 64  # below this a repeated row is not worth finding
_PROBES = np.linspace(0, 0.999, 24)


@dataclass
class Draft:
    parts: list[Bytes] = field(default_factory=list)
    size: int = 0
    columns: dict[str, Column] = field(default_factory=dict)

    def add(self, part: Bytes) -> None:
        if len(part):
            self.parts.append(part)
            self.size += len(part)


def encode(data: TensorDictBase) -> Draft:
    draft, rows = Draft(), data.batch_size[0]
    for name, column in data.items():
        try:
            draft.columns[name] = _encode_field(column, rows, draft)
        except (TypeError, OverflowError, UnicodeError, RecursionError) as error:
            raise TypeError(f"field {name!r} cannot go in the queue: {error}") from None
        draft.add(padding(draft.size, ALIGNMENT))
    if draft.columns and not draft.size:
        draft.add(padding(1, ALIGNMENT + 1))
    return draft


def parsed(data: TensorDictBase, data_parser: Callable[[dict[str, Any]], Any]) -> TensorDict:
    """The parser is given, and returns, a dict of fields. Each is a dense tensor, or a list of the rows' values."""
    rows, columns = data.batch_size[0], dict(data.items())
    for name, column in columns.items():
        if isinstance(column, NonTensorData | NonTensorStack):
            columns[name] = list(_values_of(column, rows))
        elif getattr(column, "is_nested", False):
            columns[name] = list(column.unbind())
    result = data_parser(columns)
    if not isinstance(result, Mapping):
        raise TypeError(f"data_parser must return a dict of fields, not a {type(result).__name__}")
    if set(result.keys()) != set(data.keys()):
        raise ValueError(f"data_parser was given the fields {sorted(data.keys())} and returned {sorted(result.keys())}")
    fields = TensorDict({}, batch_size=[rows])
    for name, column in result.items():
        if (size := column.size(0) if isinstance(column, Tensor) else len(column)) != rows:
            raise ValueError(f"data_parser returned {size} values of field {name!r} for {rows} rows")
        fields[name] = NonTensorStack(*map(NonTensorData, column)) if isinstance(column, list | tuple) else column
    return fields


def _encode_field(column: Any, rows: int, draft: Draft) -> Column:
    if isinstance(column, NonTensorData | NonTensorStack):
        return _encode_values(_values_of(column, rows), draft)
    if not isinstance(column, Tensor):
        raise TypeError(f"it is a {type(column).__name__}; make its entries fields, with flatten_keys()")
    if isinstance(column, NestedTensor):
        # These attributes are what values(), offsets() and lengths() return, without the cost of dispatching.
        nested: Any = column
        if nested._ragged_idx == 1 and nested._lengths is None:
            offsets = nested._offsets.tolist()
            lengths = [stop - start for start, stop in pairwise(offsets)]
            values = nested._values[offsets[0] : offsets[-1]]
            return _encode_tensor("jagged", values, values.shape[1:], lengths, draft)
    if column.is_nested:
        return _encode_values(list(column.unbind()), draft)
    if column.ndim == 1:
        return _encode_tensor("scalar", column, (), [1] * rows, draft)
    if rows > 1 and column.layout == torch.strided and column.stride(0) == 0:  # one row, expanded
        one = _encode_tensor("dense", column[0], column.shape[2:], [column.shape[1]], draft)
        return Column(one.kind, one.dtype, one.tail, one.step, one.starts * rows, one.lengths * rows, shared=True)
    return _encode_tensor("dense", column, column.shape[2:], [column.shape[1]] * rows, draft)


def _values_of(column: NonTensorData | NonTensorStack, rows: int) -> list[Any]:
    if isinstance(column, NonTensorStack):
        return column.tolist()
    # A list or an array that is as long as the batch has a value for each row, as in TransferQueue. Any other value is
    # that of every row.
    whole = column.data
    if isinstance(whole, list) and len(whole) == rows:
        return whole
    return list(whole) if isinstance(whole, np.ndarray) and whole.shape[:1] == (rows,) else [whole] * rows


def _encode_values(values: list[Any], draft: Draft) -> Column:
    cells: dict[int, tuple[int, int]] = {}  # by identity: one object in many rows is stored once
    for value in values:
        if id(value) not in cells:
            start = draft.size
            for part in encode_value(value):
                draft.add(part)
            cells[id(value)] = start, draft.size - start
    starts, lengths = ([cells[id(value)][side] for value in values] for side in (0, 1))
    return Column("value", "", (), 1, starts, lengths, shared=len(cells) < len(values))


def _encode_tensor(
    kind: Literal["dense", "jagged", "scalar"], tensor: Tensor, tail: tuple[int, ...], lengths: list[int], draft: Draft
) -> Column:
    content, step = tensor_bytes(tensor), math.prod(tail) * tensor.element_size()
    edges = list(accumulate([length * step for length in lengths], initial=0))
    repeats = _repeats(content, edges)
    if repeats:
        starts: list[int] = []
        for row, (start, stop) in enumerate(pairwise(edges)):
            starts.append(starts[-1] if row in repeats else draft.size)
            if row not in repeats:
                draft.add(content[start:stop])
    else:
        starts = [draft.size + edge for edge in edges[:-1]]
        draft.add(content)
    return Column(kind, str(tensor.dtype), tuple(tail), step, starts, lengths, shared=bool(repeats))


def _repeats(content: Bytes, edges: list[int]) -> set[int]:
    """The rows that equal the row before, as a group's prompts do; but none unless they are half of the bytes, since
    a field that is stored with rows left out can no longer be read as one view."""
    sizes = [stop - start for start, stop in pairwise(edges)]

    def worthwhile(rows: list[int]) -> bool:
        return bool(rows) and 2 * sum(sizes[row] for row in rows) >= len(content)

    rows = [row for row in range(1, len(sizes)) if sizes[row] == sizes[row - 1] >= _SHARE_BYTES]
    if worthwhile(rows):  # a few bytes of each tell most rows apart
        start, size = np.array([(edges[row], sizes[row]) for row in rows]).T[:, :, None]
        probes = start + (size * _PROBES).astype(np.int64)
        rows = np.array(rows)[(content[probes] == content[probes - size]).all(1)].tolist()
    if worthwhile(rows):
        rows = [r for r in rows if np.array_equal(content[edges[r - 1] : edges[r]], content[edges[r] : edges[r + 1]])]
    return set(rows) if worthwhile(rows) else set()
