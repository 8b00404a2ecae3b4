import json
import re
import signal

import pytest
from typer.testing import CliRunner

from tailrace.cli import app
from tailrace.config import Reader, describe
from tailrace.config.settings import Settings
from tailrace.device import choose_device
from tailrace.queue.settings import Settings as QueueSettings

ABSENT = "cuda" if choose_device("auto").type == "npu" else "npu"


@pytest.fixture
def tailrace(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.jsonl").write_text('{"prompt": "say 1", "answer": 1}\n{"prompt": "say 2", "answer": 2}\n')
    (tmp_path / "broken.jsonl").write_text('{"prompt": "say 1", "answer": 1}\n{"prompt": \n')
    (tmp_path / "other.csv").write_text("question,answer\nsay 1,1\n")
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt/config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "reward.py").write_text("def compute_score(solution_str):\n    return 0.25\n")
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda command, *words: CliRunner().invoke(app, [command, f"model.path={tiny_model()}", *words])
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["train.step=3"], ["train.step ", "train.steps"]),
        (["data.train=null"], ["data.train is not set"]),
        (["data.train=nowhere.jsonl"], ["nowhere.jsonl"]),
        (["data.val=broken.jsonl"], ["broken.jsonl", "line 2"]),
        (["data.train=other.csv"], ["other.csv", "question", "data.prompt_key"]),
        (["data.max_prompt_tokens=2"], ["data.max_prompt_tokens"]),
        (["reward.function=nowhere.py:f"], ["reward.function", "nowhere.py"]),
        (["reward.function=reward.py:f"], ["reward.function", "reward.py"]),
        (["model.path=gpt"], ["model.path", "gpt2"]),
        (["rollout.kv_tokens=1278"], ["rollout.kv_tokens", "needs 1279"]),
        ([f"device={ABSENT}"], [f"device is {ABSENT}"]),
        (["rollout.group_size=1"], ["rollout.group_size", "algorithm.name"]),
        (["train.publish_every=3"], ["train.publish_every", "max_staleness"]),
        (["train.steps=null"], ["train.steps and train.epochs"]),
        (["run_dir=runtime_resources/working_dir_files/_ray_pkg_1/runs"], ["run_dir", "Ray deletes"]),
        (["run_dir=good.jsonl/run"], ["run_dir", "good.jsonl"]),
        (["\x1b[2J=1"], ["\\x1b[2J is not a setting"]),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(tailrace, tmp_path, monkeypatch, words, named):
    monkeypatch.setattr("tailrace.run.fleet.local.LocalLauncher.start", None)
    result = tailrace("train", "data.train=good.jsonl", *words)
    assert result.exit_code == 2, result.output
    assert [name for name in named if name not in result.stderr] == []
    assert "Traceback" not in result.output
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_eval_prints_the_metrics(tailrace):
    assert "data.val is not set" in tailrace("eval").stderr
    data = ["data.val=[good.jsonl, other.csv]", "data.prompt_key=[prompt, question]", "data.max_val_prompts=2"]
    result = tailrace("eval", *data, "reward.function=reward.py", "rollout.max_response_tokens=3")
    metrics = json.loads(result.stdout)
    assert (result.exit_code, metrics["val/score"], metrics["val/prompts"]) == (0, 0.25, 2)


@pytest.mark.parametrize(
    ("command", "model"), [("train", Settings), ("eval", Settings), ("queue serve", QueueSettings)]
)
def test_help_lists_every_setting_with_a_default_that_can_be_typed(command, model):
    listing = CliRunner().invoke(app, [*command.split(), "--help"]).stdout.partition("with their defaults:")[2]
    shown = re.findall(r"^  (\S+?)=(.*?)(?:  |$)", listing, re.MULTILINE)
    assert [key for key, _ in shown] == [key for key, _ in describe(model)]
    assert Reader(model).load({key: json.loads(default) for key, default in shown}) == model()
