"""The reward worker: responses in, scores out. A slow score holds up only its own group."""

from concurrent.futures import Future
from queue import SimpleQueue

from tailrace.algorithms.advantages import overlong_penalty
from tailrace.config.settings import Settings
from tailrace.observe.samples import Sample, renamed_extras
from tailrace.rewards import Score
from tailrace.run.plan import Plan
from tailrace.run.rows import Job, Leases, Row, connect
from tailrace.run.workers.link import Link
from tailrace.run.workers.scoring import Scoring, fill_in


def work(plan: Plan, rank: int, link: Link) -> None:
    pool = Scoring(plan.settings)
    rewards = Rewards(plan.settings)
    leases = Leases(connect(plan.queue_address), "reward", ["job", "sample"], link.name)
    events: SimpleQueue[list[Row] | Row] = SimpleQueue()  # new rows, or a row that has gained a score
    in_flight = plan.settings.train.groups_per_step * (plan.settings.max_staleness + 1)
    leases.deliver_to(events.put, lambda: in_flight, batches=1)
    scoring: dict[Row, tuple[Sample, list[Future[Score]]]] = {}

    while True:
        if scoring:
            link.doing("scoring", "scoring")
        else:
            link.doing("idle", "waiting for answers")
        event = link.take(events)
        link.progress += 1
        if isinstance(event, list):
            for row in event:
                sample = row.decode("sample", Sample)
                scoring[row] = sample, pool.submit(sample, row.decode("job", Job).prompt.extra_info)
                for future in scoring[row][1]:
                    future.add_done_callback(lambda _, row=row: events.put(row))  # type: ignore[misc]
        elif event in scoring and all(future.done() for future in scoring[event][1]):
            sample, futures = scoring.pop(event)
            rewards.give(sample, futures)
            leases.finish(event, {"scored": sample.without_text()})


class Rewards:
    """Turns each group's scores into the rewards that it is trained on."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lowest_so_far: float | None = None

    def give(self, sample: Sample, futures: list[Future[Score]]) -> None:
        fill_in(sample, futures)
        _penalise_overlong(sample, self._settings)
        if self._settings.rewarded:
            # After the penalty, so that a response which hangs its grader is never ahead of another.
            self._impute(sample, [future.result() for future in futures])

    def _impute(self, sample: Sample, scores: list[Score]) -> None:
        rule, lowest = self._settings.reward.missing, self._lowest(sample)
        for response, score in zip(sample.responses, scores, strict=True):
            if response.reward is not None:
                continue
            if isinstance(rule, float):
                response.reward = rule
            elif rule == "lowest" or (rule == "auto" and score.brought_down):
                response.reward = lowest
            response.imputed = response.reward is not None

    def _lowest(self, sample: Sample) -> float | None:
        """A group of one is compared with other groups, so it takes the lowest reward of those before it."""
        rewards = [response.reward for response in sample.responses if response.reward is not None]
        if len(sample.responses) > 1:
            return min(rewards, default=None)
        if (episode := sample.responses[0].episode) and episode.problem:
            return None  # only failed groups stop a run whose environment has gone for good
        if self._lowest_so_far is not None:
            rewards.append(self._lowest_so_far)
        self._lowest_so_far = min(rewards, default=None)
        return self._lowest_so_far


def _penalise_overlong(sample: Sample, settings: Settings) -> None:
    algorithm, limit = settings.algorithm, settings.rollout.max_response_tokens
    buffer = algorithm.overlong_buffer or max(1, limit // 5)
    for response in sample.responses:
        if algorithm.overlong_penalty and response.reward is not None:
            penalty = overlong_penalty(response.tokens, limit, buffer, algorithm.overlong_penalty)
            response.reward += penalty
            response.extras = renamed_extras(response.extras, ["overlong"]) | {"overlong": penalty}
