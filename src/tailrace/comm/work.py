"""Operations that run in the background, and what `torch.distributed` expects of them."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tailrace.comm.errors import Evicted, RankLost


# Programs that were written for Gloo catch RuntimeError, and those written for a `Group` catch its errors.
class BackendRankLost(RankLost, RuntimeError): ...


class BackendEvicted(Evicted, RuntimeError): ...


class BackendConnectionError(ConnectionError, RuntimeError): ...


class BackendTimeoutError(TimeoutError, RuntimeError): ...


class BackendValueError(ValueError, RuntimeError): ...


_BACKEND_ERRORS: dict[type, type[Exception]] = {
    error.__bases__[0]: error
    for error in (BackendRankLost, BackendEvicted, BackendConnectionError, BackendTimeoutError, BackendValueError)
}


def for_torch(error: BaseException) -> BaseException:
    """Returns the error as one that is also a `RuntimeError`."""
    if kind := _BACKEND_ERRORS.get(type(error)):
        return kind(*error.args).with_traceback(error.__traceback__)
    return error


class Work(dist.Work):
    """An operation that writes to `tensors`. If it is a receive, its future gives the sender's rank."""

    def __init__(self, future: Future[Any], tensors: list[Tensor], timeout_s: float | None = None) -> None:
        """With `timeout_s`, an operation that has not begun after so long a `wait` is withdrawn."""
        super().__init__()
        self._future, self._tensors, self._timeout_s = future, tensors, timeout_s
        self.given_up = False

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        """After a `timeout` the operation goes on, and may be waited for again."""
        limit_s = timeout.total_seconds() or self._timeout_s
        if not self._future.done() and not wait([self._future], limit_s).done and (timeout or self._future.cancel()):
            self.given_up = True
            raise BackendTimeoutError(f"the operation timed out after {limit_s:g} s, waiting for another rank")
        if error := self._future.exception():
            raise for_torch(error) from None
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """Waits first. Callbacks, such as DDP's hooks, then run in the caller's thread, in one order everywhere."""
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def is_completed(self) -> bool:
        return self._future.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        error = self._future.exception() if self._future.done() else None
        return error and for_torch(error)

    def source_rank(self) -> int:
        return self._future.result()

    _source_rank = source_rank


class Lane:
    """Makes calls one after another, in a thread. It is no executor's, which Python would wait for as it exits."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="tailrace-backend", daemon=True)
        self._thread.start()
        self.closed = False

    def submit(self, call: Callable[[], object]) -> Future[Any]:
        """The call is made in the caller's inference mode, in which alone some of its tensors can be written."""
        future: Future[Any] = Future()
        self._calls.put((future, torch.inference_mode(torch.is_inference_mode_enabled())(call)))
        return future

    def close(self, timeout_s: float) -> None:
        """Waits for the calls that have been submitted."""
        self.closed = True
        self._calls.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def _serve(self) -> None:
        while task := self._calls.get():
            future, call = task
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)
            del task, future, call  # which hold the tensors
