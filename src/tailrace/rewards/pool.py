"""Scoring in parallel, in processes that can be killed."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from tailrace.errors import InputError, RunError
from tailrace.rewards.calls import Calls
from tailrace.rewards.function import RewardFunction
from tailrace.rewards.limit import Limit
from tailrace.rewards.messages import CRASHED, TIMED_OUT, Case, GroupCase, Reply, Score, Signature
from tailrace.rewards.worker import load, size_of
from tailrace.usercode.pool import Pool, complete
from tailrace.usercode.sandbox import Sandbox
from tailrace.usercode.scheduler import Failure, Policy

ASYNC_CASES = 64  # at once in one process
_CLOSED = "the scoring pool was closed"


class ScoringPool:
    """Any thread may submit. What the function says is shown only after `scrub` has hidden its secrets.

    `part` is the function's name, if the reward has other parts too. It is `dispensable` if some responses get a
    reward without it.
    """

    def __init__(
        self,
        function: RewardFunction,
        kwargs: Mapping[str, Any],
        *,
        processes: int,
        timeout_s: float,
        scrub: Callable[[str], str] = str,
        limit: Limit | None = None,
        part: str = "",
        dispensable: bool = False,
        sandbox: Sandbox | None = None,
    ) -> None:
        if processes < 1 or timeout_s <= 0:
            raise InputError("reward.workers and reward.timeout_s must be positive")
        self._timeout_s, self._scrub, self._has_secrets = timeout_s, scrub, bool(kwargs)
        name = f"reward.function ({part})" if part else "reward.function"
        policy = Policy(name, timeout_s, max_processes=processes, max_async_calls=ASYNC_CASES, rerun=True)
        loader = partial(load, function, dict(kwargs), timeout_s, bool(part), sandbox or Sandbox())
        self._pool = Pool(loader, policy, list[Reply], self._on_failure)
        self._calls = Calls(name, limit, self._pool.close, may_decline=bool(part), dispensable=dispensable)

    def load(self) -> Signature:
        """Loads the function now, and not with the first case. Raises InputError if it cannot."""
        return msgspec.convert(self._pool.load(), Signature)

    def submit(self, case: Case) -> Future[Score]:
        """Queue a case. The future raises RunError if the function is broken or the pool is closed first."""
        return self._calls.submit(partial(self._call, case), 1)[0]

    def submit_group(self, case: GroupCase) -> list[Future[Score]]:
        """As `submit`, for a function in TRL's form."""
        return self._calls.submit(partial(self._call, case), size_of(case))

    def close(self) -> None:
        """Kill the processes without waiting for their cases."""
        self._calls.stop(RunError(_CLOSED))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, case: Case | GroupCase) -> Future[list[Reply]]:
        public: Future[list[Reply]] = Future()

        def hand_on(call: Future[list[Reply]]) -> None:
            try:
                replies = list(map(self._without_secrets, call.result()))
            except Exception as error:
                complete(public, error)
            else:
                complete(public, replies)

        self._pool.submit(case).add_done_callback(hand_on)
        return public

    def _without_secrets(self, reply: Reply) -> Reply:
        score = reply.score
        if score.notes and self._has_secrets:
            score = replace(score, notes={name: self._scrub(text) for name, text in score.notes.items()})
        return Reply(score, self._scrub(reply.reason) if reply.reason else "")

    def _on_failure(self, case: Case | GroupCase, failure: Failure) -> list[Reply]:
        if failure.kind == "timeout":
            return [Reply(TIMED_OUT, f"It took longer than reward.timeout_s ({self._timeout_s:g} s).")] * size_of(case)
        if failure.kind == "crash":
            return [Reply(CRASHED, f"The scoring process {failure.reason}.")] * size_of(case)
        raise RunError(self._scrub(failure.reason) if failure.kind == "load" else _CLOSED)
