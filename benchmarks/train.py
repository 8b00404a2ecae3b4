"""The `train` workload: response tokens trained a second, end to end, beside TRL's GRPOTrainer.

    python benchmarks/train.py gsm8k/train.parquet

Each step has 4 prompts with 8 responses of at most 128 tokens. The first step is not counted.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
import zlib
from statistics import fmean
from typing import Any

from floor import TRAINING, operations, peak_rate
from harness import GROUP_SIZE, MODEL, NEW_TOKENS, PROMPTS, conversations, machine, run_side, step_ended, tokenised
from trl_peer import train_with_trl

import tailrace

TARGET_RATIO, TARGET_GIGABYTES, TARGET_IDLE = 6.0, 4.5, 0.1
LR = 1e-6


def reward(solution_str: str) -> float:
    """Differs between any two responses, so that none is skipped for want of an advantage."""
    return zlib.crc32(solution_str.encode()) / 2**32


def with_tailrace(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    # One step more than is counted. Generation runs a step ahead, and would otherwise rest during the last one.
    lines = tailrace.train(
        run_dir=folder,
        device="cpu",
        model=MODEL,
        data={"train": arguments.data, "shuffle": False},
        reward={"function": reward, "workers": 1},
        rollout={"group_size": GROUP_SIZE, "max_response_tokens": NEW_TOKENS, "max_running": PROMPTS * GROUP_SIZE},
        train={"steps": arguments.steps + 2, "groups_per_step": PROMPTS, "lr": LR},
    )
    counted = lines[1:-1]
    assert all(line["computed_tokens"] == line["response_tokens"] for line in counted)
    return {
        "tokens": sum(line["response_tokens"] for line in counted),
        "window": [step_ended(folder, 1), step_ended(folder, arguments.steps + 1)],
        "waiting": {side: fmean(line[f"idle/{side}"] for line in counted) for side in ("trainer", "rollout")},
    }


def with_trl(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    tokens, ends = [], []

    def rewards(completions: list[list[dict[str, str]]], completion_ids: list[list[int]], **_: object) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [reward(completion[0]["content"]) for completion in completions]

    train_with_trl(
        {"prompt": conversations(arguments.data, PROMPTS * (arguments.steps + 1))},
        rewards,
        lambda *_: bool(ends.append(time.time())),
        responses_per_step=PROMPTS * GROUP_SIZE,
        micro_batch=arguments.trl_batch,
        output_dir=folder,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        max_steps=arguments.steps + 1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
    )
    return {"tokens": sum(tokens[1:]), "window": [ends[1], ends[-1]]}


SIDES = {"Tailrace": with_tailrace, "TRL": with_trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's training split, as parquet in verl's layout")
    parser.add_argument("--steps", type=int, default=3, help="steps that are counted")
    parser.add_argument("--trl-batch", type=int, default=4, help="answers in each of TRL's micro-batches")
    parser.add_argument("--side", choices=SIDES, help="run one side alone, and print its figures as JSON")
    arguments = parser.parse_args()

    if arguments.side:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            result = SIDES[arguments.side](arguments, folder)
        print(json.dumps(result))
        return

    rate = peak_rate(TRAINING)
    results = {
        "Tailrace": run_side(*sys.argv[1:], "--side", "Tailrace", tuned=False),
        "TRL": run_side(*sys.argv[1:], "--side", "TRL", tuned=False),
        "TRL, tuned malloc": run_side(*sys.argv[1:], "--side", "TRL", tuned=True),
    }
    rate = max(rate, peak_rate(TRAINING))
    prompt_tokens = sum(map(len, tokenised(arguments.data, PROMPTS * (arguments.steps + 1))[PROMPTS:]))
    seconds = {name: result["window"][1] - result["window"][0] for name, result in results.items()}
    rates = {name: result["tokens"] / seconds[name] for name, result in results.items()}
    print(f"{machine('trl')}; products at up to {rate / 1e9:.0f} GFLOP/s")
    for name, result in results.items():
        floor_s = 4 * operations(prompt_tokens, result["tokens"]) / rate  # one pass to sample, and three to train
        print(
            f"{name:<18} {rates[name]:6.1f} tokens/s {seconds[name] / arguments.steps:6.1f} s a step "
            f"{result['gigabytes']:6.2f} GB {rates['Tailrace'] / rates[name]:5.2f}x "
            f"{floor_s / seconds[name]:4.0%} of the floor's speed; cores idle",
            *(f"{share:.1%}" for share in result["idle"]),
        )
    waiting = results["Tailrace"]["waiting"].items()
    print("Waiting, with its cores lent to the other side:", *(f"{side} {share:.0%}" for side, share in waiting))
    print(f"Targets: at least {TARGET_RATIO}x, in at most {TARGET_GIGABYTES} GB, no core idle over {TARGET_IDLE:.0%}")


if __name__ == "__main__":
    main()
