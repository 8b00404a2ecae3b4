"""The `tail` workload: `train` with rewards whose latency has a long tail, asynchronous beside synchronous.

    python benchmarks/tail.py gsm8k/train.parquet

A group waits for its scores for a time that is log-normal with sigma 1, and whose mean is the time that one step
computes for, which a first short run measures. Both sides then train on the same prompts with the same waits. The
time is that of the whole run, so the asynchronous side pays for filling and draining its pipeline.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import sys
import tempfile
import zlib
from pathlib import Path
from statistics import NormalDist, fmean

from harness import GROUP_SIZE, MODEL, NEW_TOKENS, PROMPTS, conversations, machine

import tailrace

TARGET_RATIO, SIGMA = 2.0, 1.0


async def reward(solution_str: str, extra_info: dict[str, float]) -> float:
    """Differs between any two responses, so that none is skipped for want of an advantage."""
    await asyncio.sleep(extra_info["wait_s"])
    return zlib.crc32(solution_str.encode()) / 2**32


def waits(count: int, mean_s: float, seed: int) -> list[float]:
    """Evenly spaced quantiles in a random order, so that a short run has the stated mean and its share of the tail."""
    quantiles = [math.exp(SIGMA * NormalDist().inv_cdf((index + 0.5) / count)) for index in range(count)]
    random.Random(seed).shuffle(quantiles)
    return [mean_s * quantile / fmean(quantiles) for quantile in quantiles]


def train(data: str, waits_s: list[float], staleness: int) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        rows = [
            {"prompt": p, "wait_s": wait} for p, wait in zip(conversations(data, len(waits_s)), waits_s, strict=True)
        ]
        (prompts := Path(folder, "prompts.json")).write_text(json.dumps(rows))
        lines = tailrace.train(
            run_dir=Path(folder, "run"),
            device="cpu",
            max_staleness=staleness,
            model=MODEL,
            data={"train": prompts, "shuffle": False},
            reward={"function": reward, "timeout_s": 3600},
            rollout={"group_size": GROUP_SIZE, "max_response_tokens": NEW_TOKENS, "max_running": PROMPTS * GROUP_SIZE},
            train={"epochs": 1, "groups_per_step": PROMPTS},
        )
        outcomes = [json.loads(line)["outcome"] for line in Path(folder, "run/ledger.jsonl").read_text().splitlines()]
    assert outcomes == ["trained"] * len(waits_s), "a group was dropped"
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's training split, as parquet in verl's layout")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--staleness", type=int, default=4, help="of the asynchronous side")
    parser.add_argument("--seed", type=int, default=0, help="of the order of the waits")
    arguments = parser.parse_args()

    compute_s = train(arguments.data, [0.0] * 2 * PROMPTS, 0)[-1]["step_time_s"]
    waits_s = waits(arguments.steps * PROMPTS, compute_s, arguments.seed)
    runs = {staleness: train(arguments.data, waits_s, staleness) for staleness in (0, arguments.staleness)}
    print(machine())
    print(f"A step computes for {compute_s:.1f} s. Waits: mean {fmean(waits_s):.1f} s, longest {max(waits_s):.1f} s")
    for staleness, lines in runs.items():
        seconds, tokens = lines[-1]["time_s"], sum(line["response_tokens"] for line in lines)
        print(
            f"max_staleness {staleness}: {seconds / len(lines):5.1f} s a step, {runs[0][-1]['time_s'] / seconds:.2f}x; "
            f"{tokens} tokens, at most {max(line['staleness/max'] for line in lines)} versions old; no group dropped"
        )
    print(f"Target: at least {TARGET_RATIO}x")


if __name__ == "__main__":
    main()
