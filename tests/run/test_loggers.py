import importlib.util
import json
import logging
import os
import signal
import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tailrace
from tailrace.observe import loggers
from tailrace.system.extras import require


def test_tensorboard_has_the_history_of_the_weights(run, need):
    need("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = [*run.words, run.validating, "log.tensorboard=true", "train.checkpoint_every=2"]
    tailrace.train(*words, "train.steps=4")
    (run.dir / "checkpoints/step-000004/manifest.json").write_text("")  # so that steps 3 and 4 are taken again
    lines = tailrace.train(*words, "train.steps=5", "train.lr=2e-3")
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    for key in ("reward/mean", "lr", "val/score"):
        logged = [line for line in lines if key in line]
        assert [event.step for event in events.Scalars(key)] == [line["step"] for line in logged]
        assert [event.value for event in events.Scalars(key)] == pytest.approx([line[key] for line in logged])


def offline_records(file):
    """W&B's log is LevelDB's: pieces with a header of seven bytes, which never cross a block of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last
            yield Record.FromString(record)
            record = b""


def test_wandb_gets_the_metrics_and_a_resume_is_the_same_run(run, need, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = need("wandb")
    try:
        for steps in (2, 3):
            lines = tailrace.train(*run.words, run.validating, "log.wandb=trials", f"train.steps={steps}")
    finally:
        wandb.teardown()
    records = [record for file in sorted(run.dir.glob("wandb/offline-*/*.wandb")) for record in offline_records(file)]
    starts = {(r.run.project, r.run.display_name, r.run.run_id) for r in records if r.HasField("run")}
    assert starts == {("trials", "run", (run.dir / "wandb/id").read_text())}
    history = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
    for key in ("reward/mean", "val/score"):
        assert {row["step"]: row[key] for row in history if key in row} == {
            line["step"]: line[key] for line in lines if key in line
        }
    config = {item.key: json.loads(item.value_json) for record in records for item in record.config.update}
    assert config["train"]["steps"] == 3


def test_prometheus_sees_the_steps_and_a_death(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
        with pytest.raises(tailrace.InputError, match=f"log.prometheus_port: cannot listen on 127.0.0.1:{port}"):
            tailrace.train(*run.words, f"log.prometheus_port={port}")

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {(s.name, *map(s.labels.get, sorted(s.labels))): s.value for f in families for s in f.samples}

    run.hold("pace")
    process = run.start(run.reward("paced"), "train.steps=1000", f"log.prometheus_port={port}")
    run.advance(2)
    found = scrape()
    assert found["tailrace_step",] >= 1
    assert found["tailrace_metric", "reward/mean"] in [line["reward/mean"] for line in run.steps()]
    assert sum(value for key, value in found.items() if key[:2] == ("tailrace_workers", "trainer")) == 1
    os.kill(run.pid("rollout"), signal.SIGKILL)
    run.until(lambda: scrape()["tailrace_deaths_total", "rollout"] == 1)
    process.terminate()
    run.end(process, 130)


def test_a_logger_that_fails_is_dropped_and_the_run_goes_on(run, need, monkeypatch, caplog):
    need("tensorboard")
    monkeypatch.setattr(loggers.TensorBoard, "add", lambda *_: 1 / 0)
    assert len(tailrace.train(*run.words, "log.tensorboard=true", "train.steps=3")) == 3
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert warning.startswith("TensorBoard failed, and gets no more metrics")


@pytest.mark.parametrize(
    ("word", "module", "extra"),
    [
        ("log.tensorboard=true", "tensorboard", "tensorboard"),
        ("log.wandb=trials", "wandb", "wandb"),
        ("lora=4", "peft", "lora"),
        ("rollout.engine=vllm", "vllm", "vllm"),
    ],
)
def test_a_missing_extra_is_named_with_its_command_before_anything_is_written(run, monkeypatch, word, module, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: None if name == module else find(name, *more))
    with pytest.raises(tailrace.InputError, match=rf"pip install 'tailrace\[{extra}\]'"):
        tailrace.train(*run.words, word)
    assert not run.dir.exists()


def test_a_folder_is_not_taken_for_a_package(tmp_path, monkeypatch):
    (tmp_path / "leftovers").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tailrace.InputError, match="needs leftovers"):
        require("wandb", "leftovers", "log.wandb")


def test_a_refused_resume_starts_no_logger_and_a_run_can_end_without_its_metrics(run, monkeypatch, capsys):
    tailrace.train(*run.words, "train.steps=1")
    with monkeypatch.context() as patch, pytest.raises(tailrace.InputError, match="cannot be resumed"):
        patch.setattr(loggers.Loggers, "open", lambda *_: pytest.fail("a logger was opened"))
        tailrace.train(*run.words, "train.steps=1", "data.shuffle=false")
    (run.dir / "metrics.jsonl").unlink()
    capsys.readouterr()
    assert tailrace.train(*run.words, "train.steps=1") == []
    assert "already finished, after step 1." in capsys.readouterr().out
