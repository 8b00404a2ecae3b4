"""However a run ends it names the cause and leaves nothing behind, and it resumes without loss."""

import json
import logging
import os
import signal
import socket
import time

import pytest

import tailrace
from tailrace.report.summary import summarise
from tailrace.run.fleet.local import LocalLauncher
from tailrace.run.stopping import Stopping
from tailrace.rundir.directory import RunDirectory
from tests import tiny


def test_after_sigkill_each_prompt_is_trained_exactly_once(run):
    """Six groups are ahead at the checkpoint of step 2, and step 3 is lost. So is the validation of step 1."""
    words = [run.validating, run.reward("gated"), "data.shuffle=false", "max_staleness=2", "train.epochs=1"]
    words += ["train.checkpoint_every=2", "train.lr=1e-2"]
    gates = [run.hold(6), run.hold("val")]
    process = run.start(*words, "train.eval_every=1")
    run.until(lambda: len(run.steps()) == 3)
    process.kill()
    run.end(process, -signal.SIGKILL)
    manifest = json.loads((run.dir / "checkpoints/step-000002/manifest.json").read_text())
    assert (len(manifest["open_groups"]), manifest["unvalidated"]) == (6, [0, 1, 2])
    before = run.steps()

    for gate in gates:
        gate.unlink()
    assert "Resuming after step 2" in run.train(*words)
    assert run.trained_rows() == list(range(12))
    assert [line["step"] for line in run.steps()] == [1, 2, 3, 4, 5, 6]
    assert [line["time_s"] for line in run.steps()[:2]] == [line["time_s"] for line in before[:2]]
    assert min(entry["min_version"] for entry in run.lines("ledger") if entry["step"] > 2) == 2
    assert run.steps()[2]["logprob_gap"] < 1e-5 < before[2]["logprob_gap"]
    validated = [line["step"] for line in run.lines("metrics") if "val/score" in line]
    assert validated == [0, 1, 2, 6]
    assert [run.lines(f"samples/val-{n:06d}")[0]["answers"][0]["versions"][0][0] for n in validated] == validated


def test_ctrl_c_and_sigterm_save_and_the_result_is_as_if_uninterrupted(run):
    words = [run.reward("gated"), "data.shuffle=false", "max_staleness=0", "train.steps=5", "train.keep_checkpoints=1"]
    for step, number in ((1, signal.SIGINT), (3, signal.SIGTERM)):
        gate = run.hold(2 * step)
        process = run.start(*words)
        run.until(lambda step=step: len(run.steps()) == step)
        if number == signal.SIGTERM:  # as a job scheduler does
            os.kill(run.pid("trainer"), number)
        else:  # as when Ctrl-C ends a `| tee` too
            process.stdout.close()
        os.killpg(process.pid, number)
        assert "Traceback" not in run.end(process, 130)
        assert [folder.name for folder in (run.dir / "checkpoints").iterdir()] == [f"step-{step:06d}"]
        assert run.exported_step() == step
        assert summarise("run", RunDirectory(run.dir)).status == f"stopped at step {step} of 5"
        assert {entry["outcome"] for entry in run.lines("ledger")[2 * step :]} <= {"leftover"}
        gate.unlink()
    tailrace.train(*run.words, *words)
    assert run.trained_rows() == list(range(10))
    assert summarise("run", RunDirectory(run.dir)).status == "finished"
    tailrace.train(*run.words, *words, run_dir=run.folder / "straight")
    straight, resumed = ((run.folder / name / "model/model.safetensors").read_bytes() for name in ("straight", "run"))
    assert straight == resumed

    run.write_prompts("train", range(13))
    with pytest.raises(tailrace.InputError, match=r"with a different model\.path and data\.train,"):
        tailrace.train(*run.words, *words, model=tiny.save(run.folder / "other", seed=1))
    assert run.trained_rows() == list(range(10))


@pytest.mark.parametrize(
    ("role", "number", "message"),
    [
        ("rollout", signal.SIGKILL, "was killed by SIGKILL while"),
        ("trainer", signal.SIGKILL, "was killed by SIGKILL while"),
        ("reward", signal.SIGSTOP, "froze while"),
    ],
)
def test_with_no_restarts_a_dead_or_frozen_worker_ends_the_run(run, role, number, message):
    process = run.start("train.steps=100000", "silence_s=5", "max_restarts=0")
    run.until(run.steps)
    pid = run.pid(role)
    os.kill(pid, number)
    assert f"error: {role} worker 0 (pid {pid} on {socket.gethostname()}) {message}" in run.end(process, 1)
    groups = [(entry["row"], entry["epoch"]) for entry in run.lines("ledger")]
    assert len(set(groups)) == len(groups) > 2 * len(run.steps())


def test_a_stall_says_what_everyone_is_waiting_for(run):
    run.hold("train")
    output = run.train(run.reward("gated"), "reward.timeout_s=1000", "stall_timeout_s=20", status=1)
    assert "no progress for 20 s (stall_timeout_s), waiting for scored groups" in output
    assert "): scoring" in output


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(run):
    output = run.train(run.reward("broken"), status=1)
    assert 'return {}["no such key"]' in output
    assert "KeyError" in output
    assert run.steps() == []


def test_filtering_for_ever_stops_and_explains_itself(run):
    """The overlong penalty makes the rewards of some groups differ, but all their responses are wrong."""
    words = ["algorithm=dapo", "algorithm.overlong_buffer=2", "rollout.max_response_tokens=2"]
    with pytest.raises(tailrace.RunError, match="256 groups in a row were filtered"):
        tailrace.train(*run.words, *words, reward=lambda: {"score": -1})
    assert sum(entry["outcome"] == "filtered" for entry in run.lines("ledger")) == 256


def test_a_broken_row_in_a_very_large_file_saves_and_can_be_repaired(run, monkeypatch):
    monkeypatch.setattr("tailrace.data.prompts.CHECK_ALL_ROWS", 2)
    monkeypatch.setattr("tailrace.data.prompts.CHECK_FIRST_ROWS", 2)
    data, words = run.folder / "train.jsonl", [*run.words, "data.shuffle=false", "train.epochs=1"]
    data.write_text((good := data.read_text()).replace('"say 9"', '""'))
    with pytest.raises(tailrace.InputError, match=r"train\.jsonl: line 10: no prompt"):
        tailrace.train(*words)
    stopped = run.lines("ledger")
    assert sorted(entry["row"] for entry in stopped) == list(range(9))

    data.write_text(good)
    tailrace.train(*words, f"train.steps={len(run.steps())}")  # only writes the model
    assert [(e["row"], e["outcome"]) for e in run.lines("ledger")] == [(e["row"], e["outcome"]) for e in stopped]
    tailrace.train(*words)
    assert run.trained_rows() == list(range(12))


def test_a_finished_run_can_be_extended_in_another_precision_and_without_forks(run, tiny_model, monkeypatch):
    """Accelerators start each worker as a new interpreter."""
    words = [*run.words, f"model.path={tiny_model('qwen3_moe')}", "max_staleness=0"]
    first = tailrace.train(*words, "train.steps=2", "model.dtype=bfloat16")
    (exact,) = tailrace.train(*words, "train.steps=1", run_dir=run.folder / "float32")
    monkeypatch.setattr("tailrace.run.fleet.local.is_cpu", lambda _: False)
    monkeypatch.setattr("tailrace.api._launcher", lambda settings: LocalLauncher(settings.device))
    second = tailrace.train(*words, "train.steps=4")
    assert second[:2] == first
    gaps = [line["logprob_gap"] for line in second]
    assert max(gaps[2:]) < 1e-5
    assert max(gaps[:2]) < 0.05
    assert abs(first[0]["entropy"] - exact["entropy"]) > 1e-5
    assert len(run.trained_rows()) == 8


def test_a_second_ctrl_c_stops_at_once_but_a_second_sigterm_does_not():
    with Stopping() as interrupt:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert interrupt.requested
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_clean_end_logs_no_death_however_slow_it_is(run, monkeypatch, caplog):
    """The ledger is written when the storage worker has gone and the queue is still open."""
    add = RunDirectory.add_to_ledger
    monkeypatch.setattr(RunDirectory, "add_to_ledger", lambda *arguments: (time.sleep(1), add(*arguments)))
    tailrace.train(*run.words, "train.steps=1")
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []
