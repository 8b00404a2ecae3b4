"""Whole runs with a judge, a reward model and a function in TRL's form."""

import itertools
import threading

import pytest

import tailrace
from tests import tiny
from tests.judge import MockJudge, by_grade, grade

pytestmark = pytest.mark.slow


def responses(run, name):
    return [(sample["prompt"], each) for sample in run.lines(f"samples/{name}") for each in sample["answers"]]


def test_no_score_is_lost_to_a_judge_that_takes_16_calls_at_once_and_says_429_at_random(run, tmp_path):
    def length(completions, completion_ids, answer):
        assert all(isinstance(text, str) for text in completions)
        return [len(ids) + 10 * truth for ids, truth in zip(completion_ids, answer, strict=True)]

    calls, crowded = itertools.count(), threading.Event()

    def reply(shown):
        """After as many calls as a validation has, it waits until more are under way than one worker's share."""
        if mock.peak > 8 or (next(calls) >= 8 and not crowded.wait(20)):
            crowded.set()
        return by_grade(shown)

    tiny.save_classifier(classifier := tmp_path / "classifier")
    run.write_prompts("val", range(100, 108))
    reward = {"function": [length], "weights": [0.01], "model": classifier, "model_weight": 0.5}
    words = [*run.words, run.validating, "train.steps=3", "train.groups_per_step=8", "rollout.group_size=8"]
    with MockJudge(reply, at_once=16, busy=0.2, delay_s=0.2) as mock:
        lines = tailrace.train(*words, reward=reward | {"judge": mock.settings(), "max_concurrent": 16, "replicas": 2})
    assert 8 < mock.peak <= 16
    assert mock.turned_away > 20
    files = sorted(file.stem for file in (run.dir / "samples").glob("*.jsonl"))
    found = [each for name in files for each in responses(run, name)]
    assert len(found) == 208
    chats = [[{"role": "user", "content": p}, {"role": "assistant", "content": each["text"]}] for p, each in found]
    for (prompt, each), by_model in zip(found, tiny.reference_scores(classifier, chats), strict=True):
        by_function = each["tokens"] + 10 * int(prompt[-1])
        assert each["reward"] == pytest.approx(0.01 * by_function + by_model / 2 + grade(each["text"]) / 10, abs=1e-4)
        assert each["notes"] == {"judge/reason": "<b>by grade</b>"}
    assert {f"{kind}/{part}" for kind in ("reward", "val") for part in ("length", "model", "judge")} <= lines[-1].keys()


def test_a_judge_that_goes_down_saves_the_run_and_stops_it(run):
    def reply(shown):
        return (502, {}, "no upstream") if len(run.steps()) >= 2 else by_grade(shown)

    with MockJudge(reply, delay_s=0.05) as mock:
        reward = {"function": None, "judge": mock.settings(mode="rank", patience_s=0.5)}
        with pytest.raises(tailrace.RunError, match=r"reward\.judge at .* is down.*HTTP 502 'no upstream'"):
            tailrace.train(*run.words, "train.steps=100", reward=reward)
    assert run.saved_steps() == [len(run.steps())]
    assert {line["reward/judge"] for line in run.steps()} == {0.5}
    assert all(line["reward/std"] and not line["reward/errors"] for line in run.steps())
