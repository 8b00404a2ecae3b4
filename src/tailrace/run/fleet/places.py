"""The places of `reward.max_concurrent`, which all the workers that score share. It does no I/O."""

from collections import Counter
from collections.abc import Hashable
from typing import Generic, TypeVar

Holder = TypeVar("Holder", bound=Hashable)


class Places(Generic[Holder]):
    """A free place goes to the waiting worker that holds fewest, so a large validation cannot hold up training."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = Counter[Holder]()
        self._waiting: dict[Holder, int] = {}  # whoever was served longest ago is first

    def ask(self, holder: Holder) -> None:
        self._waiting[holder] = self._waiting.get(holder, 0) + 1

    def release(self, holder: Holder) -> None:
        self._held[holder] -= 1

    def forget(self, holder: Holder) -> None:
        """Its process is gone, and its calls with it."""
        self._waiting.pop(holder, None)
        self._held.pop(holder, None)

    def grant(self) -> Counter[Holder]:
        """Give out the free places, and return how many each worker gets."""
        granted = Counter[Holder]()
        while self._waiting and self._held.total() < self._limit:
            holder = min(self._waiting, key=self._held.__getitem__)
            if still_wanted := self._waiting.pop(holder) - 1:
                self._waiting[holder] = still_wanted
            self._held[holder] += 1
            granted[holder] += 1
        return granted
