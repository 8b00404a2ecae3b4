"""The inside of a scoring process."""

import asyncio
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

from tailrace.rewards import algebra
from tailrace.rewards.function import Reward, RewardFunction, to_score
from tailrace.rewards.messages import CRASHED, Case, Reply, Score
from tailrace.usercode import naming
from tailrace.usercode.worker import Service


def load(function: RewardFunction, kwargs: Mapping[str, Any], timeout_s: float) -> Service:
    # A response that defeats the algebra is wrong, so the algebra must give up before the pool does.
    algebra.checker.time_limit_s = min(algebra.TIME_LIMIT_S, timeout_s / 2)
    with naming("reward.function"):
        reward = Reward(function, kwargs)
    loop = asyncio.new_event_loop()

    def score(case: Case) -> Reply:
        try:
            result = reward(case)
            if inspect.isawaitable(result):  # a lambda or a decorator around an async function
                result = loop.run_until_complete(result)
            return Reply(to_score(result))
        except BaseException as error:
            return _failure(case, error)

    async def score_async(case: Case) -> Reply:
        try:
            return Reply(to_score(await reward(case)))
        except BaseException as error:
            return _failure(case, error)

    return Service(score_async if reward.is_async else score, Case, cancel_overdue=True)


def _failure(case: Case, error: BaseException) -> Reply:
    text = f"On a case from {case.data_source!r}:\n" + "".join(traceback.format_exception(error)).rstrip()
    # A program under test that calls sys.exit() would have ended the grader.
    score = CRASHED if isinstance(error, SystemExit) else Score(None, problem="error")
    return Reply(score, text.encode(errors="replace").decode())
