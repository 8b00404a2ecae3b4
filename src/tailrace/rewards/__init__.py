"""Rewards: built-in scorers, and a pool of killable processes that runs them or a user's function.

The scorers are public, each as `NAME(solution_str, ground_truth)`; docs/rewards.md describes them.
"""

from tailrace.rewards.builtin import boxed, code, default, exact, gsm8k, math_dapo, numeric
from tailrace.rewards.check import check_reward
from tailrace.rewards.function import RewardFunction
from tailrace.rewards.messages import Case, Score
from tailrace.rewards.pool import ScoringPool

__all__ = [
    "Case",
    "RewardFunction",
    "Score",
    "ScoringPool",
    "boxed",
    "check_reward",
    "code",
    "default",
    "exact",
    "gsm8k",
    "math_dapo",
    "numeric",
]
