"""Refusing a reward function that cannot work, before a run starts."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from tailrace.rewards.builtin import scorer_for
from tailrace.rewards.function import RewardFunction
from tailrace.rewards.messages import Signature
from tailrace.rewards.pool import ScoringPool


def check_reward(
    function: RewardFunction, kwargs: Mapping[str, Any], sources: Collection[str], part: str = ""
) -> Signature:
    """Raise InputError unless `function` loads and can be called with `kwargs` on rows from `sources`.

    It is loaded in a real scoring process, so that nothing which the user's file does can affect the caller.
    """
    if function is None:
        for source in sorted(sources):
            scorer_for(source)
    with ScoringPool(function, kwargs, processes=1, timeout_s=math.inf, part=part) as pool:
        return pool.load()
