"""One thread for each storage unit. It frees the unit's garbage, and by that same call finds out if it has died."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager

from tailrace.queue.backends import Backend
from tailrace.queue.control.space import Account
from tailrace.queue.errors import is_silence
from tailrace.queue.layout import Block

_HEARTBEAT_S = 0.25
_PROMPT_BYTES = 4 << 20  # this much garbage does not wait for the heartbeat
_LATE_WRITE_S = 30.0
_FAILURES_OF_THE_DEAD = 2  # one silence proves nothing: it may be this process that was suspended


class Janitor:
    def __init__(
        self,
        account: Account,
        backend: Backend,
        lock: AbstractContextManager[object],
        on_death: Callable[[str, Exception, bool], None],
        on_return: Callable[[Account], None],
    ) -> None:
        """`on_death` is also told whether the unit may only be silent. It is asked on until `stop` is called."""
        self._account, self._backend, self._lock = account, backend, lock
        self._on_death, self._on_return = on_death, on_return
        self.has_answered = False
        """A unit that never has is out of reach, and is not waited for."""
        self._abandoned: deque[tuple[float, Block]] = deque()
        self._woken, self._stopping = threading.Event(), False
        self.thread = threading.Thread(target=self._work, name="tailrace-queue-janitor", daemon=True)
        self.thread.start()

    def nudge(self) -> None:
        if self._account.garbage_bytes >= min(_PROMPT_BYTES, self._account.unit.capacity / 8):
            self._woken.set()

    def abandoned(self, block: Block) -> None:
        """Its writer never committed it. The bytes may still be on their way, so it is freed once more, later."""
        self._abandoned.append((time.monotonic() + _LATE_WRITE_S, block))

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()

    def _work(self) -> None:
        account, failures = self._account, 0
        while not self._stopping:
            self._woken.clear()
            with self._lock:
                blocks, account.garbage, account.garbage_bytes = account.garbage, [], 0
                while self._abandoned and self._abandoned[0][0] < time.monotonic():
                    blocks.append(self._abandoned.popleft()[1])
            try:
                self._backend.free(account.unit.name, blocks)
            except Exception as error:
                failures += 1
                with self._lock:
                    account.garbage += blocks
                if failures >= _FAILURES_OF_THE_DEAD and not self._stopping:
                    self._on_death(account.unit.name, error, self.has_answered and is_silence(error))
                    self._woken.wait(_HEARTBEAT_S)
            else:
                if failures >= _FAILURES_OF_THE_DEAD:
                    self._on_return(account)
                failures, self.has_answered = 0, True
                self._woken.wait(_HEARTBEAT_S)
