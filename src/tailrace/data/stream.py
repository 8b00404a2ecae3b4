"""The order in which prompts are trained on, and a place in that order that a checkpoint can store."""

from collections.abc import Sequence
from fractions import Fraction

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailrace.data.prompts import FIT_ROWS, PromptSet
from tailrace.errors import InputError
from tailrace.group import Prompt


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """The next row to look at is number `offset` in the order of `epoch`."""

    epoch: int = 0
    offset: int = 0
    seen: tuple[int, ...] = ()
    """With weights, how many rows of each entry have been looked at."""
    given: tuple[int, ...] = ()
    """And how many of those were not skipped."""


class PromptStream:
    """Prompts epoch after epoch. An epoch's order depends on the seed and its number alone: resuming reads no rows.

    With `weights`, the next prompt comes from the entry that is furthest behind its share. Each entry goes through its
    own rows in passes, and the number of that pass is the epoch that comes with a prompt, so no row comes twice in one.
    `epochs` then only sets the length: an epoch is as many rows as the entries with a weight have together.
    """

    def __init__(
        self,
        prompts: PromptSet,
        *,
        seed: int,
        shuffle: bool,
        epochs: int | None,
        weights: Sequence[float] = (),
        start: Position = Position(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.overlong = 0  # rows skipped since `start` for their length
        self.blank = 0  # and for a blank answer
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._epochs = epochs
        self.epoch_rows = epoch_rows(prompts, weights)
        exact = [Fraction(str(weight)) for weight in weights]  # so that 3 and 1 give the order of 0.3 and 0.1
        self._shares = [weight / sum(exact) for weight in exact]
        if weights and not start.seen:
            start = Position(start.epoch, start.offset, (0,) * len(weights), (0,) * len(weights))
        self._position = start
        self._orders: dict[int | None, tuple[int, NDArray[np.int64]]] = {}  # by entry: its latest pass, and the order
        self._ahead: tuple[Prompt, int] | None = None  # what is at the position, once it has been looked at

    @property
    def position(self) -> Position:
        return self._position

    @property
    def rows_seen(self) -> int:
        """How many rows lie before the position, in all epochs together and with those that were skipped."""
        return self._position.epoch * self.epoch_rows + self._position.offset

    @property
    def exhausted(self) -> bool:
        return self._peek() is None

    def next(self) -> tuple[Prompt, int] | None:
        """The next prompt that fits and its epoch, or None after the last epoch."""
        if taken := self._peek():
            self._advance()
        return taken

    def _peek(self) -> tuple[Prompt, int] | None:
        """Move past skipped rows, and stop in front of the next prompt."""
        while self._ahead is None and (self._epochs is None or self._position.epoch < self._epochs):
            row, epoch = self._row()
            if (prompt := self._prompts.get(row)) is not None:
                self._ahead = prompt, epoch
                break
            reason = self._prompts.why_skipped(row)
            if reason == "overlong":
                self.overlong += 1
            elif reason == "blank":
                self.blank += 1
            self._advance()
        return self._ahead

    def _advance(self) -> None:
        position = self._position
        seen, given = list(position.seen), list(position.given)
        if self._shares:
            entry = self._entry()
            seen[entry] += 1
            given[entry] += self._ahead is not None
        wrapped, offset = divmod(position.offset + 1, self.epoch_rows)
        self._position, self._ahead = Position(position.epoch + wrapped, offset, tuple(seen), tuple(given)), None

    def _entry(self) -> int:
        given, total = self._position.given, sum(self._position.given) + 1
        return max(range(len(given)), key=lambda entry: self._shares[entry] * total - given[entry])

    def _row(self) -> tuple[int, int]:
        """Return the row at the position, and its epoch."""
        entry, rows, epoch, offset = None, range(len(self._prompts)), self._position.epoch, self._position.offset
        if self._shares:
            entry = self._entry()
            rows = self._prompts.entry_rows[entry]
            epoch, offset = divmod(self._position.seen[entry], len(rows))
        if entry not in self._orders or self._orders[entry][0] != epoch:
            self._orders[entry] = epoch, self._order_of(rows, [epoch] if entry is None else [epoch, entry + 1])
        return int(self._orders[entry][1][offset]), epoch

    def _order_of(self, rows: range, key: list[int]) -> NDArray[np.int64]:
        order = np.arange(rows.start, rows.stop, dtype=np.int64)
        if self._shuffle:
            # NumPy keeps RandomState's results the same in every release, so a checkpoint outlives an upgrade.
            np.random.RandomState(np.random.MT19937([self._seed % 2**64, *key])).shuffle(order)
        return order


def epoch_rows(prompts: PromptSet, weights: Sequence[float]) -> int:
    """Count the rows that make one of `train.epochs`."""
    if not weights:
        return len(prompts)
    return sum(len(rows) for rows, weight in zip(prompts.entry_rows, weights, strict=True) if weight)


def check_weights(prompts: PromptSet, names: Sequence[str], weights: Sequence[float]) -> None:
    """Refuse a share for an entry that has no prompt to give. The stream would look for one for ever."""
    for entry, weight in enumerate(weights):
        rows = prompts.entry_rows[entry]
        if weight and not any(prompts.get(row) for row in rows[:: 1 + len(rows) // FIT_ROWS]):
            raise InputError(
                f"data.weights gives {names[entry]} a share, but its rows are all skipped, as too long or blank"
            )
