"""What the report says of a run as a whole: its status, its headline numbers and its curves."""

import os
import random
import shutil
import time
from pathlib import Path

import msgspec
import pytest

from tailrace.config import load_settings
from tailrace.report.curves import MOST_POINTS, curves
from tailrace.report.headlines import training_headlines, validation_headlines
from tailrace.report.summary import summarise
from tailrace.rundir.control import ScaleReply, Snapshot
from tailrace.rundir.directory import FORMAT, About, Ending, RunDirectory
from tailrace.rundir.resuming import SettingChange
from tests.report import logs

RELEASED = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture
def stored(tmp_path):
    run = logs.write(tmp_path, [logs.line(step) for step in range(1, 13)])
    run.describe(About(FORMAT, last_step=20))
    return run


def status(run):
    summary = summarise("run", run)
    return summary.state, summary.status


def texts(headlines):
    return {headline.label: headline.text for headline in headlines}


def test_a_run_that_was_stopped_says_how_far_it_came(stored):
    stored.note_ending(Ending("stopped"))
    assert status(stored) == ("stopped", "stopped at step 12 of 20")


def test_a_run_has_finished_even_if_its_epochs_ended_sooner_or_its_loggers_then_failed(stored):
    stored.note_ending(Ending("finished"))
    stored.note_ending(Ending("failed", "the upload timed out"))
    assert status(stored) == ("finished", "finished")


def test_a_failed_run_has_its_cause_in_a_line_and_in_full(stored):
    cause = "the reward function failed:\nTraceback\nKeyError: 'x'"
    stored.note_ending(Ending("failed", cause))
    assert status(stored) == ("failed", "failed at step 12 of 20: the reward function failed:")
    assert summarise("run", stored).findings[0].text == f"The run failed: {cause}"


def test_a_run_with_no_ending_is_starting_running_or_killed(stored):
    stored.mark.touch()
    assert status(stored) == ("starting", "starting")
    snapshot = Snapshot(12, 20, 12, "scored groups", {}, [], ScaleReply(), written_at=time.time() + 1000)
    stored.control.show(snapshot)
    assert status(stored) == ("running", "running to step 20, waiting for scored groups")
    stored.control.show(msgspec.structs.replace(snapshot, written_at=0))
    assert status(stored) == ("killed", "killed or suspended at step 12 of 20, while waiting for scored groups")
    (stored.path / "status.json").write_text("")  # as after a machine's crash
    os.utime(stored.mark, (0, 0))
    assert status(stored) == ("stopped", "stopped at step 12 of 20, with no cause recorded")


@pytest.mark.parametrize(
    ("name", "said"), [("finished", "finished"), ("interrupted", "stopped at step 2 of 6, with no cause recorded")]
)
def test_the_ending_of_a_run_of_the_first_release_follows_from_its_logs(name, said, tmp_path):
    summary = summarise(name, RunDirectory(shutil.copytree(RELEASED / name, tmp_path / name)))
    assert summary.status == said
    assert [finding.kind for finding in summary.findings] == ["too_early"]


@pytest.mark.parametrize(("setting", "kind"), [("train.steps", "pace"), ("data.val", "too_early")])
def test_the_diagnosis_begins_again_when_the_experiment_changes(stored, setting, kind):
    stored.write_settings(load_settings(), [SettingChange(8, setting, 1, 2)])
    assert [finding.kind for finding in summarise("run", stored).findings] == [kind, "changed"]


def test_a_random_reward_shows_no_progress():
    rng = random.Random(0)
    rewards = [0.38, *(rng.gauss(0.5, 0.07) for _ in range(494)), 0.582]
    (headline,) = training_headlines([{"step": n, "reward/mean": each} for n, each in enumerate(rewards, 1)])
    first, last = map(float, headline.text.split(" → "))
    assert (first, last) == pytest.approx((sum(rewards[:100]) / 100, sum(rewards[-100:]) / 100), abs=0.0005)
    assert abs(last - first) < 0.03
    assert headline.note == "the mean of steps 1 to 100, and the mean of steps 397 to 496"


def test_one_validation_or_a_few_steps_give_one_number():
    lines = [{"step": 0, "val/score": 0.511}, {"step": 1, "reward/mean": 0.25}, {"step": 2, "reward/mean": 0.75}]
    assert (texts(training_headlines(lines)), texts(validation_headlines(lines))) == (
        {"reward": "0.5"},
        {"score": "0.511"},
    )
    assert training_headlines([]) == validation_headlines([]) == []


def test_close_scores_are_told_apart():
    lines = [{"step": 0, "val/score": 0.9996}, {"step": 5, "val/score": 1.0004}]
    assert texts(validation_headlines(lines)) == {"score": "0.9996 → 1"}


@pytest.mark.parametrize(
    ("keys", "training", "validation"),
    [
        ("reward/mean val/score val/loss val/accuracy", ["reward"], ["score"]),
        ("val/loss", ["loss"], ["loss"]),
        ("val/loss val/score val/accuracy", ["loss"], ["score", "loss"]),
        ("dpo/accuracy val/loss val/accuracy", ["loss", "pair accuracy"], ["loss", "pair accuracy"]),
        ("distill/kl val/kl", ["teacher KL"], ["teacher KL"]),
    ],
)
def test_each_kind_of_run_has_its_own_headlines(keys, training, validation):
    lines = [{"step": 1, "loss": 2.0, "reward/mean": None, "val/score": None} | dict.fromkeys(keys.split(), 0.5)]
    assert (list(texts(training_headlines(lines))), list(texts(validation_headlines(lines)))) == (training, validation)


@pytest.mark.parametrize("steps", [1001, 3000, 10_000])
def test_a_collapse_or_a_spike_at_one_step_stays_on_a_long_curve(steps):
    rng = random.Random(steps)
    lines = [{"step": n, "time_s": n / 2, "reward": round(rng.uniform(0.7, 0.9), 4)} for n in range(1, steps + 1)]
    lines[776]["reward"], lines[777]["reward"] = 0.0, 5.0
    curve = curves(lines)["reward"]
    points = dict(zip(curve.step, curve.value, strict=True))
    assert (points[777], points[778]) == (0, 5)
    assert all(value == lines[step - 1]["reward"] for step, value in points.items())
    assert len(points) == len(curve.step) <= MOST_POINTS and curve.step == sorted(curve.step)
    assert (curve.step[0], curve.step[-1], curve.time_s[-1]) == (1, steps, steps / 2)


def test_a_curve_has_only_the_steps_that_measured_it():
    lines = [{"step": n, "time_s": n / 2, "rare": 0.5 if n == 7 else None, "never": None} for n in range(1, 2001)]
    assert {key: (curve.step, curve.value) for key, curve in curves(lines).items()} == {"rare": ([7], [0.5])}
    assert curves([]) == {}
