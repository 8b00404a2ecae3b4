import json
import time
import zlib
from collections import Counter

import msgspec
import pytest
import torch

import tailrace
from tailrace.config import load_settings
from tailrace.group import Prompt, Response
from tailrace.run.rows import Job, Row
from tailrace.run.workers import trainer
from tests import tiny
from tests.run.harness import untimed


def test_a_tiny_model_learns_to_repeat_a_word(run, capsys):
    """From Python, with a closure as the reward. The right word depends on the prompt, so no fixed response will do."""
    words = ["yes", "no", "red", "blue"]
    (data := run.folder / "words.csv").write_text("prompt,answer\n" + "".join(f"say {w},{w}\n" for w in words))
    settings = {
        "data": {"train": data, "val": data},
        "reward": lambda solution_str, ground_truth: (
            solution_str.split()[:1] == [ground_truth] and ground_truth in words
        ),
        # With small groups and no bonus, a run may stop trying some word before it is learnt, and never find it again.
        "rollout": {"group_size": 128, "max_response_tokens": 2},
        "algorithm": {"entropy_coef": 0.04},
    }
    metrics = tailrace.train(
        *run.words, train={"steps": 50, "groups_per_step": 4, "lr": 3e-3, "eval_every": 20}, **settings
    )

    assert metrics == run.lines("metrics")
    scores = {line["step"]: line["val/score"] for line in metrics if "val/score" in line}
    assert (list(scores), scores[0], scores[50]) == ([0, 20, 40, 50], 0, 1)
    assert metrics[1]["reward/mean"] < 0.1 < 0.8 < metrics[-1]["reward/mean"]
    assert max(line["staleness/max"] for line in metrics[1:]) == 1
    printed = capsys.readouterr().out
    assert "step 50/50  reward" in printed and "reward hacking" not in printed and "one text" not in printed

    exported = tiny.reference(run.dir / "model")
    assert [exported(torch.tensor([[1, 3, token]])).logits[0, -1].argmax() for token in range(4, 8)] == [4, 5, 6, 7]
    assert tailrace.evaluate(*run.words, model=run.dir / "model", **settings)["val/score"] == 1
    assert load_settings(run.dir / "config.yaml").train.lr == 3e-3
    assert json.loads((run.dir / "workers.json").read_text()) == []


def test_a_synchronous_run_repeats_exactly_and_keeps_its_steps_full(run):
    words = [run.validating, run.reward("odd_rows_have_no_signal"), "algorithm.filter_groups=true", "max_staleness=0"]
    histories = []
    for name in ("a", "b"):
        run.dir = run.folder / name
        run.train(*words, "train.steps=6", "train.eval_every=2", f"run_dir={run.dir}")
        metrics = untimed(run.lines("metrics"))
        samples = {file.name: file.read_text() for file in (run.dir / "samples").iterdir()}
        histories.append((metrics, run.lines("ledger"), samples, (run.dir / "model/model.safetensors").read_bytes()))
    assert histories[0] == histories[1]
    assert [(line["groups/trained"], line["staleness/max"]) for line in run.steps()] == [(2, 0)] * 6
    assert max(line["logprob_gap"] for line in run.steps()) < 1e-5
    assert {(entry["row"] % 2, entry["outcome"]) for entry in run.lines("ledger")} == {(0, "trained"), (1, "filtered")}


def test_a_very_slow_group_holds_training_at_its_deadline_and_validation_holds_nothing(run):
    slow_group, slow_validation = run.hold(0), run.hold("val")
    words = [
        run.validating,
        run.reward("gated"),
        "data.shuffle=false",
        "train.eval_every=4",
        "train.lr_schedule=linear",
    ]
    process = run.start(*words, "train.steps=4")
    run.until(run.steps)
    time.sleep(2)
    assert len(run.steps()) == 1
    slow_group.unlink()
    run.until(lambda: len(run.steps()) == 4)
    assert not any("val/score" in line for line in run.lines("metrics"))
    with pytest.raises(tailrace.InputError, match="is in use by a run that is still going"):
        tailrace.train(*run.words)
    slow_validation.unlink()
    run.end(process, 0)

    ledger = run.lines("ledger")
    assert [(entry["step"], entry["min_version"]) for entry in ledger if entry["row"] == 0] == [(2, 0)]
    assert all(entry["step"] - 1 - entry["min_version"] <= 1 for entry in ledger)
    assert [line["step"] for line in run.lines("metrics") if "val/score" in line] == [0, 4]
    assert [line["lr"] for line in run.steps()] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_a_slow_group_can_be_dropped_instead(run):
    slow_group = run.hold(0)
    process = run.start(run.reward("gated"), "data.shuffle=false", "train.slow_groups=drop", "train.epochs=1")
    run.until(lambda: len(run.steps()) >= 3)
    slow_group.unlink()
    run.end(process, 0)
    outcomes = {entry["row"]: entry["outcome"] for entry in run.lines("ledger")}
    assert (sorted(outcomes), outcomes[0]) == (list(range(12)), "stale")
    assert max(line["staleness/max"] for line in run.steps()) <= 1


def test_the_trainer_checks_staleness_again():
    fields = {"job": Job(1, "", 3, Prompt(7, [1])), "scores": [Response(versions=[(3, 1), (4, 1)], reward=1.0)]}
    row = Row(None, {name: msgspec.json.encode(value) for name, value in fields.items()})
    with pytest.raises(tailrace.RunError, match="row 7 has tokens of version 3"):
        trainer._group(row, 6, load_settings())


def test_weights_reach_unfinished_responses_on_two_workers(run):
    """Responses of very different lengths: steps are taken on short ones while the long ones are under way."""
    run.write_prompts("train", [5] * 25)
    words = ["rollout.workers=2", "rollout.max_response_tokens=300", "max_staleness=3", "train.publish_every=2"]
    run.train(*words, "train.epochs=1")
    ledger = run.lines("ledger")
    assert sorted(entry["row"] for entry in ledger) == list(range(25))
    assert Counter(entry["step"] for entry in ledger) == dict.fromkeys(range(1, 13), 2) | {13: 1}
    assert all(entry["step"] - 1 - entry["min_version"] <= 3 for entry in ledger)
    responses = [
        a for step in range(1, 14) for group in run.lines(f"samples/step-{step:06d}") for a in group["answers"]
    ]
    assert {version % 2 for response in responses for version, _ in response["versions"]} == {0}
    assert any(len(response["versions"]) > 1 for response in responses)
    long_texts = [response["text"] for response in responses if response["tokens"] > 8]
    assert len(set(long_texts)) == len(long_texts) > 25


def test_missing_scores_and_overlong_prompts_are_counted(run, capsys):
    def reward(solution_str, extra_info):
        if extra_info["index"] == 1 and zlib.crc32(solution_str.encode()) % 2:
            time.sleep(60)
        return None if extra_info["index"] == 2 else 1 + zlib.crc32(solution_str.encode()) / 2**32

    with (run.folder / "train.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "say " * 40, "index": 12}) + "\n")
    words = [
        "data.max_prompt_tokens=10",
        "reward.timeout_s=1",
        "train.epochs=1",
        "rollout.group_size=8",
        "train.log_groups=0",
    ]
    metrics = tailrace.train(*run.words, *words, reward=reward)
    assert 0 < sum(line["reward/timeouts"] for line in metrics) < 8
    assert min(line["reward/mean"] for line in metrics) > 1
    assert metrics[-1]["prompts/overlong"] == 1
    outcomes = {entry["row"]: entry["outcome"] for entry in run.lines("ledger")}
    assert outcomes == dict.fromkeys(range(12), "trained") | {2: "failed"}
    assert "warning: skipping prompts of more than data.max_prompt_tokens" in capsys.readouterr().out
    assert not list((run.dir / "samples").iterdir())
