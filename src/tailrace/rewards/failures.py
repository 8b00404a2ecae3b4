"""Telling a reward function that fails now and then from one that is broken. No threads, clocks or I/O."""

from typing import Generic, TypeVar

from tailrace.errors import RunError
from tailrace.rewards.messages import Reply

ERRORS_AT_START = 32
LONGEST_STREAK = 256

Key = TypeVar("Key")


class Failures(Generic[Key]):
    """Errors are held back until the function has given one score, so that even the shortest run can be stopped.

    With `may_decline`, None shows as well as a score does that it works. If it is `dispensable`, the run has rewards
    without it, so only a long streak stops that.
    """

    def __init__(self, name: str = "reward.function", *, may_decline: bool = False, dispensable: bool = False) -> None:
        self._name, self._may_decline = name, may_decline
        self._holds = not dispensable
        self._held: list[tuple[Key, Reply]] = []
        self._streak = 0

    def record(self, key: Key, reply: Reply) -> list[tuple[Key, Reply]]:
        """Return the replies that may now be delivered, with their keys. Raises RunError if the function is broken."""
        scored = reply.score.value is not None
        if scored or (self._may_decline and not reply.score.problem):
            released, self._held = self._held, []
            self._holds, self._streak = False, 0 if scored else self._streak
            return [*released, (key, reply)]
        self._streak += reply.score.problem is not None
        if self._streak >= LONGEST_STREAK:
            raise RunError(f"{self._name} failed on {self._streak} responses in a row. {reply.reason}")
        if not self._holds or reply.score.problem != "error":
            return [(key, reply)]
        self._held.append((key, reply))
        if len(self._held) >= ERRORS_AT_START:
            self.settle()
        return []

    def settle(self) -> None:
        """No score is coming to excuse the errors held back: raise RunError if there are any."""
        if self._held:
            _, first = self._held[0]
            raise RunError(f"{self._name} failed and has not given a single score. {first.reason}")
