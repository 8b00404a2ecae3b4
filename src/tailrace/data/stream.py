"""The order in which prompts are trained on, and a place in that order that a checkpoint can store."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailrace.data.prompts import PromptSet
from tailrace.group import Prompt


class Position(msgspec.Struct, frozen=True):
    """The next row to look at is number `offset` in the order of `epoch`."""

    epoch: int = 0
    offset: int = 0


class PromptStream:
    """Prompts epoch after epoch. An epoch's order depends on the seed and its number alone: resuming reads no rows."""

    def __init__(
        self,
        prompts: PromptSet,
        *,
        seed: int,
        shuffle: bool,
        epochs: int | None,
        start: Position = Position(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.overlong = 0  # rows skipped since `start` for their length
        self.blank = 0  # and for a blank answer
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._epochs = epochs
        self._position = start
        self._order = self._order_of(start.epoch)
        self._ahead: Prompt | None = None  # the prompt at the position, once it has been looked at

    @property
    def position(self) -> Position:
        return self._position

    @property
    def exhausted(self) -> bool:
        return self._peek() is None

    def next(self) -> tuple[Prompt, int] | None:
        """The next prompt that fits and its epoch, or None after the last epoch."""
        prompt, epoch = self._peek(), self._position.epoch
        if prompt is None:
            return None
        self._advance()
        return prompt, epoch

    def _peek(self) -> Prompt | None:
        """Move past skipped rows, and stop in front of the next prompt."""
        while self._ahead is None and (self._epochs is None or self._position.epoch < self._epochs):
            row = int(self._order[self._position.offset])
            self._ahead = self._prompts.get(row)
            if self._ahead is None:
                reason = self._prompts.why_skipped(row)
                if reason == "overlong":
                    self.overlong += 1
                elif reason == "blank":
                    self.blank += 1
                self._advance()
        return self._ahead

    def _advance(self) -> None:
        self._ahead = None
        wrapped, offset = divmod(self._position.offset + 1, len(self._prompts))
        self._position = Position(self._position.epoch + wrapped, offset)
        if wrapped:
            self._order = self._order_of(self._position.epoch)

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        order = np.arange(len(self._prompts), dtype=np.int64)
        if self._shuffle:
            # NumPy keeps RandomState's results the same in every release, so a checkpoint outlives an upgrade.
            np.random.RandomState(np.random.MT19937([self._seed % 2**64, epoch])).shuffle(order)
        return order
