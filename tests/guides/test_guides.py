"""Each guide's commands, read from its page and run by bash in an empty folder, on tiny models for one step.

`make test-installed` runs the same with Tailrace installed from a wheel and from a git URL.
"""

import json
import shutil
import tempfile

import pytest
from safetensors.torch import load_file, save_file

from tests import tiny, vision
from tests.guides.guide import GUIDES
from tests.rollout.agents import save_talker

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_parrot(folder, text):
    """A model that says `text`, which is one token, whatever it is asked, and then stops."""
    tiny.save(folder, more_words=[text], tie_word_embeddings=False)
    weights, word = load_file(folder / "model.safetensors"), len(tiny.WORDS)
    for tensor in weights.values():
        tensor.fill_(float(tensor.ndim == 1))  # the layers then add nothing, so each token alone decides the next
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embeddings[:word, 0] = embeddings[word, 1] = 1
    head[word, 0] = head[tiny.EOS, 1] = 10
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def last_step(run_dir):
    line = lines(run_dir / "metrics.jsonl")[-1]
    assert (line["step"], line["groups/trained"]) == (1, 4)
    assert not line.get("reward/errors") and not line.get("val/missing")
    return line


@pytest.fixture
def without_the_hub(tmp_path):
    """What to replace in a guide, so that it reads a file with GSM8K's columns and computes on the CPU."""
    rows = [{"question": f"say {n}", "answer": f"It is {n}.\n#### {n}"} for n in range(8)]
    (file := tmp_path / "gsm8k.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {f"hf://openai/gsm8k/main/{split}": file.name for split in ("train", "test")} | {"cuda": "cpu"}


def test_every_guide_has_a_test():
    assert all(f"test_{page.stem.replace('-', '_')}" in globals() for page in GUIDES.glob("*.md"))


def test_maths(follow, tmp_path):
    model = save_parrot(tmp_path / "parrot", "She has 27 apples.")
    whole = {"tailrace train": "data.max_val_prompts=null"}  # so that some validation rows have that ground truth
    said = follow("maths", {SMOL: model}, replacing={"000030": "000001"}, adding=whole)
    right = [row["answer"] == 27 for row in lines(tmp_path / "val.jsonl")]
    assert last_step(tmp_path / "runs/maths")["val/score"] == pytest.approx(sum(right) / 60) and any(right)
    assert (tmp_path / "runs/maths/report.html").exists() and "Of 60 prompts" in said


def test_warm_start(follow, tiny_model, tmp_path):
    follow("warm-start", {"HuggingFaceTB/SmolLM2-135M": tiny_model()})
    fine_tuned = last_step(tmp_path / "runs/sft")
    assert fine_tuned["grad_norm"] > 0 and fine_tuned["val/score"] is not None
    assert "reward/mean" in last_step(tmp_path / "runs/rl")
    start = json.loads((tmp_path / "runs/rl/lineage.json").read_text())["model"]
    assert (start["given"], start["step"]) == ("runs/sft", 1)


def test_judge(follow, tiny_model, tmp_path):
    judge = save_parrot(tmp_path / "parrot", "Score: 7")
    follow("judge", {SMOL: tiny_model(), "Qwen/Qwen3-4B-Instruct-2507": judge}, serving="uvicorn")
    assert last_step(tmp_path / "runs/judge")["reward/judge"] == pytest.approx(0.7)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="the sandbox needs bubblewrap")
def test_code(follow, tmp_path):
    model = save_parrot(tmp_path / "parrot", "```python\ndef add(a, b):\n    return a + b\n```")
    patient = "rollout.group_size=2 max_staleness=0 sandbox.timeout_s=20"
    said = follow("code", {"HuggingFaceTB/SmolLM2-360M-Instruct": model}, adding={"tailrace train": patient})
    assert "right: 1.0\nwrong: 0.0" in said
    assert last_step(tmp_path / "runs/code")["reward/mean"] == 1 / 4


def test_agent(follow, tmp_path):
    model = save_talker(tmp_path / "talker")
    follow("agent", {SMOL: model}, adding={"tailrace train": "rollout.group_size=2"})
    line = last_step(tmp_path / "runs/agent")
    assert (line["agent/calls"], line["agent/forks"]) == (2, 0)


def test_images(follow, tmp_path):
    follow("images", {"HuggingFaceTB/SmolVLM-256M-Instruct": vision.save(tmp_path / "seeing")})
    assert last_step(tmp_path / "runs/images")["val/prompts"] == 4
    assert all(len(line["images"]) == 1 for line in lines(tmp_path / "runs/images/samples/step-000001.jsonl"))


def test_one_gpu(follow, tiny_model, without_the_hub, tmp_path):
    """In its CPU form: `cuda` is replaced by `cpu`, so this says nothing about a GPU."""
    models, patient = {"Qwen/Qwen3-1.7B": tiny_model("qwen3")}, {"tailrace doctor": "--timeout-s 200"}
    said = follow("one-gpu", models, replacing=without_the_hub, adding=patient)
    assert "All is well" in said and "KV tokens" in said
    assert last_step(tmp_path / "runs/gsm8k")["val/prompts"] == 4
    assert (tmp_path / "runs/gsm8k/adapter/adapter_config.json").exists()
    assert json.loads((tmp_path / "best-model/config.json").read_text())["dtype"] == "bfloat16"


def test_cluster(follow, tiny_model, without_the_hub, tmp_path, monkeypatch):
    """On a local Ray in a sealed network: both nodes are this machine, with CPUs, and each role has one worker."""
    local = without_the_hub | {"10.0.0.1": "127.0.0.1", "/shared/": f"{tmp_path}/"}
    small = {
        "ray start": "--node-ip-address=127.0.0.1 --num-cpus=1 --object-store-memory=100000000",
        "ray start --head": "--include-dashboard=false",
        "RAY_ADDRESS=": "train.workers=1 train.shards=1 rollout.workers=1 data.val=[]",
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # Ray's sockets need a short path
        monkeypatch.setenv("RAY_TMPDIR", short)
        follow("cluster", {"Qwen/Qwen3-8B-Base": tiny_model("qwen3")}, replacing=local, adding=small, serving="ray")
    assert last_step(tmp_path / "runs/gsm8k")["reward/mean"] is not None
    assert json.loads((tmp_path / "runs/gsm8k/settings.json").read_text())["launcher"] == "ray"
