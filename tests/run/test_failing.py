"""A run that fails saves first, unless its weights are ruined. A disk that fills up is waited for."""

import os
import pty
import signal

import pytest

import tailrace
from tests import disks

FOREVER = ["train.steps=100000", "train.checkpoint_every=0"]


def assert_saved_all(run):
    assert run.saved_steps() == [run.exported_step()] == [len(run.steps())]


def test_a_reward_service_that_goes_down_costs_no_step(run):
    words = [run.reward("while_up"), "rollout.group_size=32"]
    process = run.start(*words, *FOREVER)
    run.until(run.steps)
    gate = run.hold("down")
    assert "the service is down" in run.end(process, 1)
    assert_saved_all(run)
    gate.unlink()
    steps = len(run.steps())
    assert len(tailrace.train(*run.words, *words, f"train.steps={steps + 1}")) == steps + 1


def test_a_validator_that_keeps_dying_costs_no_step(run):
    run.hold("val")
    process = run.start(run.validating, run.reward("gated"), *FOREVER, "train.eval_every=0", "max_restarts=0")
    run.until(run.steps)
    os.kill(run.pid("validator"), signal.SIGKILL)
    assert "used up max_restarts=0" in run.end(process, 1)
    assert_saved_all(run)


@pytest.mark.parametrize("trainers", [1, 2])
def test_an_error_in_the_users_loss_ends_the_run_at_once_and_keeps_the_steps_before(run, trainers):
    def loss(logprobs, advantages):
        if (run.dir / "samples/step-000002.jsonl").exists():
            raise ZeroDivisionError("in my loss")
        return -logprobs * advantages

    with pytest.raises(tailrace.InputError, match="in my loss"):
        tailrace.train(*run.words, *FOREVER, f"train.workers={trainers}", algorithm={"loss": loss})
    assert run.saved_steps() == [run.exported_step()] == [2]
    assert "dead" not in {line["state"] for line in run.lines("timeline")}


def test_a_terminal_that_closes_stops_the_run_after_saving(run):
    ours, theirs = pty.openpty()
    process = run.start(run.reward("gated"), "data.shuffle=false", *FOREVER, stdout=theirs)
    run.hold(4)
    os.close(theirs)
    run.until(run.steps)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    run.end(process, 130)
    assert_saved_all(run)


def test_weights_that_overflow_are_neither_saved_nor_exported(run):
    with pytest.raises(tailrace.RunError, match=r"overflow: lower train\.lr"):
        tailrace.train(*run.words, "train.steps=1", "train.lr=1e39")
    assert not run.saved_steps() and not (run.dir / "model").exists()


def test_a_disk_that_is_too_small_is_refused_with_both_sizes(run, small_disk):
    run.move_to(small_disk(200_000))
    with pytest.raises(tailrace.InputError, match=r"has 19\d\.\d kB free, and the run needs \d+\.\d kB: a checkpoint"):
        tailrace.train(*run.words)
    assert not run.steps()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_disk_that_is_full_for_a_while_loses_nothing(run, small_disk, shards):
    run.move_to(disk := small_disk(8 << 20))
    words = [run.reward("gated"), run.validating, "data.shuffle=false", "train.epochs=1", "train.eval_every=1"]
    words += ["train.checkpoint_every=1", "train.log_groups=0", f"train.workers={shards}", f"train.shards={shards}"]
    gate, output = run.hold(4), run.folder / "output.txt"
    with output.open("w") as file:
        process = run.start(*words, "max_staleness=0", stdout=file)
    run.until(lambda: sum("val/score" in line for line in run.lines("metrics")) == 3 and 2 in run.saved_steps())
    with disks.full(disk):
        gate.unlink()
        run.until(lambda: "Trying again" in output.read_text())
    run.end(process, 0)
    assert run.trained_rows() == list(range(12))
    assert ["val/score" in line for line in run.lines("metrics")] == [True] * 7
    assert "dead" not in {line["state"] for line in run.lines("timeline")}


def test_a_disk_that_stays_full_ends_the_run_and_leaves_the_last_checkpoint_whole(run, small_disk):
    run.move_to(disk := small_disk(8 << 20))
    words = [run.reward("gated"), "data.shuffle=false", "train.epochs=1", "train.checkpoint_every=1", "max_staleness=0"]
    run.inject("import tailrace.system.disk; tailrace.system.disk.PATIENCE_S = 1.0\n")
    gate, process = run.hold(4), run.start(*words)
    run.until(lambda: 2 in run.saved_steps())
    with disks.full(disk):
        gate.unlink()
        output = run.end(process, 1)
    assert "error: cannot write to" in output and "No space left" in output and "Traceback" not in output
    tailrace.train(*run.words, *words)
    assert run.trained_rows() == list(range(12))
