"""Means over windows of steps, with their standard errors, so that noise is not taken for a finding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tailrace.config.settings import Settings
from tailrace.observe.uncertainty import standard_error

FEWEST_STEPS, MOST_STEPS = 10, 50  # in a window

Line = Mapping[str, Any]
Lines = Sequence[Line]


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """Too few values have an infinite error, so they are above and below nothing."""
        if len(values) < FEWEST_STEPS:
            return cls(fmean(values) if values else 0.0, math.inf)
        return cls(fmean(values), standard_error(values) or 0.0)

    def above(self, threshold: float, errors: float = 2) -> bool:
        return self.mean - errors * self.error > threshold

    def below(self, threshold: float, errors: float = 2) -> bool:
        return self.mean + errors * self.error < threshold

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.mean - other.mean, math.hypot(self.error, other.error))


def having(lines: Lines, key: str) -> Lines:
    """A metric may be null in a step, and a run of an earlier release may lack it altogether."""
    return [line for line in lines if line.get(key) is not None]


def mean_of(lines: Lines, key: str) -> Estimate:
    return Estimate.of([line[key] for line in having(lines, key)])


def total(line: Line, *keys: str) -> float:
    return sum(line.get(key) or 0 for key in keys)


def latest(steps: Lines) -> Lines:
    """Return the later half, within the limits of a window. What a run has grown out of is then no finding."""
    return steps[-min(MOST_STEPS, max(FEWEST_STEPS, len(steps) // 2)) :]


def both_ends(steps: Lines) -> tuple[Lines, Lines]:
    """Return the first steps and the last quarter, as windows. If they would overlap, the second is too short."""
    width = min(MOST_STEPS, max(FEWEST_STEPS, len(steps) // 4))
    return steps[:FEWEST_STEPS], steps[FEWEST_STEPS:][-width:]


def mean_reward(steps: Lines, settings: Settings) -> Estimate:
    """The overlong penalty is taken out, since validation and accuracy do not have it."""
    penalties = ["reward/overlong"] if settings.algorithm.overlong_penalty else []
    return Estimate.of([line["reward/mean"] - total(line, *penalties) for line in having(steps, "reward/mean")])


def is_solved(steps: Lines, settings: Settings) -> bool:
    """Whether accuracy, or else the reward, has never been above 1 and is now close to it.

    Under `filter_groups` every group in a step has a wrong response, so that groups of 8 cannot get past 7/8. There it
    is enough that half are right, if validation is close to 1.
    """
    key, val_key = ("reward/acc", "val/acc") if "reward/acc" in steps[-1] else ("reward/mean", "val/score")
    validations = having(steps, val_key)
    vouched_for = settings.algorithm.filter_groups and validations and 0.9 <= validations[-1][val_key] <= 1
    least = 0.5 if vouched_for else 0.9
    return mean_of(latest(steps), key).mean >= least and all(total(line, key) <= 1 for line in steps)


def during(steps: Lines) -> str:
    return f"in steps {steps[0]['step']} to {steps[-1]['step']}"


def view_of(steps: Lines, **more: str) -> dict[str, str]:
    return {"steps": f"{steps[0]['step']}-{steps[-1]['step']}", **more}
