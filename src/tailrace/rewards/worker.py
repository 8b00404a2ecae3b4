"""The inside of a scoring process. Each call is answered with a list: a reply for each of its responses."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from tailrace.rewards import algebra
from tailrace.rewards.code_runner import runner
from tailrace.rewards.function import Reward, RewardFunction, to_score
from tailrace.rewards.messages import CRASHED, Case, GroupCase, Reply, Score
from tailrace.rewards.trl import GroupCall
from tailrace.usercode import naming
from tailrace.usercode.sandbox import Sandbox
from tailrace.usercode.worker import Service


def load(
    function: RewardFunction, kwargs: Mapping[str, Any], timeout_s: float, several: bool, sandbox: Sandbox
) -> Service:
    # A response that defeats the algebra is wrong, so the algebra must give up before the pool does.
    algebra.checker.time_limit_s = min(algebra.TIME_LIMIT_S, timeout_s / 2)
    runner.sandbox, runner.time_limit_s = sandbox, 0.8 * timeout_s  # and so is a program that takes too long
    with naming("reward.function"):
        reward = Reward(function, kwargs, several=several)
    loop = asyncio.new_event_loop()

    def call(case: Case | GroupCase) -> tuple[Any, Callable[[Any], list[Score]]]:
        """Returns the function's result, which may have to be awaited, and the way to read it."""
        if isinstance(case, Case):
            return reward(case), lambda result: [to_score(result)]
        group = GroupCall(case)
        return reward.on_group(group.arguments), group.scores

    def score(case: Case | GroupCase) -> list[Reply]:
        try:
            result, read = call(case)
            if inspect.isawaitable(result):  # a lambda or a decorator around an async function
                result = loop.run_until_complete(result)
            return list(map(Reply, read(result)))
        except BaseException as error:
            return _failure(case, error)

    async def score_async(case: Case | GroupCase) -> list[Reply]:
        try:
            result, read = call(case)
            return list(map(Reply, read(await result)))
        except BaseException as error:
            return _failure(case, error)

    return Service(score_async if reward.is_async else score, Case | GroupCase, reward.signature, cancel_overdue=True)


def size_of(case: Case | GroupCase) -> int:
    return 1 if isinstance(case, Case) else len(case.completions)


def _failure(case: Case | GroupCase, error: BaseException) -> list[Reply]:
    columns = "" if isinstance(case, Case) else f", with the columns {', '.join(case.columns)}"
    text = f"On a case from {case.data_source!r}{columns}:\n" + "".join(traceback.format_exception(error)).rstrip()
    # A program under test that calls sys.exit() would have ended the grader.
    score = CRASHED if isinstance(error, SystemExit) else Score(None, problem="error")
    return [Reply(score, text.encode(errors="replace").decode())] * size_of(case)
