"""A value as verl would see it: interpolated, and of the type that its key takes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tailrace.verl.grammar import parse_value
from tailrace.verl.keys import DEFAULTS, NULLABLE, TEACHERS, TYPES, current_name

_REFERENCE = r"\$\{([^{}]*)\}"
# Backticks count only in the first word, as in a path: in a sentence they are Markdown.
_UNEXPANDED = r"\$(\w+|\(.*\))|^[^\s`]*`[^`]+`"
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", list: "a list of plain values"}


def resolve(key: str, given: Mapping[str, Any], within: tuple[str, ...] = ()) -> Any:
    """`given` has current names. Raises ValueError with the reason."""
    if key in within:
        raise ValueError(f"${{{key}}} refers to itself")
    value = given[key]
    if isinstance(value, ValueError):
        raise value
    if not key.endswith("chat_template"):  # where a dollar sign is part of the text
        value = _interpolate(value, given, (*within, key))
    return _typed(value, re.sub(rf"^{TEACHERS}\.[^.]+", f"{TEACHERS}.teacher_model", key))


def _interpolate(value: Any, given: Mapping[str, Any], within: tuple[str, ...]) -> Any:
    def look_up(reference: re.Match[str]) -> Any:
        key = current_name(reference[1].strip())
        if key in given:
            return resolve(key, given, within)
        if key in DEFAULTS:
            return DEFAULTS[key]
        raise ValueError(f"{reference[0]} is not a key of this launch, and no shell has expanded it; give its value")

    if isinstance(value, list):
        return [_interpolate(item, given, within) for item in value]
    if not isinstance(value, str):
        return value
    if variable := re.search(_UNEXPANDED, value):
        raise ValueError(f"the shell has not expanded {variable[0]}; give its value")
    if whole := re.fullmatch(_REFERENCE, value):
        return look_up(whole)
    return re.sub(_REFERENCE, lambda reference: str(look_up(reference)), value)


def _typed(value: Any, key: str) -> Any:
    kind = TYPES.get(key)
    if kind is None:
        return value
    # Quotes that were meant for a shell, as in top_k="-1", reach here when a script is read and not run.
    if isinstance(value, str) and kind is not str and (kind is not list or value.startswith("[")):
        value = parse_value(value)
    if value is None:
        return None if key in NULLABLE else DEFAULTS[key]
    if kind is list:
        value = value if isinstance(value, list) else [value]
        if all(type(item) in (str, int, float) for item in value):
            return value
    elif type(value) in (int, float) and kind is not bool:
        if kind is str or (abs(value) < 2**63 and (kind is float or value == math.floor(value))):
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"it should be {_KINDS[kind]}")
