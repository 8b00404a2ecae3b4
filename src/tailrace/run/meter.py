"""Where the time of each step went."""

import time

from tailrace.run.fleet.monitor import WorkerMonitor


class Meter:
    def __init__(self, monitor: WorkerMonitor, earlier_s: float) -> None:
        """`earlier_s` is the time that the run had taken at the checkpoint it resumes from."""
        self._monitor, self._earlier_s = monitor, earlier_s
        self.begin()

    def begin(self) -> None:
        self._began_at = time.monotonic()
        self._last = self._read()

    def time_s(self) -> float:
        return self._earlier_s + time.monotonic() - self._began_at

    def lap(self, trained_tokens: float) -> dict[str, float]:
        """The figures for the time since the last lap."""
        before, self._last = self._last, self._read()
        seconds, trainer_idle, rollout_idle, sampled = (b - a for a, b in zip(before, self._last, strict=True))
        return {
            "time_s": self._last[0],
            "step_time_s": seconds,
            "tokens_per_s": trained_tokens / seconds,
            "rollout/tokens_per_s": sampled / seconds,
            "idle/trainer": min(1.0, max(0.0, trainer_idle / seconds)),
            "idle/rollout": min(1.0, max(0.0, rollout_idle / seconds)),
        }

    def _read(self) -> tuple[float, float, float, float]:
        monitor = self._monitor
        return self.time_s(), monitor.idle_s("trainer"), monitor.idle_s("rollout"), monitor.progress["rollout"]
