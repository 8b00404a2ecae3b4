"""`tailrace export`, on the run directories that release 0.1.0 wrote. tests/run/test_chaining.py has live ones."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import tailrace
from tailrace import InputError
from tailrace.cli import app
from tailrace.model.loading import load_network
from tailrace.rundir.saved_model import SavedModel
from tailrace.rundir.saved_run import SavedRun
from tailrace.rundir.tensors import SavedTensors
from tests.released.test_released import RELEASED, tensors


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Their `model.path` is relative, and not to the working directory."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return shutil.copytree(RELEASED, tmp_path / "runs")


def contents(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def parameters(folder):
    return dict(AutoModelForCausalLM.from_pretrained(folder, dtype="auto").named_parameters())


@pytest.mark.parametrize("name", ["finished", "interrupted", "sharded", "value_head"])
def test_it_has_the_checkpoints_weights_and_leaves_the_run_alone(runs, tmp_path, name):
    before = contents(runs)
    assert tailrace.export(runs / name, tmp_path / "out") == 2
    saved, exported = tensors(runs / name / "checkpoints/step-000002"), parameters(tmp_path / "out")
    assert exported.keys() == parameters(runs / "source").keys()
    assert all(torch.equal(value.double(), saved[key]) for key, value in exported.items())
    assert json.loads((tmp_path / "out/tailrace.json").read_text())["step"] == 2
    assert (tmp_path / "out/tokenizer.json").exists()
    assert contents(runs) == before
    assert {entry.name for entry in tmp_path.iterdir()} == {"runs", "out"}


def test_adapters_are_merged_as_peft_merges_them(runs, tmp_path):
    shutil.rmtree(runs / "lora/model")
    tailrace.export(runs / "lora", tmp_path / "out", step=2)
    base = AutoModelForCausalLM.from_pretrained(runs / "source")
    merged = dict(PeftModel.from_pretrained(base, runs / "lora/adapter").merge_and_unload().named_parameters())
    torch.testing.assert_close(parameters(tmp_path / "out"), merged)
    key = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(merged[key], parameters(runs / "source")[key])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_command_rounds_once_to_another_precision(runs, tmp_path, dtype):
    (out := tmp_path / "empty").mkdir()
    done = CliRunner().invoke(app, ["export", str(runs / "sharded"), str(out), "--step", "2", "--dtype", dtype])
    assert (done.exit_code, done.output) == (0, f"Step 2 is in {out}\n")
    saved = tensors(runs / "sharded/checkpoints/step-000002")
    for key, value in parameters(out).items():
        assert value.dtype == getattr(torch, dtype) and torch.equal(value, saved[key].float().to(value.dtype))
    assert not list(out.glob(".*"))


def test_a_checkpoint_that_is_open_outlasts_its_removal(runs, tmp_path):
    saved = tensors(runs / "sharded/checkpoints/step-000002")
    model = SavedRun(runs / "sharded", trust_remote_code=False).latest()
    shutil.rmtree(runs / "sharded/checkpoints")
    (tmp_path / "out").mkdir()
    model.write(tmp_path / "out")
    assert all(torch.equal(v.double(), saved[k]) for k, v in load_file(tmp_path / "out/model.safetensors").items())


def test_without_the_first_model_only_whole_weights_with_an_export_will_do(runs, tmp_path):
    weights = runs / "source/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    for name in ("lora", "sharded"):
        with pytest.raises(InputError, match="need the model that the run began with, and source has gone or changed"):
            tailrace.export(runs / name, tmp_path / "out")
    assert tailrace.export(runs / "finished", tmp_path / "out") == 2


def test_what_is_refused_leaves_nothing_behind(runs, tmp_path):
    (taken := tmp_path / "taken").mkdir()
    (taken / "notes.txt").write_text("mine")
    damaged = runs / "interrupted/checkpoints/step-000002/weights.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + bytes(4))
    before, out = contents(tmp_path), tmp_path / "out"
    for name, target, options, message in [
        ("sharded", taken, {}, "exists, and nothing is overwritten"),
        ("sharded", taken / "notes.txt", {}, "exists, and nothing is overwritten"),
        ("sharded", runs / "sharded/model", {}, "a place that the run itself writes"),
        ("sharded", out, {"step": 1}, "no weights of step 1. The steps that it has kept: 2"),
        ("sharded", out, {"best": True}, "--best needs a validation"),
        ("sharded", out, {"best": True, "step": 2}, "give one of them"),
        ("sharded", out, {"dtype": "int8"}, "float32, bfloat16, float16"),
        ("source", out, {}, "is not a run directory"),
        ("interrupted", out, {}, "weights.safetensors is damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            tailrace.export(runs / name, target, **options)
    assert contents(tmp_path) == before
    assert {entry.name for entry in tmp_path.iterdir()} == {"runs", "taken"}


def test_the_best_step_is_never_replaced_by_another_in_silence(runs, tmp_path, caplog):
    def score(*scores):
        lines = [json.dumps({"step": step, "val/score": value}) + "\n" for step, value in enumerate(scores)]
        (runs / "finished/metrics.jsonl").write_text("".join(lines))

    score(0.1, 0.9, 0.5)
    with pytest.raises(InputError, match=r"step 1 has the best val/score, but train\.keep_best was off"):
        tailrace.export(runs / "finished", tmp_path / "out", best=True)
    score(0.1, 0.2, 0.5)
    assert tailrace.export(runs / "finished", tmp_path / "last", best=True) == 2
    score(0.7, 0.2, 0.5)
    assert tailrace.export(runs / "finished", tmp_path / "first", best=True) == 0
    assert "the model that the run began with" in caplog.text
    torch.testing.assert_close(parameters(tmp_path / "first"), parameters(runs / "source"), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "idefics3"])
def test_experts_are_stored_as_in_the_source_and_an_untrained_tower_is_kept(tiny_model, tmp_path, family):
    expected = dict(load_network(tiny_model(family), torch.float32, "eager").named_parameters())
    trained = {name: value.detach() + 1 for name, value in expected.items() if "vision" not in name}
    save_file(trained, file := tmp_path / "weights.safetensors")
    (out := tmp_path / "out").mkdir()
    SavedModel(tiny_model(family), 1, "", SavedTensors({file: None})).write(out)
    found = dict(load_network(out, torch.float32, "eager").named_parameters())
    torch.testing.assert_close(found, expected | trained, rtol=0, atol=0)
    assert load_file(out / "model.safetensors").keys() == load_file(tiny_model(family) / "model.safetensors").keys()
