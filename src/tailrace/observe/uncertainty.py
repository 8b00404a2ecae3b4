"""How far a mean over prompts may be from the mean over all the prompts that they were drawn from."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean


def standard_error(values: Sequence[float], problems: Sequence[Hashable] = ()) -> float | None:
    """Return the standard error of the mean of `values`, one for each prompt, or None if they are too few.

    `problems` has for each a key, equal for rows that pose the same one. Such rows are not independent, and make one
    cluster. With G clusters and n values, the variance is G / (G - 1) / n^2 times the sum over the clusters of their
    summed deviation squared. Without repeats, that is the usual s^2 / n.
    """
    mean, deviations = fmean(values), defaultdict[Hashable, float](float)
    for problem, value in zip(problems or range(len(values)), values, strict=True):
        deviations[problem] += value - mean
    if (clusters := len(deviations)) < 2:
        return None
    return math.hypot(*deviations.values()) * math.sqrt(clusters / (clusters - 1)) / len(values)
