"""ReMax's greedy response: generated and scored with its group, reported apart, and never trained on."""

import json

import pytest
import torch

import tailrace
from tailrace.config import load_settings
from tailrace.group import Group, Prompt, Response
from tailrace.observe.metrics import step_metrics
from tailrace.run.pipeline import Pipeline
from tailrace.rundir.checkpoints import Manifest
from tests import tiny
from tests.run.harness import untimed
from tests.run.simulated import Prompts


def group(*rewards):
    """The last is the greedy response's, which is the longest."""
    responses = [Response(reward=reward, length=2, versions=[(0, 2)]) for reward in rewards]
    responses[-1].greedy, responses[-1].length = True, 9
    return Group(Prompt(0, [1]), responses)


def test_it_is_in_no_mean_of_the_others_but_can_give_a_group_its_signal():
    line = step_metrics(1, [group(0, 0, 1), group(1, 1, 1)])
    assert (line["reward/mean"], line["response_length/mean"], line["groups/no_signal"]) == (0.5, 2, 1)
    assert (line["greedy/reward"], line["greedy/length"]) == (1, 9)


@pytest.mark.parametrize(
    ("rewards", "trained"), [((1, None, 0), True), ((1, 0, None), False), ((None, None, 1), False)]
)
def test_a_group_needs_its_baseline_and_one_other_score(rewards, trained):
    settings = load_settings("algorithm=remax", "train.groups_per_step=1", "max_staleness=0")
    pipeline = Pipeline(settings, Prompts(4), Manifest(identity={}), None)
    pipeline.admit()
    (job,) = pipeline.unplaced()
    pipeline.place([job], [7])
    pipeline.judge(7, job.group, group(*rewards))
    assert bool(pipeline.take_step()) == trained


def test_a_run_has_the_greedy_response_as_its_baseline_and_repeats_exactly(run, tiny_model):
    (run.folder / "train.jsonl").write_text(json.dumps({"prompt": "say 1"}) + "\n")
    words = [*run.words, "algorithm=remax", "max_staleness=0", "train.groups_per_step=1", "train.steps=2"]
    words += ["rollout.top_p=0.9", "algorithm.correction=token_score_centering", "algorithm.kl_reward_coef=0.1"]
    lines = tailrace.train(*words)
    assert untimed(lines) == untimed(tailrace.train(*words, run_dir=run.folder / "again"))

    greedy = tailrace.evaluate(*run.words, f"data.val={run.folder / 'train.jsonl'}")
    ids = tiny.reference(tiny_model()).generate(torch.tensor([[1, 3, 9]]), max_new_tokens=8, do_sample=False)
    assert (lines[0]["greedy/reward"], lines[0]["greedy/length"]) == (greedy["val/score"], ids.shape[1] - 3)
    (sample,) = run.lines("samples/step-000001")
    assert len(sample["answers"]) == 4
    assert lines[0]["response_tokens"] == sum(response["tokens"] for response in sample["answers"])
    assert lines[0]["reward/mean"] == pytest.approx(sum(response["reward"] for response in sample["answers"]) / 4)
