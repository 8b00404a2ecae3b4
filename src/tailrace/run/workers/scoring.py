"""What the reward and validation workers share: a group's responses through the pool of scoring processes."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from tailrace.config import scrub
from tailrace.config.settings import Settings
from tailrace.group import Group, Response
from tailrace.rewards import Case, Score, ScoringPool


class Scoring:
    def __init__(self, settings: Settings) -> None:
        reward, self._settings = settings.reward, settings
        self._pool: ScoringPool | None = None
        if settings.calls_scorer:
            self._pool = ScoringPool(
                reward.function,
                reward.kwargs,
                processes=reward.workers,
                timeout_s=reward.timeout_s,
                scrub=partial(scrub, settings=settings),
            )

    def submit(self, group: Group) -> list[Future[Score]]:
        return [self._submit(group, response) for response in group.responses]

    def _submit(self, group: Group, response: Response) -> Future[Score]:
        episode, known = response.episode, Future[Score]()
        if episode and episode.problem:
            known.set_result(Score(None, problem=episode.problem, brought_down=episode.provoked))
        elif self._pool:
            # A built-in scorer reads the last number or box, which must be the model's own and not a tool's.
            text = episode.turns[-1] if episode and self._settings.scorer_is_built_in else response.text
            details = _extra_info(group.prompt.extra_info, response)
            return self._pool.submit(Case(group.prompt.data_source, text, group.prompt.ground_truth, details))
        elif episode and self._settings.rewarded:
            known.set_result(Score(episode.reward, {"acc": episode.reward}))
        else:
            known.set_result(Score(None))
        return known


def _extra_info(row: dict[str, Any], response: Response) -> dict[str, Any]:
    """The row's own, with the keys that verl adds and with ours. A key of the row that ours hides becomes row/KEY."""
    episode = response.episode
    # verl counts the prompt, each turn of the model, and each reply between two of them.
    num_turns = 2 * len(episode.turns) if episode else 2
    verl = {"num_turns": num_turns, "rollout_reward_scores": {}, "turn_scores": [], "tool_rewards": []}
    ours: dict[str, Any] = {
        "truncated": response.truncated,
        "response_tokens": response.length,
        "starts_in_thoughts": response.starts_in_thoughts,
    }
    if episode:
        ours |= {"turns": episode.turns, "tool_calls": episode.calls, "environment_reward": episode.reward}
    hidden = {f"row/{key}": value for key, value in row.items() if key in ours}
    return verl | hidden | row | ours


def fill_in(group: Group, futures: list[Future[Score]]) -> None:
    for response, future in zip(group.responses, futures, strict=True):
        score = future.result()
        response.reward, response.extras, response.problem = score.value, score.extras, score.problem
