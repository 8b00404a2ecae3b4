"""Take the SmolLM2-135M base model through SFT, and from there through RL and through DPO.

    python recipes/warm_start.py [KEY=VALUE]...

The task is to answer "Ben has 7 coins, loses 3:" with " 7 - 3 = 4". The demonstrations are flawed on purpose: in two
of three stories of a loss they add. So SFT teaches the form, and leaves something for a reward or for preferences to
correct.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tailrace

BASE = "HuggingFaceTB/SmolLM2-135M"
HELD_OUT = 50
THINGS = ["apples", "books", "coins", "cards", "eggs", "shells", "stamps", "pens"]
GAINS, LOSSES = ["buys", "finds", "gets"], ["drops", "loses", "sells"]
COMMON = ["data.max_prompt_tokens=16", "train.checkpoint_every=0", "train.eval_every=0", "train.lr_schedule=linear"]
GENERATING = ["reward.function=numeric", "rollout.max_response_tokens=14", 'rollout.stop=["\\n"]']
STAGES = {
    "sft": ["algorithm=sft", *GENERATING, "train.steps=12", "train.groups_per_step=16", "train.lr=1e-4"],
    "rl": [*GENERATING, "rollout.group_size=4", "train.steps=16", "train.lr=5e-6"],
    "dpo": ["algorithm=dpo", "rollout.max_response_tokens=14", "train.steps=12", "train.lr=1e-5"],
}

Row = dict[str, Any]


def equation(count: int, change: int) -> str:
    return f" {count} {'+' if change > 0 else '-'} {abs(change)} = {count + change}"


def data() -> dict[str, tuple[list[Row], list[Row]]]:
    """Each stage's training and held-out rows. No two numbers of a held-out story occur together in training."""
    rng = random.Random(0)
    numbers = [(count, step) for count in range(2, 16) for step in range(1, min(count, 10))]
    rng.shuffle(numbers)
    held_out, training = numbers[: HELD_OUT // 2], numbers[HELD_OUT // 2 :] * 2
    stages: dict[str, tuple[list[Row], list[Row]]] = {stage: ([], []) for stage in STAGES}
    for split, pairs in enumerate([training, held_out]):
        for count, change in ((count, sign * step) for count, step in pairs for sign in (1, -1)):
            verb = rng.choice(GAINS if change > 0 else LOSSES)
            story = {"prompt": f"Ben has {count} {rng.choice(THINGS)}, {verb} {abs(change)}:"}
            problem = story | {"answer": count + change}
            flawed = pairs is training and rng.random() < 2 / 3
            stages["sft"][split].append(problem | {"completion": equation(count, abs(change) if flawed else change)})
            stages["rl"][split].append(problem)
            stages["dpo"][split].append(
                story | {"chosen": equation(count, change), "rejected": equation(count, -change)}
            )
    return stages


def main() -> None:
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="warm-start-", dir="runs"))
    results = []
    for stage, splits in data().items():
        began = time.monotonic()
        files = {"train": folder / f"{stage}-train.jsonl", "val": folder / f"{stage}-held-out.jsonl"}
        for file, rows in zip(files.values(), splits, strict=True):
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        model = f"model.path={BASE if stage == 'sft' else folder / 'sft'}"
        first, *_, last = tailrace.train(
            model, *COMMON, *STAGES[stage], *sys.argv[1:], run_dir=folder / stage, data=files
        )
        if stage == "dpo":  # before the first step every margin is 0
            figures = f"held-out preference accuracy {last['val/accuracy']:.0%}"
        else:
            figures = f"held-out accuracy {first['val/score']:.0%} before, {last['val/score']:.0%} after"
        results.append(f"{stage.upper():<4} {figures}, in {time.monotonic() - began:.0f} s")
    print("", *results, sep="\n")


if __name__ == "__main__":
    main()
