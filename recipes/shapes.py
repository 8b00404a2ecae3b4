"""Teach SmolVLM-256M-Instruct which colour is where, and check that it answers by looking.

A picture has four circles, and the question is "What color is circle number 3?" Nothing says that they are numbered in
reading order. The model can name colours already, and has to learn from the reward where to look.

python recipes/shapes.py [KEY=VALUE]...
"""

import json
import random
import re
import sys
import tempfile
import time
from itertools import permutations
from pathlib import Path

from PIL import Image, ImageDraw

import tailrace

COLOURS = ("red", "green", "blue", "yellow")
SIDE = 512
TRAINING_COPIES, HELD_OUT_COPIES = 4, 8  # pictures of each arrangement

Arrangement = tuple[str, ...]
"""The colour in each corner, in reading order."""


def arrangements() -> tuple[list[Arrangement], list[Arrangement]]:
    """Return 16 to train on, and the other 8. In both, each colour is in each corner equally often.

    So a model that does not look is right exactly a quarter of the time, whatever it has learned to say.
    """
    orders = [(COLOURS[0], *rest) for rest in permutations(COLOURS[1:])]
    every = [order[shift:] + order[:shift] for order in orders for shift in range(4)]
    return every[4:-4], every[:4] + every[-4:]


def draw(arrangement: Arrangement, rng: random.Random) -> Image.Image:
    """Draw a circle in each corner. Their sizes and places vary."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    for corner, colour in enumerate(arrangement):
        x, y = (SIDE // 4 + SIDE // 2 * half + rng.randint(-30, 30) for half in (corner % 2, corner // 2))
        ImageDraw.Draw(image).circle((x, y), rng.randint(50, 85), fill=colour)
    return image


def write_data(folder: Path) -> None:
    """Write the pictures, train.jsonl, held-out.jsonl, and blanked.jsonl: the same questions about a white picture."""
    rng, (train, held_out) = random.Random(0), arrangements()
    (folder / "pictures").mkdir()
    Image.new("RGB", (SIDE, SIDE), "white").save(folder / "pictures/blank.png")
    rows: dict[str, list[dict[str, str]]] = {"train": [], "held-out": []}
    for name, shown in (("train", train * TRAINING_COPIES), ("held-out", held_out * HELD_OUT_COPIES)):
        for number, arrangement in enumerate(shown):
            picture = f"pictures/{name}-{number}.png"
            draw(arrangement, rng).save(folder / picture)
            for corner, colour in enumerate(arrangement, 1):
                question = f"What color is circle number {corner}?"
                rows[name].append({"image": picture, "prompt": question, "answer": colour})
    rows["blanked"] = [row | {"image": "pictures/blank.png"} for row in rows["held-out"]]
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def reward(solution_str: str, ground_truth: str) -> float:
    """1 when the response names the right colour and no other, in any words."""
    return float(set(re.findall("[a-z]+", solution_str.lower())) & set(COLOURS) == {ground_truth})


def main() -> None:
    began = time.monotonic()
    Path("runs").mkdir(exist_ok=True)
    run_dir = Path(tempfile.mkdtemp(prefix="shapes-", dir="runs"))
    write_data(run_dir)

    sources = [Path(__file__).with_suffix(".yaml"), *sys.argv[1:]]
    data = {"train": run_dir / "train.jsonl", "val": run_dir / "held-out.jsonl"}
    first, *_, last = tailrace.train(*sources, run_dir=run_dir, data=data, reward=reward)
    print(f"\nHeld-out accuracy: {first['val/score']:.1%} before, {last['val/score']:.1%} after.", flush=True)

    blanked = {"val": run_dir / "blanked.jsonl"}
    blind = tailrace.evaluate(*sources, model=run_dir / "model", data=blanked, reward=reward)
    print(f"With the images blanked: {blind['val/score']:.1%}. Chance is {1 / len(COLOURS):.0%}.")
    print(f"Took {time.monotonic() - began:.0f} s. To see the pictures and responses: tailrace report {run_dir}")


if __name__ == "__main__":
    main()
