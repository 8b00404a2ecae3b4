"""What travels between the pool and a scoring process, as JSON."""

from typing import Any, Literal

import msgspec

Message = dict[str, Any]


class Case(msgspec.Struct, frozen=True, tag=True):
    """One response to score. The fields are the arguments of a reward function."""

    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    prompt: str = ""
    messages: list[Message] = []


class GroupCase(msgspec.Struct, frozen=True, tag=True):
    """A group to score with a function in TRL's form. Each list has an entry for each response."""

    data_source: str
    prompts: list[str | list[Message]]
    completions: list[str | list[Message]]
    completion_ids: list[list[int]]
    columns: dict[str, Any]
    """The row's, with packed values."""
    step: int = 0
    last_step: int | None = None


class Score(msgspec.Struct, frozen=True):
    """A `value` of None is a missing score, which is not a zero. With no `problem`, the function chose to give none."""

    value: float | None
    extras: dict[str, float] = {}
    problem: Literal["timeout", "error"] | None = None
    brought_down: bool = False
    """Whether the grader hung or crashed on this response, as opposed to raising an exception."""
    notes: dict[str, str] = {}
    """The text that came with the score, such as a judge's reason."""


TIMED_OUT = Score(None, problem="timeout", brought_down=True)
CRASHED = Score(None, problem="error", brought_down=True)


class Reply(msgspec.Struct, frozen=True):
    score: Score
    reason: str = ""  # why the score is missing


class Signature(msgspec.Struct, frozen=True):
    """What a scoring process has found out about its function."""

    takes_group: bool
    kwargs: list[str]
    """Those of `reward.kwargs` that it gets."""
