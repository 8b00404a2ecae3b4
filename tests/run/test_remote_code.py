"""A whole run of a model that only its own Python file defines."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

import tailrace
from tests.model.test_remote_code import CODE, edit


def test_it_trains_in_worker_processes_only_if_it_is_trusted(run, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "own")
    (folder / "modeling_own.py").write_text(CODE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    words = [*run.words, f"model.path={folder}", "train.steps=2", "max_staleness=0"]
    with pytest.raises(tailrace.InputError, match=r"model\.trust_remote_code=true"):
        tailrace.train(*words)
    assert not (tmp_path / "ran").exists()

    lines = tailrace.train(*words, "model.trust_remote_code=true")
    assert max(line["logprob_gap"] for line in lines) < 1e-5
    exported = AutoModelForCausalLM.from_pretrained(run.dir / "model", trust_remote_code=True)
    assert exported.model.norm.variance_epsilon == 1
