"""Which worker counts would keep both sides busy, where the cores of one cannot simply be lent to the other."""

import shlex
from collections.abc import Iterable, Mapping

from tailrace.config.settings import Settings
from tailrace.device import CPU, Kind
from tailrace.observe.diagnosis.pace import both_wait, idle_shares

_STEPS = 10  # over which the work is measured
_WORTH_IT = 1.15


def balanced(trainers: int, engines: int, work: tuple[float, float], settings: Settings) -> tuple[int, int]:
    """The counts that end the same work soonest on no more devices. `work` is in busy seconds of a worker of each."""
    shards, width = settings.train.shards, settings.rollout.tensor_parallel
    devices = trainers + engines * width
    counts = [(count, (devices - count) // width) for count in range(shards, devices - width + 1, shards)]
    return min(counts, key=lambda pair: (_seconds(work, pair), -pair[0]))


def _seconds(work: tuple[float, float], counts: Iterable[int]) -> float:
    return max(seconds / count for seconds, count in zip(work, counts, strict=True))


class Balance:
    """An engine with few responses under way counts as fully busy, so the first advice may not be the last."""

    @staticmethod
    def applies(settings: Settings, kind: Kind) -> bool:
        """With no staleness the sides take turns, and given responses need no engine."""
        apart = settings.launcher == "ray" or kind != CPU
        return apart and settings.max_staleness > 0 and settings.generates

    def __init__(self, settings: Settings) -> None:
        self._settings, self._laps = settings, list[Mapping[str, float]]()
        self._counts = self._advised = (0, 0)

    def advice(self, lap: Mapping[str, float], trainers: int, engines: int) -> str | None:
        """Give it each step's times. It says nothing twice."""
        if self._counts != (trainers, engines):
            self._counts, self._advised, self._laps = (trainers, engines), (0, 0), []
            return None  # this step's times are those of starting
        self._laps.append(lap)
        if len(self._laps) < _STEPS:
            return None
        idle, self._laps = idle_shares(self._laps), []
        if both_wait(*idle, self._settings):  # for another stage, so no other split would help
            return None
        work = trainers * (1 - idle[0]), engines * (1 - idle[1])
        best = balanced(trainers, engines, work, self._settings)
        if best == self._advised or _seconds(work, self._counts) <= _WORTH_IT * _seconds(work, best):
            return None
        self._advised = best
        return (
            f"In the last {_STEPS} steps the trainers were idle {idle[0]:.0%} of the time, and the rollout workers "
            f"{idle[1]:.0%}. To balance them: "
            f"tailrace scale {shlex.quote(str(self._settings.run_dir))} rollout={best[1]} train={best[0]}"
        )
