"""Teach SmolLM2-135M-Instruct one-step word problems, and show its responses before and after.

python recipes/demo.py [KEY=VALUE]...
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import tailrace
from tailrace.rewards import numeric

HELD_OUT = 100
NAMES = ["Ada", "Ben", "Carla", "Dev", "Emma", "Farid", "Grace", "Hugo", "Iris", "Jon", "Kim", "Luis"]
THINGS = ["apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers"]
GAINS = ["buys {} more", "finds {} more", "gets {} more"]
LOSSES = ["gives away {}", "loses {}", "sells {}"]


def problems(tellings: int = 1) -> tuple[list[dict[str, object]], list[dict[str, object]]]:
    """Training and held-out problems. No sum or difference occurs in both, in either order.

    Each that is held out is told `tellings` times.
    """
    rng = random.Random(0)
    sums = [(count, change) for count in range(2, 21) for change in range(1 - count, min(count, 12) + 1) if change]
    rng.shuffle(sums)

    def tell(count: int, change: int) -> dict[str, object]:
        name, things = rng.choice(NAMES), rng.choice(THINGS)
        event = rng.choice(GAINS if change > 0 else LOSSES).format(abs(change))
        prompt = f"{name} has {count} {things} and {event}. How many {things} does {name} have now?"
        return {"prompt": prompt, "answer": count + change}

    return [tell(*pair) for pair in sums[HELD_OUT:] * 4], [tell(*pair) for pair in sums[:HELD_OUT] * tellings]


def reward(solution_str: str, ground_truth: str, extra_info: dict[str, object]) -> float:
    """1 when the response ends by itself and its last number is right."""
    return 0.0 if extra_info["truncated"] else numeric(solution_str, ground_truth)


def main() -> None:
    began = time.monotonic()
    Path("runs").mkdir(exist_ok=True)
    run_dir = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    data = {"train": run_dir / "train.jsonl", "val": run_dir / "held-out.jsonl"}
    for file, rows in zip(data.values(), problems(), strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    recipe = Path(__file__).with_suffix(".yaml")
    first, *_, last = tailrace.train(recipe, *sys.argv[1:], run_dir=run_dir, data=data, reward=reward)

    before, after = (
        [json.loads(line) for line in (run_dir / f"samples/val-{line['step']:06d}.jsonl").read_bytes().splitlines()]
        for line in (first, last)
    )
    for old, new in zip(before[:4], after[:4], strict=True):
        print(f"\n{old['prompt']}  ({old['ground_truth']})")
        for when, sample in (("before", old), ("after", new)):
            response = sample["answers"][0]
            print(f"  {when:<6} {'right' if response['reward'] else 'wrong'}  {response['text']!r}")
    print(f"\nHeld-out accuracy: {first['val/score']:.0%} before, {last['val/score']:.0%} after.")
    print(f"Responses cut off at the limit: {first['val/truncated']:.0%} before, {last['val/truncated']:.0%} after.")
    if "val/kl" in last:
        print(f"KL to the teacher, a token: {first['val/kl']:.3f} before, {last['val/kl']:.3f} after.")
    print(f"Took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
