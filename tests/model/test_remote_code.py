"""A model's own Python files run only if they are asked for, and only if transformers does not have the model."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils

from tailrace import InputError
from tailrace.model.files import fetch_model, load_tokenizer
from tailrace.model.loading import empty_network, load_network, read_config
from tailrace.run.model_stamp import ModelStamp
from tests.model.test_loading import assert_equal, export

CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, TokenizersBackend

Path({mark!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.variance_epsilon = 1.0


class OwnTokenizer(TokenizersBackend):
    pass
"""


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    """It is still a Llama by its model_type. Its code leaves the file `ran` when it is imported."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("the user was asked"))
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "custom_generate").mkdir()
    for name in ("modeling_own.py", "custom_generate/generate.py"):
        (folder / name).write_text(CODE.format(mark=str(tmp_path / "ran")))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnModel"}
    edit(folder / "config.json", auto_map=classes)
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "modeling_own.OwnTokenizer"]})
    return folder


@pytest.mark.parametrize("trusted", [False, True])
def test_a_type_that_transformers_has_never_runs_the_folders_code(folder, tmp_path, trusted):
    load_tokenizer(fetch_model(str(folder), trust_remote_code=trusted))
    for load in (empty_network, load_network):
        network = load(folder, torch.float32, "eager")
        assert type(network).__name__ == "LlamaForCausalLM"
    export(folder, dict(network.named_parameters()), tmp_path / "export")
    assert not (tmp_path / "ran").exists()


def test_a_kernel_that_the_configuration_names_is_not_used(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gemma3"), tmp_path / "model")
    edit(folder / "config.json", attn_implementation="acme/kernel", _attn_implementation_internal="acme/kernel")
    config = read_config(folder)
    assert {part._attn_implementation for part in (config, config.text_config, config.vision_config)} == {None}


def test_another_type_is_refused_unless_it_is_trusted(folder, tmp_path):
    edit(folder / "config.json", model_type="own")
    with pytest.raises(InputError, match=r"only its own Python files define.* model\.trust_remote_code=true"):
        fetch_model(str(folder), accept=read_config)
    assert not (tmp_path / "ran").exists()


def test_a_trusted_model_loads_and_its_export_opens_with_its_code(folder, tmp_path):
    edit(folder / "config.json", model_type="own")
    network = load_network(fetch_model(str(folder), trust_remote_code=True), torch.float32, "eager")
    assert (
        network.model.norm.variance_epsilon
        == empty_network(folder, torch.float32, "eager").model.norm.variance_epsilon
        == 1
    )
    trained = {name: 2 * each for name, each in network.named_parameters()}
    exported = AutoModelForCausalLM.from_pretrained(
        export(folder, trained, tmp_path / "export"), trust_remote_code=True
    )
    assert type(exported).__name__ == "OwnModel"
    assert_equal(exported.named_parameters(), trained)


def test_broken_code_is_named(folder):
    edit(folder / "config.json", model_type="own")
    (folder / "modeling_own.py").write_text("from transformers import LongGone\n")
    with pytest.raises(InputError, match=r"has code that cannot be loaded .*LongGone"):
        fetch_model(str(folder), trust_remote_code=True)


def test_code_that_changes_during_a_run_is_noticed(folder):
    stamp = ModelStamp.of("model.path", folder)
    (folder / "modeling_own.py").write_text("")
    with pytest.raises(InputError, match=r"modeling_own\.py has been rewritten"):
        stamp.check()
