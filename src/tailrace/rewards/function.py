"""A reward function: finding it, calling it and reading what it returns."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tailrace.errors import InputError
from tailrace.rewards.builtin import SCORERS, by_source
from tailrace.rewards.messages import Case, Score, Signature
from tailrace.rewards.thoughts import StartsInThoughts, closes_thoughts, never_left_thoughts
from tailrace.system.values import unpack
from tailrace.usercode import find, wanted_arguments
from tailrace.usercode.scores import read_score

RewardFunction = str | Callable[..., Any] | None
GROUP_ARGUMENTS = ("prompts", "completions", "completion_ids")
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
# These go only to a function that names them, so that one which hands its **kwargs on gets what verl would give it.
_BY_NAME = ("prompt", "messages")


class Reward:
    """A loaded function with its `reward.kwargs`. Loading runs the user's code, so it belongs in a scoring process.

    If it is one of `several`, it gets only those of `kwargs` that it can take.
    """

    def __init__(self, function: RewardFunction, kwargs: Mapping[str, Any], *, several: bool = False) -> None:
        self._function = _find(function)
        parameters = inspect.signature(self._function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._kwargs = {name: value for name, value in kwargs.items() if takes_all or name in parameters or not several}
        unset = _without_value(self._function, kwargs)
        takes_group = any(
            name in unset and ("solution_str" not in parameters or parameters[name].default is not None)
            for name in ("completions", "completion_ids")
        )
        if taken := [name for name in (GROUP_ARGUMENTS if takes_group else _ARGUMENTS) if name in kwargs]:
            raise InputError(f"reward.kwargs cannot set {taken[0]}, which comes with each response")
        if takes_group:  # what else it declares are columns, which only a row can show
            columns = [name for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD]
            offered = [name for name in columns if name not in kwargs]
        else:
            offered = [*_ARGUMENTS, *(name for name in _BY_NAME if name in unset)]
        self._names = wanted_arguments(self._function, offered, self._kwargs)
        self._takes_all = takes_all
        self.signature = Signature(takes_group, list(self._kwargs))
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))

    def __call__(self, case: Case) -> Any:
        in_thoughts = case.extra_info.get("starts_in_thoughts") is True
        never_left_thoughts.set(in_thoughts and not closes_thoughts(case.solution_str))
        arguments = {
            "data_source": case.data_source,
            "solution_str": StartsInThoughts(case.solution_str) if in_thoughts else case.solution_str,
            "ground_truth": unpack(case.ground_truth),
            "extra_info": unpack(case.extra_info),
            "prompt": case.prompt,
            "messages": case.messages,
        }
        return self._function(**{name: arguments[name] for name in self._names}, **self._kwargs)

    def on_group(self, arguments: Mapping[str, Any]) -> Any:
        """Call a function in TRL's form."""
        wanted = {name: value for name, value in arguments.items() if self._takes_all or name in self._names}
        return self._function(**{**wanted, **self._kwargs})


def _without_value(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> list[str]:
    """Return the parameters that the user has given no value: by a default other than None, `partial` or `kwargs`."""
    bound = {*kwargs, *(function.keywords if isinstance(function, partial) else ())}
    return [
        name
        for name, each in inspect.signature(function).parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.default is each.empty or each.default is None)
        and name not in bound
    ]


def to_score(result: Any) -> Score:
    value, extras, notes = read_score(result)
    return Score(value, extras, notes=notes)


def _find(function: RewardFunction) -> Callable[..., Any]:
    if function is None:
        return by_source
    if isinstance(function, str) and function in SCORERS:
        return SCORERS[function]
    whole_file = isinstance(function, str) and function.endswith(".py")
    return find(f"{function}:compute_score" if whole_file else function, [*SCORERS, "none"])
