"""The logs of runs that never happened. Responses are drawn one by one, and the real code makes the metrics."""

import math
import random

from tailrace.group import Group, Prompt, Response
from tailrace.observe.metrics import step_metrics
from tailrace.observe.patterns import pattern_metrics
from tailrace.observe.uncertainty import standard_error
from tests.report.logs import line

LIMIT = 200


def healthy_run(seed, steps, *, reward=None):
    """A model that learns at some pace or not at all, and learns to end within the limit, since cut off it scores 0.

    Wrong responses are up to a third longer. Some runs have only two labels, so that many responses are the same.
    `reward(right, length)` replaces the reward.
    """
    rng = random.Random(seed)
    groups, size = rng.choice([(2, 8), (4, 4), (8, 4), (8, 8)])
    start, gain, cut_off = rng.uniform(-1, 0.3), rng.choice([0, 0.5, 1, 2]), rng.choice([0, 0.3, 0.7])
    labels, rambling, greedy_bonus = rng.choice([2, 1000]), rng.uniform(1, 1.33), rng.uniform(0, 0.7)
    entropy, entropy_left = rng.uniform(0.1, 2), rng.uniform(0.25, 1)
    held_out = [rng.gauss(0, 1) for _ in range(rng.choice([8, 30, 100, 500]))]

    def is_right(step, difficulty):
        return rng.random() < 1 / (1 + math.exp(difficulty - start - gain * step / steps))

    def is_cut_off(step):
        return rng.random() < 0.02 + cut_off * math.exp(-step / 8)

    def draw_group(step):
        difficulty, truth, responses = rng.gauss(0, 1), rng.randrange(labels), []
        for _ in range(size):
            truncated = is_cut_off(step)
            right = is_right(step, difficulty) and not truncated
            length = round(rng.lognormvariate(4 + 0.2 * difficulty, 0.3) * (1 if right else rambling))
            length = LIMIT if truncated else min(length, LIMIT - 1)
            responses.append(
                Response(
                    length=length,
                    truncated=truncated,
                    versions=[(step - 1, length)],
                    text=str(truth if right else (truth + rng.randrange(1, labels)) % labels),
                    reward=reward(right, length) if reward else float(right),
                    extras={"acc": float(right)},
                )
            )
        return Group(Prompt(rng.randrange(10**6), [], ground_truth=truth), responses)

    def validation(step):
        scores = [float(is_right(step, each - greedy_bonus) and not is_cut_off(step)) for each in held_out]
        count = len(scores)
        return {"val/score": sum(scores) / count, "val/stderr": standard_error(scores), "val/prompts": count}

    lines = [{"step": 0, "time_s": 0.0, **validation(0)}]
    for step in range(1, steps + 1):
        drawn = [draw_group(step) for _ in range(groups)]
        metrics = step_metrics(step, drawn) | pattern_metrics(drawn, drawn, overlong_penalty=False)
        metrics["groups/trained"] = groups
        metrics["entropy"] = entropy * entropy_left ** (step / steps) * rng.lognormvariate(0, 0.25)
        metrics["logprob_gap"] = 0.025 * rng.lognormvariate(0, 0.4)
        lines.append(line(step, **metrics, **(validation(step) if step % 10 == 0 else {})))
    return lines
