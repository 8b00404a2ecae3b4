"""What travels between the pool and a scoring process, as JSON."""

from typing import Any, Literal

import msgspec


class Case(msgspec.Struct, frozen=True):
    """One answer to score. The fields are the arguments of a reward function."""

    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]


class Score(msgspec.Struct, frozen=True):
    """A `value` of None is a missing score, which is not a zero. With no `problem`, the function chose to give none."""

    value: float | None
    extras: dict[str, float] = {}
    problem: Literal["timeout", "error"] | None = None
    brought_down: bool = False
    """Whether the grader hung or crashed on this response, as opposed to raising an exception."""


TIMED_OUT = Score(None, problem="timeout", brought_down=True)
CRASHED = Score(None, problem="error", brought_down=True)


class Reply(msgspec.Struct, frozen=True):
    score: Score
    reason: str = ""  # why the score is missing
