"""Telling a reward function that fails now and then from one that is broken. No threads, clocks or I/O."""

from typing import Generic, TypeVar

from tailrace.errors import RunError
from tailrace.rewards.messages import Reply

ERRORS_AT_START = 32
LONGEST_STREAK = 256

Key = TypeVar("Key")


class Failures(Generic[Key]):
    """Errors are held back until the function has given one score, so that even the shortest run can be stopped."""

    def __init__(self, name: str = "reward.function") -> None:
        self._name = name
        self._has_scored = False
        self._held: list[tuple[Key, Reply]] = []
        self._streak = 0

    def record(self, key: Key, reply: Reply) -> list[tuple[Key, Reply]]:
        """Return the replies that may now be delivered, with their keys. Raises RunError if the function is broken."""
        if reply.score.value is not None:
            released, self._held = self._held, []
            self._has_scored, self._streak = True, 0
            return [*released, (key, reply)]
        self._streak += reply.score.problem is not None
        if self._streak >= LONGEST_STREAK:
            raise RunError(f"{self._name} failed on {self._streak} answers in a row. {reply.reason}")
        if self._has_scored or reply.score.problem != "error":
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
