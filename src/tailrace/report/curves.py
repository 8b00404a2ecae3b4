"""metrics.jsonl as curves that are short enough to draw at once."""

from collections import defaultdict
from statistics import fmean

import msgspec

from tailrace.observe.metrics import Metrics

MOST_POINTS = 1000


class Curve(msgspec.Struct):
    step: list[int]
    time_s: list[float]
    value: list[float]


def curves(lines: list[Metrics]) -> dict[str, Curve]:
    points: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    for line in lines:
        step, time_s = int(line["step"] or 0), line["time_s"] or 0.0
        for key, value in line.items():
            if value is not None and key not in ("step", "time_s"):
                points[key].append((step, time_s, value))
    return {key: _thinned(points[key], peaks=key.endswith("/max")) for key in sorted(points)}


def _thinned(points: list[tuple[int, float, float]], *, peaks: bool) -> Curve:
    """Each point is the mean of some neighbours, or the greatest, and stands where the last of them did."""
    width, curve = -(-len(points) // MOST_POINTS), Curve([], [], [])
    for start in range(0, len(points), width):
        steps, times, values = zip(*points[start : start + width], strict=True)
        curve.step.append(steps[-1])
        curve.time_s.append(round(times[-1], 2))
        curve.value.append(float(f"{max(values) if peaks else fmean(values):.5g}"))
    return curve
