"""Read JSON: a file of rows, or the text of one cell."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from tailrace.data.rows import Row, TextRows
from tailrace.system.values import TOO_DEEP


def read_json(lines: Iterator[str]) -> TextRows:
    """Read one list, or one object a line. The suffix does not tell: both are saved as .json."""
    rows: dict[int, Row | None] = {}
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        if not rows and re.match(r"\s*\[", line):
            listed = enumerate(_parse("".join(chain([line], lines)), number), 1)
            return TextRows("row", {place: _row(row, f"row {place}") for place, row in listed})
        rows[number] = _row(_parse(line, number), f"line {number}")
    return TextRows("line", rows)


def loads(text: str) -> Any:
    """Do as `json.loads`, but raise ValueError for every fault."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _parse(text: str, first_line: int) -> Any:
    try:
        return loads(text)
    except json.JSONDecodeError as error:
        if error.pos == len(text):  # The fault is at the end of the last line, not on a line after it.
            error = json.JSONDecodeError(error.msg, text, len(text.rstrip()))
        raise ValueError(
            f"line {first_line + error.lineno - 1}: invalid JSON at column {error.colno} ({error.msg}); "
            "the file must hold one object a line, or one list of objects"
        ) from error
    except ValueError as error:
        raise ValueError(f"line {first_line}: {error}") from error


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        found = "a list" if isinstance(value, list) else f"{json.dumps(value):.60}"
        raise ValueError(f"{place}: a row must be a JSON object, not {found}")
    return value
