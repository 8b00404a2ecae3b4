"""Have a release write the run directories that every later release must open.

    git worktree add ../release 2cff30a
    python tests/released/make.py ../release tests/released/0.1.0

The folder starts with only reward.py in it. Once a release's folder is committed, it never changes.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROWS = {"train": range(12), "val": range(100, 102)}
STOP_AFTER = 2
SETTINGS = [
    *("model.path=source", "model.dtype=float32", "device=cpu", "data.train=train.jsonl"),
    *("reward.function=reward.py:score", "reward.timeout_s=600", "rollout.group_size=4"),
    *("rollout.max_response_tokens=6", "train.groups_per_step=2", "train.lr=1e-2", "train.log_groups=1"),
    *("train.steps=6", "train.checkpoint_every=3", "train.keep_checkpoints=3"),
]
FINISHED = {
    "finished": ["data.val=val.jsonl"],
    "lora": ["lora=2"],
}
INTERRUPTED = {
    "interrupted": ["data.val=val.jsonl", "train.eval_every=1"],
    "sharded": ["train.workers=2", "train.shards=2"],
    "value_head": ["algorithm=ppo"],
}
MODEL = """
from tests import tiny
tiny.save("source", hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
"""


def lines(file):
    return [json.loads(line) for line in (file.read_text() if file.exists() else "").split("\n")[:-1]]


def start(name, words):
    return subprocess.Popen([sys.executable, "-m", "tailrace", "train", *SETTINGS, *words, f"run_dir={name}"])


def interrupt(name, words):
    process = start(name, words)
    while not any(line["step"] == STOP_AFTER for line in lines(Path(name, "metrics.jsonl"))):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130


def make_paths_relative(adapter):
    """peft records the absolute path of the source, which is this machine's. No checksum covers these files."""
    for file in [*adapter.glob("*.json"), *adapter.glob("*.md")]:
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


def main(release, folder):
    os.environ.update(PYTHONPATH=f"{release}/src:{release}", PYTHONDONTWRITEBYTECODE="1")
    os.chdir(folder)
    subprocess.run([sys.executable, "-c", MODEL], check=True)
    for name, indexes in ROWS.items():
        rows = [{"prompt": f"say {n % 10}", "answer": n % 10, "index": n} for n in indexes]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    for name, words in FINISHED.items():
        assert start(name, [*words, f"train.steps={STOP_AFTER}"]).wait() == 0
    make_paths_relative(Path("lora/adapter"))

    # Every run has the same order of prompts. With the later ones held, each stops with groups and validations open.
    early = {entry["row"] for entry in lines(Path("finished/ledger.jsonl")) if entry["outcome"] == "trained"}
    gates = [Path(f"hold-{index}") for indexes in ROWS.values() for index in indexes if index not in early]
    for gate in gates:
        gate.touch()
    for name, words in INTERRUPTED.items():
        interrupt(name, words)
    for gate in gates:
        gate.unlink()


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
