"""The run directory tells the truth about how its weights were made."""

import json
import shutil
import stat
from pathlib import Path

import pytest

import tailrace
from tailrace import InputError
from tailrace.config import load_settings
from tailrace.report.summary import summarise
from tailrace.rundir.directory import RunDirectory
from tailrace.rundir.resuming import Experiment, check_changes, find_changes


def changes(before, after, fingerprints=({}, {})):
    sides = (Experiment(load_settings(*words), own) for words, own in zip((before, after), fingerprints, strict=True))
    return find_changes(*sides, first_step=6)


def check(*words, steps_left=True):
    check_changes(
        changes(["train.steps=10"], ["train.steps=10", *words]),
        load_settings(*words),
        Path("r"),
        5,
        steps_left=steps_left,
    )


def snapshot(folder):
    files = [file for file in folder.rglob("*") if file.is_file() and file.name != ".lock"]
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


@pytest.mark.parametrize(
    "word",
    [
        "data.prompt_key=question",
        "data.answer_key=solution",
        "data.max_prompt_tokens=5",
        "data.system_prompt=Be brief.",
        "data.template_options.enable_thinking=false",
        "distill.response_key=completion",
    ],
)
def test_a_setting_that_changes_the_data_is_refused_even_in_a_named_run_dir(word):
    with pytest.raises(InputError, match="changes the data that it trains on") as refusal:
        check(word, "run_dir=r")
    assert ".".join(word.partition("=")[0].split(".")[:2]) in str(refusal.value)


def test_another_experiment_goes_on_from_a_checkpoint_only_if_run_dir_says_so():
    with pytest.raises(InputError, match=r"train\.lr \(1e-6 to 0\.01\).*say run_dir=runs/default"):
        check("train.lr=0.01")
    check("train.lr=0.01", "run_dir=runs/default")
    check("train.steps=20", "rollout.workers=4", "log.tensorboard=true")


def test_with_no_step_left_only_what_cannot_mislead_may_differ():
    check("rollout.workers=4", steps_left=False)
    check("train.steps=5", steps_left=False)  # ends the run where it is
    for word in ("train.steps=3", "data.val=other.csv", "algorithm=dapo"):
        with pytest.raises(InputError, match="no step left to take after step 5"):
            check(word, "run_dir=r", steps_left=False)


def test_dropping_a_setting_that_never_had_an_effect_is_no_change():
    assert changes(["tools.max_turns=3"], []) == []


def test_files_are_known_by_their_content_and_secrets_are_not_shown():
    old, moved = ["reward=a.py:f", "data.val=a.csv"], ["reward=b/a.py:f", "data.val=b/a.csv"]
    same = {"reward.function": "1", "data.val": "1"}
    assert changes(old, moved, (same, same)) == []
    assert [each.setting for each in changes(old, [*old, "reward=a.py:g"], (same, same))] == ["reward.function"]
    (edited,) = changes(old, old, (same, same | {"data.val": "2"}))
    assert str(edited) == 'data.val (the content of ["a.csv"])'
    (rotated,) = changes(["reward.kwargs.api_key=sk-first"], ["reward.kwargs.api_key=sk-second"])
    assert "sk-" not in repr(rotated)


def test_a_finished_run_is_rerun_refused_extended_and_protected(run, capsys):
    words = [*run.words, run.validating, "train.steps=2"]
    lines = tailrace.train(*words)
    (run.dir / "model/README.md").write_text("mine")
    before = snapshot(run.dir)
    assert tailrace.train(*words) == lines
    with pytest.raises(InputError, match=r"nothing would be trained.*reward\.function.*algorithm\.name.*train\.lr"):
        tailrace.train(*words, run.reward("paced"), "algorithm=rloo", "train.lr=0.5")
    with pytest.raises(InputError, match=r"model\.path is .*would overwrite"):
        tailrace.train(*words, model=run.dir / "model")
    assert snapshot(run.dir) == before

    (run.dir / "config.yaml").write_text(edited := (run.dir / "config.yaml").read_text() + "# mine\n")
    with pytest.raises(tailrace.RunError, match="no such key"):  # takes no step, so its settings never count
        tailrace.train(*words, "train.steps=3", run.reward("broken"))
    assert (run.dir / "config.yaml").read_text() == edited

    with (run.dir / "timeline.jsonl").open("a") as file:
        file.write("not a line of it\n")
    with (run.folder / "rewards.py").open("a") as file:
        file.write("EDITED = True\n")
    capsys.readouterr()
    tailrace.train(*words, "train.steps=3", "train.lr=0.002")
    said = "Changed from step 3 on: reward.function (the content of"
    assert said in capsys.readouterr().out
    recorded = [(line["step"], line["setting"]) for line in run.lines("changes")]
    assert recorded == [(3, "reward.function"), (3, "train.steps"), (3, "train.lr")]
    assert any(said in finding.text for finding in summarise("run", RunDirectory(run.dir)).findings)
    settings = [load_settings(run.dir / name) for name in ("checkpoints/step-000002/config.yaml", "config.yaml")]
    assert [each.train.lr for each in settings] == [0.001, 0.002]
    assert (run.exported_step(), (run.dir / "model/README.md").read_text()) == (3, "mine")
    assert not list(run.dir.glob("checkpoints/unvalidated-*"))

    for removed in ("checkpoints", "model"):
        shutil.rmtree(run.dir / removed)
        before = snapshot(run.dir)
        with pytest.raises(InputError, match="holds the results of a run, and no checkpoint"):
            tailrace.train(*words)
        assert snapshot(run.dir) == before


def test_a_secret_is_only_in_files_that_others_cannot_read(run, capsys):
    secret, checkpoint = "sk-4f9Qz81LmXc7", run.dir / "checkpoints/step-000002"

    def reward(solution_str, api_key):
        if checkpoint.exists():
            raise PermissionError(f"{api_key} has expired")
        return len(solution_str)

    settings = {"function": reward, "kwargs": {"api_key": secret}}
    with pytest.raises(tailrace.RunError, match=r"<reward\.kwargs\.api_key> has expired") as failure:
        tailrace.train(
            *run.words, "train.steps=1000", "train.checkpoint_every=2", "rollout.group_size=32", reward=settings
        )
    holders = [file for file, (_, content) in snapshot(run.dir).items() if secret.encode() in content]
    assert {(file.name, stat.S_IMODE(file.stat().st_mode)) for file in holders} == {("config.yaml", 0o600)}
    assert secret not in str(failure.value) + "".join(capsys.readouterr())
    assert json.loads((run.dir / "settings.json").read_text())["train"]["steps"] == 1000
