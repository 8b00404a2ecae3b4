"""The reasoning-gym recipe, which also has rows from Python, weights and metrics by source."""

import importlib
from collections import Counter
from pathlib import Path

import pytest

from tailrace import InputError
from tailrace.config import load_settings


@pytest.fixture
def recipe(monkeypatch):
    pytest.importorskip("reasoning_gym")  # It is in no extra, since one of its requirements has no wheel.
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "recipes")
    module = importlib.import_module("procedural")
    monkeypatch.setattr(module, "TRAINING", 5)
    monkeypatch.setattr(module, "HELD_OUT", 2)
    return module


def test_only_a_right_answer_in_its_tags_is_rewarded(recipe):
    data = recipe.data()
    assert not {row["prompt"] for rows in data["train"] for row in rows} & {row["prompt"] for row in data["val"]}
    for row in data["val"]:
        texts = [f"So <answer> {row['answer']} </answer>", row["answer"], f"<answer>0, {row['answer']}</answer>"]
        assert [recipe.reward(text, row["data_source"], row) for text in texts] == [1, 0, 0]


def test_it_trains_on_each_task_by_its_weight_through_a_resume(recipe, run, monkeypatch):
    words = [f"run_dir={run.dir}", f"model={run.model}", "device=cpu", "max_staleness=0", "train.groups_per_step=6"]
    words += ["rollout.group_size=2", "rollout.max_response_tokens=4"]
    recipe.main(*words, "train.steps=1")
    first, *steps = recipe.main(*words, "train.steps=3")
    assert (first["val/prompts"], len(steps)) == (8, 3)
    for line in steps:
        assert [line[f"groups/{task}/trained"] for task in recipe.TASKS] == [3, 1, 1, 1]
        assert (line["reward/chain_sum/mean"], line["reward/errors"]) == (0, 0)
    ledger = Counter((entry["row"], entry["epoch"]) for entry in run.lines("ledger"))
    assert list(ledger.values()) == [1] * 18
    assert sorted(row for row, epoch in ledger if row < 5 and epoch == 0) == [0, 1, 2, 3, 4]
    assert load_settings(run.dir / "config.yaml").data.train == ["<in memory: list of 5 rows>"] * 4

    with pytest.raises(InputError, match=r"different data\.weights"):
        recipe.main(*words, "train.steps=4", "data.weights=[1,1,1,1]")
    monkeypatch.setattr(recipe, "HELD_OUT", 3)  # which moves the seeds
    with pytest.raises(InputError, match=r"different data\.train"):
        recipe.main(*words, "train.steps=4")
