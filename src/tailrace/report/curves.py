"""metrics.jsonl as curves that are short enough to draw at once."""

import math

import msgspec
import numpy as np

from tailrace.observe.metrics import Metrics

MOST_POINTS = 1000


class Curve(msgspec.Struct):
    """Every point is one step's own value, and never a mean."""

    step: list[int]
    time_s: list[float]
    value: list[float]


def curves(lines: list[Metrics]) -> dict[str, Curve]:
    steps = np.array([line["step"] or 0 for line in lines], dtype=int)
    times = np.array([line.get("time_s") or 0.0 for line in lines]).round(2)
    found = {}
    for key in sorted(set[str]().union(*lines) - {"step", "time_s"}):
        values = np.array([line.get(key) for line in lines], dtype=float)  # None becomes NaN
        known = np.flatnonzero(~np.isnan(values))
        if known.size:
            kept = known[_extremes(values[known])]
            rounded = [float(f"{value:.6g}") for value in values[kept].tolist()]
            found[key] = Curve(steps[kept].tolist(), times[kept].tolist(), rounded)
    return found


def _extremes(values: np.ndarray) -> np.ndarray:
    """Return the places of both ends, and of each stretch's lowest and highest value, so that no spike is lost."""
    count = len(values)
    if count <= MOST_POINTS:
        return np.arange(count)
    width = math.ceil(count / (MOST_POINTS // 2 - 1))
    stretches = np.pad(values, (0, -count % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, count, width)
    return np.unique(np.concatenate([[0, count - 1], starts + stretches.argmin(1), starts + stretches.argmax(1)]))
