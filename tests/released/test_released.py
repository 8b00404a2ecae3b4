"""The run directories that release 0.1.0 wrote still report and resume. make.py says how they were made."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import tailrace
from tailrace.cli import app
from tailrace.config import load_settings
from tailrace.config.conflicts import training_conflicts
from tailrace.run.fleet.local import LocalLauncher
from tests.released.make import FINISHED, INTERRUPTED, SETTINGS, lines

RELEASED = Path(__file__).with_name("0.1.0")
RUNS = FINISHED | INTERRUPTED
VALIDATED = {"finished": [0, 2, 6], "interrupted": [0, 1, 2, 3, 4, 5, 6]}

each_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "copy")


@pytest.fixture(scope="module")
def launcher(copy):
    """Its workers start in the copy, since the stored paths are relative."""
    with contextlib.chdir(copy):
        launcher = LocalLauncher("cpu")
    with launcher:
        yield launcher


def tensors(checkpoint):
    """Returns the weights and AdamW's state, with the shards' rows joined."""
    parts = {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            places = json.loads((stored.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
            for key in stored.keys():  # noqa: SIM118
                offsets = places.get(key, {}).get("saved_offsets", [])
                parts.setdefault(key, {})[tuple(offsets)] = torch.atleast_1d(stored.get_tensor(key))
    return {key: torch.cat([rows[offsets] for offsets in sorted(rows)]).double() for key, rows in parts.items()}


def assert_one_adamw_step(before, after):
    """The first moments give away the gradient, which then decides the second moments and the weights."""
    assert before.keys() == after.keys()
    for name in (key for key in before if "/" not in key):
        assert (before[f"{name}/step"].item(), after[f"{name}/step"].item()) == (2, 3)
        first, second = after[f"{name}/exp_avg"], after[f"{name}/exp_avg_sq"]
        gradient = (first - 0.9 * before[f"{name}/exp_avg"]) / 0.1
        expected = 0.999 * before[f"{name}/exp_avg_sq"] + 0.001 * gradient**2
        torch.testing.assert_close(second, expected, rtol=1e-3, atol=1e-20)
        lr = 1e-1 if name.startswith("value_head") else 1e-2
        update = lr * (first / (1 - 0.9**3)) / ((second / (1 - 0.999**3)).sqrt() + 1e-8)
        torch.testing.assert_close(after[name], before[name] - update, rtol=0, atol=1e-5)


def report(run_dir):
    done = CliRunner().invoke(app, ["report", str(run_dir)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    assert (run_dir / "report.html").stat().st_size


@each_run
def test_it_reports(name, tmp_path):
    report(shutil.copytree(RELEASED / name, tmp_path / name))


@each_run
def test_its_settings_file_can_still_be_trained_with(name, copy, monkeypatch):
    monkeypatch.chdir(copy)
    settings = load_settings(RELEASED / name / "config.yaml")
    assert not training_conflicts(settings)
    assert (settings.run_dir, settings.has_value_head) == (name, name == "value_head")


@each_run
def test_it_resumes_from_its_weights_and_optimiser_state(name, copy, launcher, monkeypatch):
    monkeypatch.chdir(copy)
    monkeypatch.setattr("tailrace.api._launcher", lambda _: contextlib.nullcontext(launcher))
    old, new = RELEASED / name, copy / name
    metrics = tailrace.train(*SETTINGS, *RUNS[name], run_dir=name)

    assert_one_adamw_step(tensors(old / "checkpoints/step-000002"), tensors(new / "checkpoints/step-000003"))
    ledger = lines(new / "ledger.jsonl")
    assert sorted((entry["row"], entry["outcome"]) for entry in ledger) == [(row, "trained") for row in range(12)]
    assert ledger[:4] == lines(old / "ledger.jsonl")[:4]
    by_step = {line["step"]: line for line in metrics}
    assert [step for step in by_step if step] == [1, 2, 3, 4, 5, 6]
    assert all(line.items() <= by_step[line["step"]].items() for line in lines(old / "metrics.jsonl"))
    assert [step for step, line in by_step.items() if "val/score" in line] == VALIDATED.get(name, [])

    last = tensors(new / "checkpoints/step-000006")
    if name == "lora":
        adapter = load_file(new / "adapter/adapter_model.safetensors")
        exported = {key.removeprefix("base_model.model."): value for key, value in adapter.items()}
        last = {key.replace(".default", ""): value for key, value in last.items()}
    else:
        exported = dict(AutoModelForCausalLM.from_pretrained(new / "model").named_parameters())
    assert exported and all(torch.equal(value.double(), last[key]) for key, value in exported.items())
    report(new)
