"""Whole runs of `algorithm=sft` and `algorithm=dpo`."""

import json

import pytest
import torch
import torch.nn.functional as F

import tailrace
from tailrace.errors import InputError
from tailrace.report.summary import summarise
from tailrace.rundir.directory import RunDirectory
from tests import tiny

SYSTEM = "a b c d e f g h i j"


def words_for(run, rows, held_out):
    for name, own in (("train", rows), ("val", held_out)):
        (run.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    return [*run.words[:5], run.validating, f"data.system_prompt={SYSTEM}", "train.groups_per_step=4", "train.lr=1e-2"]


def logprobs(model, prompt, response):
    ids = [[tiny.WORDS.index(word) for word in text.split()] for text in (f"<s> {SYSTEM} {prompt}", f"{response} </s>")]
    return tiny.reference_logprobs(model, *ids).detach()


def test_sft_trains_in_shards_skips_rows_resumes_and_validates_by_loss_and_reward(run, capsys):
    def row(n, response="yes"):
        return {"messages": [{"role": "user", "content": f"say {n}"}, {"role": "assistant", "content": response}]}

    rows = [*map(row, range(8)), row(0, ""), row(0, "no " * 9)]
    words = words_for(run, rows, [row(8) | {"answer": "yes"}, row(9, "yes yes") | {"answer": "yes"}])
    words += ["algorithm=sft", "rollout.max_response_tokens=8", "data.shuffle=false"]
    first, _, last = tailrace.train(*words, "train.workers=2", "train.shards=2")
    assert run.trained_rows() == list(range(8))  # one epoch
    assert (last["prompts/blank"], last["prompts/overlong"], last["response_tokens"]) == (1, 1, 8)
    assert last["val/score"] is None and not [key for key in last if key.startswith(("reward", "staleness", "clip"))]
    for line, folder in ((first, run.model), (last, run.dir / "model")):
        model = tiny.reference(folder)
        expected = -torch.cat([logprobs(model, "say 8", "yes"), logprobs(model, "say 9", "yes yes")]).mean()
        assert line["val/loss"] == pytest.approx(float(expected), abs=1e-4)
    said = capsys.readouterr().out
    assert "validation at step 2: loss" in said and "step 2/" in said and "reward" not in said.split("Starting")[1]

    (run.folder / "exact.py").write_text(
        "def exact(solution_str, ground_truth):\n  return solution_str == ground_truth"
    )
    *_, last = tailrace.train(*words, "train.epochs=6", f"reward.function={run.folder / 'exact.py'}:exact")
    assert (last["step"], last["val/score"]) == (12, 1.0) and last["val/loss"] < first["val/loss"]
    assert "val/loss" in summarise("run", RunDirectory(str(run.dir))).curves
    with pytest.raises(InputError, match=r"different rollout\.max_response_tokens"):
        tailrace.train(*words, "train.epochs=7", "rollout.max_response_tokens=16")


@pytest.mark.parametrize("lora", [0, 4])
def test_dpo_learns_a_preference_against_the_model_that_it_began_with(run, lora):
    rows = [{"prompt": f"say {n}", "chosen": "yes", "rejected": "no no"} for n in range(10)]
    words = [*words_for(run, rows[:8], rows[8:]), "algorithm=dpo", f"lora={lora}", "train.steps=4"]
    first, *steps = tailrace.train(*words)
    assert (first["val/loss"], first["val/accuracy"]) == (pytest.approx(0.693147), 0)
    assert steps[0]["loss"] == pytest.approx(0.693147, abs=1e-5) and steps[-1]["dpo/accuracy"] == pytest.approx(1)
    new, old = tiny.reference(run.dir / "model"), tiny.reference(run.model)
    gains = [
        [(logprobs(new, row["prompt"], row[key]) - logprobs(old, row["prompt"], row[key])).sum() for row in rows[8:]]
        for key in ("chosen", "rejected")
    ]
    margins = 0.1 * (torch.tensor(gains[0]) - torch.tensor(gains[1]))
    assert steps[-1]["val/loss"] == pytest.approx(float(F.softplus(-margins).mean()), abs=1e-4)
    assert steps[-1]["val/accuracy"] == 1
