"""The task of recipes/shapes.py: its answers are in its pictures, and nowhere else."""

import json
import runpy
from collections import Counter
from pathlib import Path

from PIL import Image, ImageColor

SHAPES = runpy.run_path(str(Path(__file__).parents[1] / "recipes/shapes.py"))
MIDDLES = {"1?": (128, 128), "2?": (384, 128), "3?": (128, 384), "4?": (384, 384)}


def test_the_answers_are_in_the_pictures_and_chance_is_a_quarter(tmp_path):
    SHAPES["write_data"](tmp_path)
    train, held_out, blanked = (
        [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "held-out", "blanked")
    )
    for row in held_out:
        middle = MIDDLES[row["prompt"].split()[-1]]
        with Image.open(tmp_path / row["image"]) as picture:
            assert picture.getpixel(middle) == ImageColor.getrgb(row["answer"])
    for rows in (train, blanked):
        counts = Counter((row["prompt"], row["answer"]) for row in rows)
        assert len(counts) == 16 and len(set(counts.values())) == 1
    assert len({row["image"] for row in blanked}) == 1
    seen, unseen = SHAPES["arrangements"]()
    assert not set(seen) & set(unseen)


def test_the_reward_forgives_wording_but_not_hedging():
    responses = [" Red.", "The top left circle is red", "red or blue", "blue", "", "It is colored blue"]
    assert [SHAPES["reward"](response, "red") for response in responses] == [1, 1, 0, 0, 0, 0]
    assert SHAPES["reward"]("It is colored blue", "blue") == 1
