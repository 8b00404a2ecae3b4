"""A run's samples and validation, when prompts differ only in their images."""

import json

from PIL import Image

import tailrace
from tests import vision


def test_images_reach_the_samples_and_tell_problems_apart(run):
    folder = vision.save(run.folder / "source", "qwen3_vl")
    (run.folder / "0.png").write_bytes(vision.picture(0))
    (run.folder / "1.png").write_bytes(vision.picture(1))
    rows = [{"prompt": "say 1", "answer": 1, "image": f"{n % 2}.png"} for n in range(4)]
    for name in ("train", "val"):
        (run.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = [f"model.path={folder}", run.validating, "eval.temperature=1", "eval.group_size=3", "train.steps=1"]
    first, _ = tailrace.train(*run.words, *words)
    assert "val/default/mean@6" in first  # two problems, each there twice
    stored = {file.name for file in (run.dir / "samples/images").iterdir()}
    assert len(stored) == 2
    for name in ("val-000000", "step-000001"):
        assert {image for line in run.lines(f"samples/{name}") for image in line["images"]} == stored
    with Image.open(run.dir / "samples/images" / min(stored)) as thumbnail:
        assert thumbnail.size == (24, 16)
