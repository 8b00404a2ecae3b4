"""The staleness bound, as a state machine with no I/O.

A version is a count of steps, so step s updates version s - 1, and a token sampled by version v lags it by
s - 1 - v. A group that begins at version v therefore has a deadline: step v + max_staleness + 1. Two rules meet every
deadline. Admit no more groups than the steps up to the newest deadline can take, and begin no step that would leave
more groups before some deadline than there are places.
"""

from collections import Counter


class _Groups:
    """With their deadlines. There are few different ones, so no wait has to go through all the groups."""

    def __init__(self) -> None:
        self.deadlines: dict[int, int] = {}
        self.due: Counter[int] = Counter()

    def add(self, group: int, deadline: int) -> None:
        self.remove(group)
        self.deadlines[group] = deadline
        self.due[deadline] += 1

    def remove(self, group: int) -> None:
        if (deadline := self.deadlines.pop(group, None)) is not None:
            self.due[deadline] -= 1
            if not self.due[deadline]:
                del self.due[deadline]


class Admission:
    def __init__(
        self, groups_per_step: int, max_staleness: int, *, step: int, last_step: int | None, drop_slow: bool = False
    ) -> None:
        self.step = step
        """The latest step that has been given its groups."""
        self.version = step
        """The newest published version. No group admitted from now on may begin on an older one."""
        self._size, self._max_staleness = groups_per_step, max_staleness
        self._last_step, self._drop_slow = last_step, drop_slow
        self._unfinished, self._ready = _Groups(), _Groups()

    @property
    def unfinished(self) -> int:
        return len(self._unfinished.deadlines)

    @property
    def ready(self) -> int:
        return len(self._ready.deadlines)

    def room(self) -> int:
        """How many groups may be admitted now."""
        if self._max_staleness == 0 and self.unfinished:
            return 0  # replacements wait for the whole wave, so that what is batched together never depends on timing
        horizon = self._deadline(self.version)
        if self._last_step is not None:
            horizon = min(horizon, self._last_step)
        return max(0, (horizon - self.step) * self._size - self.unfinished - self.ready)

    def admit(self, group: int) -> None:
        """Also for a group that begins again, since its responses were lost. That can only put its deadline later."""
        self._ready.remove(group)
        self._unfinished.add(group, self._deadline(self.version))

    def finish(self, group: int, min_version: int) -> None:
        """The group is scored and can be trained on."""
        self._unfinished.remove(group)
        self._ready.add(group, self._deadline(min_version))

    def discard(self, group: int) -> None:
        """The group is of no use, and its place is free again."""
        self._unfinished.remove(group)

    def expire(self) -> list[int]:
        """Remove the ready groups that are too old for the next step. There are none unless slow groups are dropped."""
        if all(deadline > self.step for deadline in self._ready.due):
            return []
        stale = [group for group, deadline in self._ready.deadlines.items() if deadline <= self.step]
        for group in stale:
            self._ready.remove(group)
        return stale

    def take_step(self, more_prompts: bool) -> list[int]:
        """The next step's groups, or none if it has to wait. Only a run's last step can be short."""
        usable = Counter({deadline: count for deadline, count in self._ready.due.items() if deadline > self.step})
        if not usable or (usable.total() < self._size and (more_prompts or self.unfinished)):
            return []
        if not (self._drop_slow or self._leaves_places(usable)):
            return []
        in_order = sorted((deadline, group) for group, deadline in self._ready.deadlines.items() if deadline in usable)
        groups = sorted(group for _, group in in_order[: self._size])
        for group in groups:
            self._ready.remove(group)
        self.step += 1
        return groups

    def undo_step(self) -> None:
        """The latest step was not taken after all. Its groups must be admitted again."""
        self.step -= 1

    def _leaves_places(self, usable: Counter[int]) -> bool:
        """Whether, if the next step takes the most urgent of these, the steps after it can meet every deadline."""
        ready = unfinished = 0
        for deadline in sorted({*usable, *self._unfinished.due}):
            ready, unfinished = ready + usable[deadline], unfinished + self._unfinished.due[deadline]
            if unfinished + max(0, ready - self._size) > (deadline - self.step - 1) * self._size:
                return False
        return True

    def _deadline(self, version: int) -> int:
        return version + self._max_staleness + 1
