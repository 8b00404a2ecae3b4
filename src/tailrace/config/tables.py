"""Entries of `data.train` and `data.val` that are rows in memory, and not the names of files."""

import re
from collections.abc import Mapping, Sized
from typing import Any, Self

from pydantic import ValidatorFunctionWrapHandler

_LABEL = re.compile(r"<in memory: \w+ of \d+ rows>")


class Table(str):
    """As text it is a label, which is what messages and config.yaml show. The rows never leave this process."""

    __slots__ = ("rows",)
    rows: Any

    @classmethod
    def of(cls, rows: Sized) -> Self:
        table = cls(f"<in memory: {type(rows).__name__} of {len(rows)} rows>")
        table.rows = rows
        return table

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def is_label(entry: str) -> bool:
    return bool(_LABEL.fullmatch(entry))


def as_entries(value: Any) -> Any:
    """A list of rows is one entry. Any other list has an entry for each item."""
    if value is None:
        return []
    is_several = isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping))
    return value if is_several else [value]


def table_or_location(value: Any, location: ValidatorFunctionWrapHandler) -> Any:
    """Tables are known by their methods, so that neither pandas nor datasets has to be imported."""
    if isinstance(value, Table):
        return value
    if isinstance(value, Mapping):
        raise ValueError("Input should be a path, a list of rows or a table; of a DatasetDict, give one split")
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping)):
        raise ValueError("Input should be a path, or a list of rows that are each a mapping")
    if not (isinstance(value, list | tuple) or hasattr(value, "__arrow_c_stream__") or hasattr(value, "with_format")):
        return location(value)
    if not isinstance(value, Sized):
        raise ValueError("Input should have a length, since a run takes rows in any order; make a list of a stream")
    return Table.of(value)
