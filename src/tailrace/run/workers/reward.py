"""The reward worker: answers in, scores out. A slow score holds up only its own group."""

from concurrent.futures import Future
from queue import SimpleQueue

from tailrace.algorithms.advantages import overlong_penalty
from tailrace.config import Settings
from tailrace.observe.samples import Sample
from tailrace.rewards import Score
from tailrace.run.link import Link
from tailrace.run.plan import Plan
from tailrace.run.rows import Job, Leases, Row, connect
from tailrace.run.workers.scoring import Scoring, fill_in


def work(plan: Plan, rank: int, link: Link) -> None:
    pool = Scoring(plan.settings)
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
            fill_in(sample, futures)
            _penalise_overlong(sample, plan.settings)
            leases.finish(event, {"scored": sample.without_text()})


def _penalise_overlong(sample: Sample, settings: Settings) -> None:
    algorithm, limit = settings.algorithm, settings.rollout.max_response_tokens
    buffer = algorithm.overlong_buffer or max(1, limit // 5)
    for answer in sample.answers:
        if algorithm.overlong_penalty and answer.reward is not None:
            penalty = overlong_penalty(answer.tokens, limit, buffer, algorithm.overlong_penalty)
            answer.reward, answer.extras = answer.reward + penalty, answer.extras | {"overlong": penalty}
