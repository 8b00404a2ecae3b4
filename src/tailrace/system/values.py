"""Values from the user's data, packed so that they survive the JSON in which they travel to the user's code.

What JSON holds exactly stays as it is. Anything else becomes an object that names its type, such as
{"$tailrace_type": "decimal", "value": "1.50"}.
"""

import base64
import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

MAX_DEPTH = 100
TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep"

_TYPE = "$tailrace_type"
_MICROSECOND = timedelta(microseconds=1)
# Each type has a name, a function to JSON and one back. A datetime is also a date, so it comes first.
_FORMS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, str, float),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "microseconds": (timedelta, lambda value: value // _MICROSECOND, lambda count: count * _MICROSECOND),
    "uuid": (UUID, str, UUID),
}


def pack(value: Any, depth: int = 0) -> Any:
    """Return a copy that JSON holds exactly. Raise ValueError for a value that cannot travel."""
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # raises for half of a surrogate pair, which JSON files can spell
        return value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, list | tuple):
        return [pack(item, depth + 1) for item in value]
    if isinstance(value, dict):
        pairs = [[pack(key, depth + 1), pack(item, depth + 1)] for key, item in value.items()]
        if _TYPE not in value and all(isinstance(key, str) for key in value):
            return dict(pairs)
        return {_TYPE: "pairs", "value": pairs}
    for name, (kind, to_json, _) in _FORMS.items():
        if isinstance(value, kind):
            return {_TYPE: name, "value": to_json(value)}
    raise ValueError(f"a value of the type {type(value).__name__} is not supported: {value!r:.80}")


def unpack(value: Any) -> Any:
    """Return the value that `pack` was given. Plain JSON comes back as it is."""
    if isinstance(value, list):
        return [unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _TYPE not in value:
        return {key: unpack(item) for key, item in value.items()}
    if value[_TYPE] == "pairs":
        return {unpack(key): unpack(item) for key, item in value["value"]}
    _, _, from_json = _FORMS[value[_TYPE]]
    return from_json(value["value"])
