"""What one cell of a row means. A cell that cannot be understood raises ValueError."""

import json
import math
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from tailrace.data.read_json import loads
from tailrace.system.values import MAX_DEPTH, TOO_DEEP, pack

_ENCODER = msgspec.json.Encoder(decimal_format="number")


def is_blank(value: Any) -> bool:
    """NaN is blank too, since pandas writes it for a missing value."""
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any) -> Any:
    """Return a scalar as text, so that 18, 18.0 and "18" agree, and a blank as None. Anything else is kept."""
    if is_blank(value):
        return None
    match value:
        case str() | int() | UUID() | timedelta():
            return str(value)
        case float() | Decimal():
            text = format(Decimal(str(value)), "f")
            return text.rstrip("0").removesuffix(".") if "." in text else text
        case date() | time():
            return msgspec.to_builtins(value)
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value
    return value


def as_nested(value: Any, column: str, kind: type) -> Any:
    """Return a list or an object that is stored as such or as JSON text. An absent one is empty."""
    if is_blank(value):
        return kind()
    if isinstance(value, str):
        try:
            value = loads(value)
        except json.JSONDecodeError as error:
            raise ValueError(f"{column!r} is not valid JSON (write it with json.dumps): {value!r:.80}") from error
        check_depth(value)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"{column!r} must be {'a list' if kind is list else 'an object'}, not {value!r:.80}")
    return value


def as_json(value: Any) -> Any:
    """Return a copy for a chat template: dates become text, and keys whose value is null or NaN are dropped.

    Parquet gives each object the keys of all the others, as nulls. Without them, the formats agree.
    """
    match value:
        case dict():
            items = ((str(key), as_json(item)) for key, item in value.items())
            return {as_json(key): item for key, item in items if item is not None}
        case list():
            return [as_json(item) for item in value]
        case str():
            return pack(value)  # which only checks it
        case bytes():
            return value.decode()
    return msgspec.json.decode(_ENCODER.encode(value))


def check_depth(value: Any) -> None:
    """Refuse a value that is so deep that code which recurses over it, here or in a worker, could not."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            if isinstance(parent, dict | list)
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, dict | list)
        ]
        if not level:
            return
    raise ValueError(TOO_DEEP)
