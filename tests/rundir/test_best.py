import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.config import dump_settings, load_settings
from tailrace.run.messages import Validated
from tailrace.run.validation import Validation
from tailrace.rundir.best import best_metric, ranked_steps
from tailrace.rundir.checkpoints import Manifest
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.resuming import SettingChange


def test_the_order_of_steps():
    lines = [{"step": step, "val/score": v, "val/loss": v} for step, v in enumerate([0.5, 0.9, None, 0.9, 0.1, 0.2])]
    assert ranked_steps(lines, [], "val/score") == [1, 3, 0, 5, 4]
    assert ranked_steps(lines, [], "val/loss") == [4, 5, 0, 1, 3]
    changes = [SettingChange(2, "train.lr", 1, 2), SettingChange(4, "data.val", "a", "b")]
    assert ranked_steps(lines, changes, "val/score") == [5, 4, 1, 3, 0]
    assert ranked_steps(lines, [SettingChange(4, "reward.judge.base_url", "a", "b")], "val/score") == [1, 3, 0, 5, 4]
    assert best_metric(load_settings("reward=none", "distill=teacher")) == "val/kl"


@pytest.mark.parametrize("seed", range(8))
def test_the_best_weights_are_those_of_the_surviving_history(tmp_path, seed, monkeypatch):
    """Validations report late, and the run goes back to either of its checkpoints. The weights are their own score."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    rng, settings = random.Random(seed), load_settings("data.val=held_out", "train.keep_best=true")
    view, settings_yaml = SimpleNamespace(validation=lambda *_: None), dump_settings(settings)
    monkeypatch.setattr(RunDirectory, "_go_back_to_settings", lambda *_: None)
    with RunDirectory(str(tmp_path)) as directory:
        checkpoints, step = directory.checkpoints, 0
        validation = Validation(settings, [], directory, view)
        for _ in range(80):
            action = rng.random()
            if action < 0.4 and validation.has_room:
                directory.add_metrics({"step": (step := step + 1)})
                with checkpoints.keeping(step) as file:
                    save_file({"score": torch.tensor(rng.random() + step / 30, dtype=torch.float64)}, file)
                validation.begin(step)
            elif action < 0.75 and validation.pending:
                version = validation.pending[0]
                score = load_file(checkpoints.unvalidated(version))["score"].item() if version else 0.3
                validation.record(Validated(version, {"val/score": score}, []))
            elif action < 0.9 and step and step not in checkpoints.steps():
                manifest = Manifest(identity={}, step=step, unvalidated=list(validation.pending))
                with checkpoints.saving(manifest, settings_yaml, keep=2):
                    pass
                directory.keep_best(settings)
            elif action >= 0.9:
                if len(checkpoints.steps()) == 2 and rng.random() < 0.5:  # as if it were damaged
                    shutil.rmtree(checkpoints.folder(checkpoints.steps()[-1]))
                manifest = checkpoints.latest() or Manifest(identity={})
                directory.go_back_to(manifest)
                step, validation = manifest.step, Validation(settings, manifest.unvalidated, directory, view)
            scores = {line["step"]: line["val/score"] for line in directory.metrics() if "val/score" in line}
            kept = {kept: load_file(checkpoints.best(kept))["score"].item() for kept in checkpoints.best_steps()}
            assert kept.items() <= scores.items() and len(kept) <= 3
            assert max(scores, key=scores.get, default=0) in {0, *kept}


def test_a_supervised_run_that_validates_on_prompts_alone_goes_by_the_score():
    settings = load_settings("algorithm=sft", "reward=gsm8k")
    assert best_metric(settings, [{"step": 0, "val/score": 0.1}]) == "val/score"
    assert best_metric(settings, [{"step": 0, "val/score": 0.1, "val/loss": 2.0}]) == "val/loss"
