"""Read Parquet and Arrow files. Rows stay in Arrow's memory, and become Python objects one at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tailrace.data.read_json import loads
from tailrace.data.rows import Row

Converter = Callable[[pa.Scalar], Any]

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class ArrowRows:
    def __init__(self, table: pa.Table) -> None:
        self.columns: list[str] = table.column_names
        if repeated := [name for name in self.columns if self.columns.count(name) > 1]:
            raise ValueError(f"it has the column {repeated[0]!r} more than once")
        self._length = len(table)
        self._values = dict(zip(self.columns, table.columns, strict=True))
        self._converters = {name: _converter(values) for name, values in self._values.items()}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Row:
        return {name: self._cell(name, values[index]) for name, values in self._values.items()}

    def place(self, index: int) -> str:
        return f"row {index + 1}"

    def distinct(self, column: str) -> list[Any]:
        if (values := self._values.get(column)) is None:
            return [None]
        with suppress(pa.ArrowNotImplementedError):  # for a nested type
            values = values.unique()
        return [self._cell(column, scalar) for scalar in values]

    def _cell(self, column: str, scalar: pa.Scalar) -> Any:
        try:
            return _convert(scalar, self._converters[column])
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise ValueError(f"{column!r}: {error}") from error


def read_parquet(content: bytes) -> ArrowRows:
    def read(group: int) -> list[pa.RecordBatch]:
        with pq.ParquetFile(pa.BufferReader(content), metadata=whole.metadata, pre_buffer=False) as file:
            return list(file.iter_batches(row_groups=[group]))

    # Arrow gives each column a thread, but one or two columns have nearly all the text.
    with pq.ParquetFile(pa.BufferReader(content)) as whole, ThreadPoolExecutor(pa.cpu_count()) as threads:
        batches = chain.from_iterable(threads.map(read, range(whole.num_row_groups)))
        return ArrowRows(pa.Table.from_batches(batches, whole.schema_arrow))


def read_arrow(content: bytes) -> ArrowRows:
    """Read Arrow's file format, or the stream format that the `datasets` library writes."""
    reader = pa.ipc.open_file(content) if content.startswith(b"ARROW1") else pa.ipc.open_stream(content)
    table = reader.read_all()
    table.validate(full=True)  # Arrow follows a damaged offset without a check.
    return ArrowRows(table)


def _convert(scalar: pa.Scalar, converter: Converter | None) -> Any:
    if not scalar.is_valid:
        return None
    return converter(scalar) if converter else scalar.as_py()


def _converter(values: pa.ChunkedArray) -> Converter | None:
    """Return what turns one of these values into Python, or None where Arrow's own way gives what was stored."""
    kind = values.type
    if pa.types.is_struct(kind):
        fields = [(field.name, _converter(part)) for field, part in zip(kind, values.flatten(), strict=True)]
        if any(converter for _, converter in fields):
            return lambda scalar: {name: _convert(scalar[name], converter) for name, converter in fields}
    elif pa.types.is_map(kind):
        entry = _converter(pc.list_flatten(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))))
        return lambda scalar: dict(_convert(pair, entry).values() for pair in scalar.values)
    elif isinstance(kind, _LISTS):
        if item := _converter(pc.list_flatten(values)):
            return lambda scalar: [_convert(part, item) for part in scalar.values]
    elif pa.types.is_dictionary(kind):
        if value := _converter(pa.chunked_array([chunk.dictionary for chunk in values.chunks], kind.value_type)):
            return lambda scalar: _convert(scalar.value, value)
    elif getattr(kind, "extension_name", None) == "arrow.json":
        return lambda scalar: loads(scalar.as_py())
    elif kind == pa.float32():
        return lambda scalar: float(str(np.float32(scalar.as_py())))  # Widened directly, 0.1 is 0.10000000149.
    elif kind == pa.float16():
        return lambda scalar: float(str(np.float16(scalar.as_py())))
    elif getattr(kind, "unit", None) == "ns":
        return _from_nanoseconds
    elif _is_text_in_bytes(values):
        return lambda scalar: scalar.as_py().decode()
    return None


def _is_text_in_bytes(values: pa.ChunkedArray) -> bool:
    """Some writers store text without saying so. The whole column decides, so that its values have one type."""
    if not (values.type in _BYTES or pa.types.is_fixed_size_binary(values.type)):
        return False
    try:
        values.cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _from_nanoseconds(scalar: pa.Scalar) -> Any:
    """Python's times stop at microseconds, so a finer one becomes text. Arrow's own way depends on pandas."""
    if scalar.value % 1000:
        return scalar.cast(pa.string()).as_py()
    if pa.types.is_timestamp(scalar.type):
        return scalar.cast(pa.timestamp("us", scalar.type.tz)).as_py()
    return scalar.cast(pa.duration("us") if pa.types.is_duration(scalar.type) else pa.time64("us")).as_py()
