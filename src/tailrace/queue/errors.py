"""The ways in which a `BatchMeta`, or a put under way, goes out of date."""

import errno
from collections.abc import Iterable


class StaleRows(Exception):
    """`global_indexes` lists the rows at fault."""

    _what = "are out of date"

    def __init__(self, global_indexes: Iterable[int]) -> None:
        self.global_indexes = list(global_indexes)
        super().__init__(self.global_indexes)

    def __str__(self) -> str:
        more = len(self.global_indexes) - 8
        return f"rows {self.global_indexes[:8]}{f' and {more} more' if more > 0 else ''} {self._what}"


class LeaseLost(StaleRows):
    """The lease on these rows has ended, so another consumer may have them."""

    _what = "are no longer held under this lease"


class RowGone(StaleRows):
    """These rows were cleared."""

    _what = "were cleared"


class RowLost(StaleRows):
    """These rows still exist, but storage has lost a field that was asked for."""

    _what = "lost fields when their storage failed; get_lost_rows lists them, and a put makes them whole again"


class UnitFailed(ConnectionError):
    """The controller is well, and has refused a put whose storage unit it has given up on."""


def is_silence(error: BaseException) -> bool:
    """Whether a call failed only because its peer was paused or out of reach, which says nothing of a death."""
    cause = error.__cause__
    unreachable = isinstance(cause, OSError) and cause.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return unreachable or isinstance(cause, TimeoutError)
