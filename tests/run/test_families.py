"""Whole runs of models that are not shaped like Llama, and of models that see."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tailrace
from tests import tiny, vision

SHORT = ["data.max_prompt_tokens=100"]


def test_a_hybrid_mixture_trains_in_shards_with_a_plain_teacher_and_replays_its_experts(run, tiny_model, capsys):
    student, teacher = tiny_model("qwen3_5_moe_text"), tiny_model("bloom")
    words = ["algorithm.routing_replay=true", "algorithm.router_loss_coef=0.01", "train.workers=2", "train.shards=2"]
    words += [f"model.path={student}", f"distill.teacher={teacher}", "max_staleness=0", "train.steps=3"]
    lines = tailrace.train(*run.words, *words)
    assert max(line["logprob_gap"] for line in lines) < 1e-5  # so the engine has had each step's weights
    assert all(1.9 < line["router/loss"] < 4 for line in lines)
    said = " ".join("".join(capsys.readouterr()).split())
    assert f"{student} runs in the fast tier" in said and f"{teacher} runs in the plain tier" in said
    ids = torch.tensor([tiny.tokens(6)])
    before, after = (tiny.reference(folder)(ids).logits for folder in (student, run.dir / "model"))
    assert not torch.allclose(before, after, atol=1e-3)


def test_a_model_of_the_plain_tier_trains_and_validates(run, tiny_model):
    words = [f"model.path={tiny_model('mamba')}", run.validating, "max_staleness=0", "train.steps=2", "lora=2"]
    first, *steps = tailrace.train(*run.words, *words)
    assert max(line["logprob_gap"] for line in steps) < 1e-5 < min(line["grad_norm"] for line in steps)
    assert "val/score" in first and "val/score" in steps[-1]


def write_image_rows(run, name, count):
    rows = []
    for n in range(count):  # with none, one or two images
        files = [run.folder / f"{name}-{n}-{k}.png" for k in range(n % 3)]
        for k, file in enumerate(files):
            file.write_bytes(vision.picture(10 * n + k))
        rows.append({"prompt": "say 1", "answer": 1, "images": [file.name for file in files]})
    (run.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(("family", "train_vision"), [("qwen3_5", False), ("gemma3", True)])
def test_a_run_with_images_changes_the_tower_only_if_asked(run, family, train_vision):
    folder = vision.save(run.folder / "source", family)
    write_image_rows(run, "train", 9)
    write_image_rows(run, "val", 3)
    words = [f"model.path={folder}", f"model.train_vision={train_vision}", run.validating, "algorithm.kl_coef=0.1"]
    _, *steps = tailrace.train(*run.words, *words, "max_staleness=0", "train.groups_per_step=3", "train.steps=3")
    assert max(line["logprob_gap"] for line in steps) < 1e-5
    assert steps[0]["kl"] < 1e-7 < steps[-1]["kl"]  # so the reference sees the same images
    before, after = (load_file(place / "model.safetensors") for place in (folder, run.dir / "model"))
    assert before.keys() == after.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert any("language_model" in key for key in changed)
    assert any("visual" in key or "vision" in key for key in changed) == train_vision
    with pytest.raises(tailrace.InputError, match=r"a different model\.train_vision"):
        tailrace.train(*run.words, *words, f"model.train_vision={not train_vision}", "train.steps=4")


@pytest.mark.parametrize(
    ("family", "word", "message"),
    [
        ("xlnet", "seed=0", r"\(xlnet\) cannot be run, because its logits differ by"),
        ("gpt2", "data.max_prompt_tokens=2000", "has only 1024 positions: lower data.max_prompt_tokens"),
        ("llama", "algorithm.routing_replay=true", "routing_replay cannot be used .* not a mixture of experts"),
        ("llama", "model.train_vision=true", "no effect, since the data has no images"),
        ("bert", "train.shards=2", "train.shards cannot divide model.path"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_a_worker_starts(run, tiny_model, family, word, message):
    with pytest.raises(tailrace.InputError, match=message):
        tailrace.train(*run.words, f"model.path={tiny_model(family)}", "train.workers=2", *SHORT, word)
    assert not run.dir.exists()
