"""timeline.jsonl as a lane for each worker."""

from collections import defaultdict

import msgspec
import numpy as np

from tailrace.observe.timeline import Change, State

MOST_SPANS = 12_000
"""Over all lanes."""
_STRETCHES = 200  # in a pooled lane, so that each is a few pixels wide

Span = tuple[State, float, float]


class Lane(msgspec.Struct):
    worker: str
    spans: list[Span]
    exact: bool
    """If not, each stretch of time is divided among the states by their shares of it."""
    shares: dict[State, float]
    deaths: list[tuple[float, str]]


def lanes(changes: list[Change], end_s: float) -> list[Lane]:
    by_worker: dict[tuple[str, int], list[Change]] = defaultdict(list)
    for change in changes:
        by_worker[change.role, change.rank].append(change)
    room = max(24, MOST_SPANS // max(1, len(by_worker)))
    return [_lane(f"{role} {rank}", own, end_s, room) for (role, rank), own in sorted(by_worker.items())]


def _lane(worker: str, changes: list[Change], end_s: float, room: int) -> Lane:
    spans: list[Span] = []
    seconds: dict[State, float] = defaultdict(float)
    state: State = "ended"
    for change, until in zip(changes, [*(change.time_s for change in changes[1:]), end_s], strict=True):
        if (state, change.state) != ("dead", "starting"):  # it counts as dead until the replacement works
            state = change.state
        if state != "ended" and until > change.time_s:
            spans.append((state, change.time_s, until))
            seconds[state] += until - change.time_s
    shares = {state: round(part / sum(seconds.values()), 4) for state, part in seconds.items()}
    deaths = [(change.time_s, change.cause) for change in changes if change.state == "dead"]
    exact = len(spans) <= room
    return Lane(
        worker, spans if exact else _pooled(spans, min(room // len(seconds), _STRETCHES)), exact, shares, deaths
    )


def _pooled(spans: list[Span], stretches: int) -> list[Span]:
    edges = np.linspace(spans[0][1], spans[-1][2], stretches + 1)
    pooled: list[Span] = []
    starts = edges[:-1]
    for state in sorted({state for state, _, _ in spans}):
        times = np.array([(start, end) for own, start, end in spans if own == state])  # (spans, 2)
        so_far = np.append(0, np.cumsum(times[:, 1] - times[:, 0])).repeat(2)[1:-1]  # at each of those times
        ends = starts + np.diff(np.interp(edges, times.ravel(), so_far))
        pooled += [
            (state, a, b) for a, b in zip(starts.round(3).tolist(), ends.round(3).tolist(), strict=True) if b > a
        ]
        starts = ends
    return pooled
