"""The code scorer in a run: its settings, its data, and the refusal where there is no sandbox."""

import json
import re
import select
import shutil
import socket
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

import tailrace
from tailrace import InputError, rewards
from tailrace.config import load_settings
from tailrace.config.conflicts import training_conflicts
from tailrace.config.settings import Settings
from tailrace.rewards.code_settings import sandbox_of
from tailrace.run.plan import Plan
from tailrace.run.prompts import open_prompts
from tailrace.run.reward_checks import check_sandbox
from tailrace.run.workers.scoring import open_scoring
from tailrace.system.values import unpack
from tailrace.usercode.sandbox import Sandbox, bubblewrap
from tests import tiny
from tests.usercode.test_sandbox import leaves_a_child, marked

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="the sandbox needs bubblewrap")

ADD = "def add(a, b): return a + b\nif __name__ == '__main__': print(add(*map(int, input().split())))"
MANUAL = re.search(r"```json\n(.*?)```", (Path(__file__).parents[2] / "docs/code.md").read_text(), re.DOTALL)[1]


def write(path, rows):
    path.write_text("".join(json.dumps({"prompt": "Add."} | row) + "\n" for row in rows))
    return str(path)


def prompts_of(path, *words):
    prompts = open_prompts(load_settings(f"data.train={path}", *words), path, tiny.byte_tokenizer(), (), training=True)
    return [prompts.get(row) for row in range(len(prompts))]


@pytest.fixture
def no_vision(monkeypatch):
    monkeypatch.setattr("tailrace.run.prompts.Vision", lambda *_: None)


def test_tests_are_found_in_columns_in_the_answer_and_in_verls_layout(tmp_path, no_vision):
    check = "def check(f):\n    assert f(two(), 3) == 5"
    rows = [
        *map(json.loads, MANUAL.splitlines()),
        {"test_list": ["assert add(n, 1) == 3"], "test_setup_code": "n = 2", "level": 1},
        {"prompt": "def two(): return 2\ndef add(a, b):\n    'Add.'", "test": check, "entry_point": "add"},
        {"answer": {"inputs": [[1, 2]], "outputs": [3]}, "fn_name": "add"},
        {"reward_model": {"ground_truth": json.dumps({"inputs": ["1 2"], "outputs": ["3"]})}},
        {"input_output": '{"inputs": [], "outputs": []}'},
    ]
    *prompts, blank = prompts_of(write(tmp_path / "rows.jsonl", rows), "reward.function=code")
    assert blank is None
    assert prompts[2].extra_info.get("level") == 1 and "test_list" not in prompts[2].extra_info
    assert [rewards.code(ADD, unpack(prompt.ground_truth)) for prompt in prompts] == [1] * 6


def test_only_the_rows_that_go_to_code_have_tests(tmp_path, no_vision):
    rows = [{"data_source": "taco", "answer": {"inputs": ["1"], "outputs": ["2"]}}, {"answer": 18.0}]
    assert [prompt.ground_truth for prompt in prompts_of(write(tmp_path / "a.jsonl", rows))] == [
        rows[0]["answer"],
        "18",
    ]
    with pytest.raises(InputError, match=r"line 2: the code scorer cannot use these tests: there is no assertion"):
        prompts_of(tmp_path / "a.jsonl", "reward.function=code")
    with pytest.raises(InputError, match="no column 'answer'"):
        prompts_of(write(tmp_path / "b.jsonl", [{"unit_tests": "assert f()"}]), "reward.function=code")


def test_the_settings_are_the_sandboxes_rules_and_must_have_an_effect():
    assert sandbox_of(Settings()) == Sandbox()
    words = ["data.train=a.jsonl", "model.path=m", "sandbox.memory_mb=256"]
    assert not training_conflicts(load_settings(*words, "reward.function=code"))
    assert "sandbox.memory_mb does nothing" in str(training_conflicts(load_settings(*words, "reward.function=gsm8k")))


def test_with_no_sandbox_a_run_and_a_node_refuse_unless_the_user_opts_out(monkeypatch, caplog):
    monkeypatch.setattr(bubblewrap, "find", bubblewrap.find.__wrapped__)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    assert not check_sandbox(Settings(), {"math"})
    with pytest.raises(InputError, match=r"bubblewrap.*sandbox\.isolation=none"):
        check_sandbox(Settings(), {"math", "apps"})
    with pytest.raises(InputError, match="cannot start on"):
        open_scoring(Plan(Settings(), Path(), scores_code=True), SimpleNamespace())
    assert check_sandbox(load_settings("sandbox.isolation=none"), {"apps"})
    assert "has your files" in caplog.text


@pytest.mark.slow
def test_a_run_goes_on_whatever_the_code_tries(run, tmp_path, monkeypatch):
    """A random model writes no code, so each row brings a program. Each is right if its attempt succeeds."""

    def of_the_row(ground_truth, extra_info):
        return rewards.code(f"{extra_info['attempt']}\n{ADD}", ground_truth)

    (planted := tmp_path / "planted").write_text("secret")
    monkeypatch.setenv("PLANTED", "secret")
    mark = uuid.uuid4().hex
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = {
            "nothing": "",
            "child": leaves_a_child(mark),
            "file": f"open('{planted}').read()",
            "variable": "import os; os.environ['PLANTED']",
            "write": f"open('{planted}', 'w')",
            "connect": f"import socket; socket.create_connection({server.getsockname()})",
            "memory": "b'x' * (160 << 20)",
            "time": "import time; time.sleep(60)",
        }
        tests = {"answer": "assert add(1, 2) == 3"}
        rows = [{"prompt": name, "data_source": "own", "attempt": text} | tests for name, text in attempts.items()]
        rows += [{"data_source": "mbpp", "test_list": ["assert add(1, 2) == 3"]}] * 2
        words = [f"data.train={write(tmp_path / 'code.jsonl', rows)}", "sandbox.memory_mb=128", "sandbox.timeout_s=5"]
        words += ["train.steps=2", "train.groups_per_step=5", "train.log_groups=5", "rollout.group_size=2"]
        reward = {"function": {"own": of_the_row, "mbpp": "code"}, "workers": 2}
        lines = tailrace.train(*run.words, *words, "max_staleness=0", reward=reward)
        assert select.select([server], [], [], 0)[0] == []
    samples = [sample for file in (run.dir / "samples").glob("*.jsonl") for sample in run.lines(f"samples/{file.stem}")]
    scores = {(sample["prompt"], each["reward"]) for sample in samples for each in sample["answers"]}
    assert scores == {(name, float(name in ("nothing", "child"))) for name in [*attempts, "Add."]}
    assert [(line["reward/errors"], line["reward/timeouts"]) for line in lines] == [(0, 0)] * 2
    assert planted.read_text() == "secret"
    assert not marked(mark)
