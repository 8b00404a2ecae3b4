"""A run keeps to what it read at the start, whatever becomes of the files, and ends all that the user's code starts."""

import dataclasses
import os
import shutil
import signal
import sys

import psutil
import pytest

from tailrace.config import load_settings
from tailrace.errors import InputError
from tailrace.run import model_stamp
from tailrace.run.checks import check_input
from tailrace.run.fleet.monitor import WorkerMonitor
from tailrace.run.fleet.placement import Placement
from tailrace.run.fleet.pools import WorkerId
from tailrace.run.model_stamp import ModelStamp
from tailrace.rundir import identity

CODE = """
import os, pathlib, subprocess

HERE = pathlib.Path(__file__).parent
subprocess.run("setsid sleep 600 &", shell=True, check=True)
(HERE / f"loaded-{os.getpid()}").touch()

def score(solution_str):
    import weights
    return weights.REWARD

def loss(logprobs):
    return logprobs * 0 + 3
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the keeper")
def test_replaced_workers_have_the_first_code_and_data_and_no_daemon_outlives_a_killed_run(run):
    (code := run.folder / "mine.py").write_text(CODE)
    (sibling := run.folder / "weights.py").write_text("REWARD = 0.25")
    words = [f"reward.function={code}:score", f"algorithm.loss={code}:loss", "train.workers=2"]
    process = run.start(*words, run.validating, "train.eval_every=1", "train.steps=100000")
    run.advance(1)
    code.write_text("raise RuntimeError('half saved')")
    sibling.unlink()
    run.write_prompts("val", range(200, 202))
    old = {role: run.pid(role) for role in ("reward", "validator", "trainer")}
    (server,) = psutil.Process(process.pid).children()
    server.kill()
    for pid in old.values():
        os.kill(pid, signal.SIGKILL)
    run.until(lambda: all(run.pid(role) not in (None, pid) for role, pid in old.items()))
    later = len(run.steps()) + 2
    run.until(lambda: any("val/score" in line for line in run.steps()[later:]))
    run.until((run.folder / f"loaded-{run.pid('trainer')}").exists)
    process.kill()
    output = run.end(process, -signal.SIGKILL)  # which waits for every process with the run's environment
    assert "the process that starts the workers" in output and output.count("was killed by SIGKILL") == 4
    assert {line["reward/mean"] for line in run.steps()} == {0.25}
    assert {line["val/score"] for line in run.lines("metrics") if "val/score" in line} == {0.25}
    assert {file.read_text().count("\n") for file in run.dir.glob("samples/val-*.jsonl")} == {4}


def test_the_plan_has_a_fingerprint_of_each_thing_that_is_set(run, tiny_model):
    def fingerprints(*words):
        return check_input(load_settings(*run.words, *words), training=True)[0].fingerprints

    assert fingerprints("reward.function=numeric") == {}
    first = fingerprints(run.validating, f"distill.teacher={tiny_model()}")
    assert first.keys() == {"reward.function", "data.val", "distill.teacher"}
    copy = shutil.copytree(tiny_model(), run.folder / "teacher")
    assert fingerprints(run.validating, f"distill.teacher={copy}") == first
    run.write_prompts("val", range(200, 204))
    with (run.folder / "rewards.py").open("a") as file:
        file.write("LIMIT = 1\n")
    second = fingerprints(run.validating, f"distill.teacher={tiny_model('llama', 1)}")
    assert not second.items() & first.items()


def test_a_worker_that_would_get_other_weights_ends_the_run_by_name(run, tiny_model, launcher):
    teacher = shutil.copytree(tiny_model(), run.folder / "teacher")
    settings = load_settings(*run.words, run.validating, f"distill.teacher={teacher}")
    plan, _ = check_input(settings, training=False)
    shutil.copy(tiny_model("llama", 1) / "model.safetensors", teacher)
    plan.for_role("rollout").check_models()  # which reads no teacher
    (placement := Placement(settings, launcher)).arrange([validator := WorkerId("validator", 0)])
    with WorkerMonitor(launcher, placement, settings) as monitor:
        worker, events = monitor.start(validator, plan), []
        while worker.status.state == "starting" and not events:
            events = list(monitor.poll("the validator"))
    with pytest.raises(
        InputError, match=r"distill.teacher: .*teacher has changed .*model.safetensors has been rewritten"
    ):
        raise events[0].error


@pytest.fixture
def model(tmp_path, tiny_model):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: (folder / "config.json").write_text("{}"), "config.json has been rewritten"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json has gone"),
        (lambda folder: (folder / "model-2.safetensors").touch(), "model-2.safetensors is new"),
        (lambda folder: folder.rename(folder.with_name("moved")), "has gone"),
    ],
)
def test_a_change_to_what_a_worker_reads_is_named(model, change, said):
    stamp = ModelStamp.of("model.path", model)
    change(model)
    with pytest.raises(InputError, match=f"model.path: .*{said}"):
        stamp.check()


def test_other_files_and_equal_copies_are_no_change(model):
    stamp = ModelStamp.of("model.path", model)
    for name in ("README.md", "results.json", "config.json"):
        (model / name).touch()
    stamp.check()
    assert ModelStamp.of("model.path", model).fingerprint == stamp.fingerprint


def test_a_large_file_that_is_written_between_its_samples_counts_as_changed(model, monkeypatch):
    for module in (model_stamp, identity):
        monkeypatch.setattr(module, "SAMPLES", 2)
        monkeypatch.setattr(module, "SAMPLE_BYTES", 16)
    weights = model / "model.safetensors"
    stamp = dataclasses.replace(ModelStamp.of("model.path", model), taken_ns=weights.stat().st_mtime_ns)
    os.utime(weights, (0, 0))  # as a node's own copy, made before the run
    stamp.check()
    with weights.open("r+b") as file:
        file.seek(weights.stat().st_size // 4)
        file.write(b"other")
    assert ModelStamp.of("model.path", model).fingerprint == stamp.fingerprint
    with pytest.raises(InputError, match="has been rewritten"):
        stamp.check()
