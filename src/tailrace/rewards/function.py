"""A reward function: finding it, calling it and reading what it returns."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from tailrace.errors import InputError
from tailrace.rewards.builtin import SCORERS, by_source
from tailrace.rewards.messages import Case, Score
from tailrace.rewards.thoughts import StartsInThoughts, closes_thoughts, never_left_thoughts
from tailrace.system.values import unpack
from tailrace.usercode import find, wanted_arguments

RewardFunction = str | Callable[..., Any] | None
ARGUMENTS = Case.__struct_fields__


class Reward:
    """A loaded function with its `reward.kwargs`. Loading runs the user's code, so it belongs in a scoring process."""

    def __init__(self, function: RewardFunction, kwargs: Mapping[str, Any]) -> None:
        self._function = _find(function)
        self._kwargs = kwargs
        if taken := [name for name in ARGUMENTS if name in kwargs]:
            raise InputError(f"reward.kwargs cannot set {taken[0]}, which comes with each answer")
        self._names = wanted_arguments(self._function, ARGUMENTS, kwargs)
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def __call__(self, case: Case) -> Any:
        in_thoughts = case.extra_info.get("starts_in_thoughts") is True
        never_left_thoughts.set(in_thoughts and not closes_thoughts(case.solution_str))
        arguments = {
            "data_source": case.data_source,
            "solution_str": StartsInThoughts(case.solution_str) if in_thoughts else case.solution_str,
            "ground_truth": unpack(case.ground_truth),
            "extra_info": unpack(case.extra_info),
        }
        return self._function(**{name: arguments[name] for name in self._names}, **self._kwargs)


def to_score(result: Any) -> Score:
    """Read a return value: a number, a dict with `score`, or None."""
    entries = result if isinstance(result, Mapping) else {"score": result}
    extras = {str(name): value for name, entry in entries.items() if (value := _finite(entry)) is not None}
    if "score" in entries and entries["score"] is None:
        return Score(None, extras)
    if "score" not in extras:
        raise TypeError(f"expected a finite number, a dict with one as 'score', or None; got {reprlib.repr(result)}")
    return Score(extras["score"], extras if entries is result else {"acc": extras["score"]})


def _finite(entry: Any) -> float | None:
    """Booleans and the scalars of numpy and torch count as numbers. Text and arrays do not."""
    if isinstance(entry, str) or not isinstance(entry, SupportsFloat) or math.prod(getattr(entry, "shape", ())) != 1:
        return None
    value = float(entry.item() if hasattr(entry, "item") else entry)
    return value if math.isfinite(value) else None


def _find(function: RewardFunction) -> Callable[..., Any]:
    if function is None:
        return by_source
    if isinstance(function, str) and function in SCORERS:
        return SCORERS[function]
    whole_file = isinstance(function, str) and function.endswith(".py")
    return find(f"{function}:compute_score" if whole_file else function, [*SCORERS, "none"])
