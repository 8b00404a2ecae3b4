"""Real runs with tools and environments. Some words of the tiny model's vocabulary are whole tool calls."""

import random
import time
from pathlib import Path

import pytest

import tailrace
from tailrace.config import load_settings
from tailrace.group import Episode, Group, Prompt, Response
from tailrace.run.workers.scoring import Scoring
from tests import tiny
from tests.run.harness import untimed

CALLS = tuple(f'{n}<tool_call>{{"name":"look","arguments":{{}}}}</tool_call>' for n in range(3))


@pytest.fixture
def words(run, tiny_model):
    """Every fourth token or so ends a turn."""
    model = tiny_model("llama", 0, CALLS, eos_token_id=(2, *range(53, 64)))
    return [*run.words, f"model.path={model}", "rollout.max_response_tokens=40"]


def responses(run, step):
    return [response for group in run.lines(f"samples/step-{step:06d}") for response in group["answers"]]


def test_a_model_learns_to_call_a_tool_whose_output_is_outside_the_loss(run, words):
    def look() -> str:
        return "red blue red </s> blue"

    def reward(extra_info):
        return len(extra_info["turns"]) - 1

    more = [
        "rollout.group_size=32",
        "max_staleness=0",
        "train.steps=12",
        "train.lr=1e-2",
        "tools.max_turns=2",
        run.validating,
    ]
    sampled = {"temperature": 1, "group_size": 16}
    first, *lines = tailrace.train(*words, *more, tools=[look], reward=reward, eval=sampled)
    assert lines[-1]["val/score"] > first["val/score"] + 0.25
    assert lines[0]["logprob_gap"] < 1e-5 and lines[-1]["turns/mean"] == pytest.approx(1 + lines[-1]["reward/mean"])
    assert lines[-1]["response_tokens"] == sum(n for response in responses(run, 12) for _, n in response["versions"])
    called = [response for response in responses(run, 12) if len(response["episode"]["turns"]) == 2]
    assert all(response["tokens"] >= 6 + sum(n for _, n in response["versions"]) for response in called)
    assert all("red blue red" in response["text"] for response in called)


def test_episodes_wait_side_by_side_and_an_error_becomes_an_observation(run, words, caplog):
    """No call returns before six are under way, in an engine that runs two responses at once and holds few more."""

    def look() -> str:
        Path(gates, str(time.monotonic_ns())).touch()
        while len(list(gates.iterdir())) < 6:
            time.sleep(0.01)
        raise LookupError("blue blue blue")

    (gates := run.folder / "gates").mkdir()
    limits = ["rollout.max_running=2", "rollout.kv_tokens=100", "data.max_prompt_tokens=50", "tools.timeout_s=60"]
    (line,) = tailrace.train(*words, *limits, "rollout.group_size=64", "train.steps=1", tools=[look])
    assert line["tools/timeouts"] == 0 and line["tools/errors"] == line["tools/calls"] >= 6
    assert line["logprob_gap"] < 1e-5
    assert any("blue blue blue" in response["text"] for response in responses(run, 1))
    assert "a call of a tool failed, and the model was told so (not shown again): LookupError" in caplog.text


def test_a_tool_that_never_returns_does_not_stop_the_run(run, words):
    def look() -> str:
        time.sleep(600)

    (line,) = tailrace.train(*words, "rollout.group_size=32", "train.steps=1", "tools.timeout_s=0.3", tools=[look])
    assert line["tools/timeouts"] == line["tools/calls"] > 0 and line["turns/mean"] > 1


class Guess:
    """Its first observation is not the same for a whole group, and its replies take any time."""

    def reset(self, seed, extra_info):
        self.secret, self.turns, self.broken = str(seed % 10), 0, extra_info["index"] == 3
        return f"a b {self.secret} " + "c " * 600

    def step(self, action):
        time.sleep(random.SystemRandom().random() / 100)
        self.turns += 1
        return "no", len(action) / 100 / (not self.broken), self.turns == 3


def test_an_environment_gives_the_rewards_and_a_synchronous_run_still_repeats(run, words, caplog):
    histories = []
    for name in "ab":
        run.dir = run.folder / name
        more = ["max_staleness=0", "train.epochs=1", "tools.max_output_tokens=6", "rollout.max_response_tokens=200"]
        lines = tailrace.train(*words, *more, run_dir=run.dir, reward={"function": None}, tools={"environment": Guess})
        histories.append(untimed(lines))
    assert histories[0] == histories[1]
    assert {(line["turns/mean"], line["logprob_gap"] < 1e-5) for line in lines} == {(3, True)}
    for response in responses(run, 1):
        assert response["reward"] == pytest.approx(sum(map(len, response["episode"]["turns"])) / 100)
    assert [entry["row"] for entry in run.lines("ledger") if entry["outcome"] != "trained"] == [3]
    assert sum(line["reward/errors"] for line in lines) == 4
    assert "tools.environment failed" in caplog.text and "ZeroDivisionError" in caplog.text


def test_each_response_may_have_a_first_observation_of_its_own(run, words):
    class Dice:
        def reset(self):
            self.face = random.SystemRandom().choice(["red", "blue", "red yes"])
            return f"a b {self.face}"

        def step(self, action):
            return None, len(self.face), True

    more = ["rollout.group_size=32", "train.steps=1"]
    (line,) = tailrace.train(*words, *more, reward={"function": None}, tools={"environment": Dice})
    assert line["logprob_gap"] < 1e-5
    faces = {3: "red", 4: "blue", 7: "red yes"}
    finished = [response for response in responses(run, 1) if not response["truncated"]]
    assert {response["reward"] for response in finished} == set(faces)
    assert all(response["text"].startswith(faces[response["reward"]]) for response in finished)


def test_tools_beside_an_environment_some_of_whose_resets_fail(run, words):
    """The other responses of the group still share the long observation as their prompt."""
    resets = []

    class Flaky:
        def reset(self):
            resets.append(self)
            if resets.index(self) % 8 == 0:
                raise OSError("busy")
            return "a " * 100

        def step(self, action):
            return None, 1 + ("tool_call" in action), True

    def look() -> str:
        return "7"

    tools = {"functions": [look], "environment": Flaky, "max_turns": 2}
    (line,) = tailrace.train(*words, "rollout.group_size=32", "train.steps=1", reward={"function": None}, tools=tools)
    assert line["reward/errors"] == 8 and line["tools/calls"] > 0
    assert {response["reward"] for response in responses(run, 1)} == {None, 0, 1}


def test_a_base_model_stops_at_its_templates_end_of_turn_and_the_reward_reads_its_special_tags(run, tmp_path):
    """The model's 64 tokens are the six special ones and the first 58 bytes."""
    model = tiny.save(tmp_path / "base", eos_token_id=0, pad_token_id=3)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = None
    (model / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(model)
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "1+1", "answer": 2}\n')
    template = "{% for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}<|im_start|>"

    def reward(solution_str):
        return solution_str.count("<think>")

    more = [f"model.path={model}", "rollout.group_size=32", "rollout.max_response_tokens=60", "train.steps=1"]
    data = {"train": str(prompts), "template_options": {"chat_template": template}}
    tailrace.train(*run.words, *more, data=data, reward=reward)
    assert any(response["reward"] for response in responses(run, 1))
    assert all(response["reward"] == response["text"].count("<think>") for response in responses(run, 1))
    assert not any("<|im_end|>" in response["text"] for response in responses(run, 1))


def test_stop_strings_end_responses_in_training_and_in_validation(run):
    def reward(solution_str):
        return len(solution_str)

    more = ["rollout.group_size=32", "rollout.max_response_tokens=30", "train.steps=1", run.validating]
    lines = tailrace.train(*run.words, *more, "rollout.stop=[lu, ye]", reward=reward, eval={"temperature": 1})
    assert lines[-1]["logprob_gap"] < 1e-5
    validated = [response for group in run.lines("samples/val-000000") for response in group["answers"]]
    for found in (responses(run, 1), validated):
        assert any(response["text"].endswith(("blu", "ye")) for response in found)
        for response in found:
            assert "blue" not in response["text"] and "yes" not in response["text"]
            assert response["reward"] == len(response["text"])
            assert not (response["truncated"] and response["text"].endswith(("blu", "ye")))


def test_a_built_in_scorer_reads_only_what_the_model_said_last():
    settings, episode = load_settings("tools=a.py:f"), Episode(["<tool_call>", "I do not know."])
    response = Response(text="<tool_call> 7 I do not know.", episode=episode)
    with Scoring(settings) as scoring:
        assert scoring.submit(Group(Prompt(0, [], ground_truth="7"), [response]))[0].result(120).value == 0
