"""Rows from Python, read as a file would be: a list of mappings, a `datasets.Dataset`, or an Arrow or pandas table."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tailrace.config.tables import Table, is_label
from tailrace.data.files import File
from tailrace.data.locations import locate
from tailrace.data.read_arrow import ArrowRows
from tailrace.data.rows import Row, Rows, TextRows
from tailrace.errors import InputError
from tailrace.system.values import MAX_DEPTH, TOO_DEEP, pack


def open_entry(entry: str, answer_key: str, *, training: bool) -> list[File]:
    """Read what an entry of `data.train` or `data.val` stands for. `training` chooses among the splits of a folder."""
    key = "data.train" if training else "data.val"
    if isinstance(entry, Table):
        return [TableFile(f"{key} {entry}", entry.rows)]
    if is_label(entry):
        raise InputError(f"{key} was {entry}, which a config.yaml does not hold: give those rows again, from Python")
    return [File(name, path, answer_key) for name, path in locate(entry, training=training)]


class TableFile(File):
    """Its digest is that of the rows' values, so neither the kind of table nor its layout in memory counts."""

    def __init__(self, name: str, table: Any) -> None:
        self.name, self.folder = name, Path.cwd()
        try:
            self.rows = _rows_of(table)
            self.digest = _digest(self.rows)
        except (ValueError, pa.ArrowException) as error:
            raise InputError(f"{name}: {error}") from error


def _rows_of(table: Any) -> Rows:
    if hasattr(table, "with_format"):
        if table.format["type"] == "custom":
            raise ValueError("it has a transform, which runs anew at each reading: apply that with map()")
        return ArrowRows(table.with_format("arrow")[:])  # which follows its selection, and decodes no image
    if hasattr(table, "isna"):
        table = _records(table)
    elif not isinstance(table, list | tuple):
        return ArrowRows(pa.table(table))
    rows: dict[int, Row | None] = {}
    for number, row in enumerate(table, 1):
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"a row must be a mapping, not {row!r:.60}")
            rows[number] = {str(column): _plain(value) for column, value in row.items()}
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from error
    return TextRows("row", rows)


def _records(frame: Any) -> Iterator[Row]:
    """Arrow would refuse a column of mixed types, which pandas and JSON allow. Whatever is missing becomes None."""
    if not frame.columns.is_unique:
        raise ValueError(f"it has the column {frame.columns[frame.columns.duplicated()][0]!r} more than once")
    columns = [
        [None if missing else value for value, missing in zip(column.array, column.isna(), strict=True)]
        for _, column in frame.items()
    ]
    return (dict(zip(frame.columns, values, strict=True)) for values in zip(*columns, strict=True))


def _plain(value: Any, depth: int = 0) -> Any:
    """Copy a value, with the types that a file would give."""
    if depth >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    match value:
        case np.floating():
            return float(str(value))  # Widened directly, a 32-bit 0.1 is 0.10000000149.
        case np.datetime64():
            return value.astype("datetime64[us]").item()
        case np.generic():
            return value.item()
        case np.ndarray() if not value.ndim:
            return _plain(value[()], depth + 1)
        case list() | tuple() | np.ndarray():
            return [_plain(item, depth + 1) for item in value]
        case Mapping():
            return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
        case os.PathLike():
            return os.fspath(value)
    return {"bytes": _png(value)} if hasattr(value, "getexif") else value


def _png(image: Any) -> bytes:
    """Encode one of Pillow's images without loss, and with its orientation."""
    file = io.BytesIO()
    try:
        storable = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else image
        storable.save(file, "PNG", exif=image.getexif(), compress_level=1)
    except OSError as error:
        raise ValueError(f"an image cannot be read: {error}") from error
    return file.getvalue()


def _digest(rows: Rows) -> bytes:
    digest = xxhash.xxh3_128()
    for index in range(len(rows)):
        try:
            digest.update(json.dumps(pack(rows[index])).encode())
        except ValueError as error:
            raise ValueError(f"{rows.place(index)}: {error}") from error
    return digest.digest()
