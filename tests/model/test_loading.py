"""Each way to load or export a model, against transformers' own, for every layout of files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tailrace.model.export import write_model
from tailrace.model.files import fetch_model
from tailrace.model.loading import empty_network, load_network
from tailrace.model.tensors import Reader
from tests import families, tiny


def reference(folder):
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    kind = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return kind.from_pretrained(folder, attn_implementation="eager")


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=0, rtol=0)


def export(source, values, target):
    target.mkdir()
    write_model({name: value.shape for name, value in values.items()}, values.__getitem__, source, target, {})
    return target


def check_both_ways(source, tmp_path):
    """Read as transformers reads, and write new values so that transformers reads those, from the same keys."""
    expected, reader = reference(fetch_model(str(source))), Reader(source)
    empty = empty_network(source, torch.float32, "eager")
    assert_equal(empty.named_buffers(), expected.named_buffers())
    read = {name: reader.fill(name, torch.empty(each.shape)) for name, each in empty.named_parameters()}
    assert_equal(read, expected.named_parameters())

    trained = {name: torch.randn_like(value) for name, value in read.items()}
    exported = reference(export(source, trained, tmp_path / "export"))
    assert_equal(exported.named_parameters(), trained)
    assert_equal(exported.named_buffers(), expected.named_buffers())
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "export"))
    assert {key: each.shape for key, each in after.items()} == {key: each.shape for key, each in before.items()}


@pytest.mark.parametrize("family", families.CONFIGS)
def test_each_family_is_read_and_exported_as_transformers_reads_it(tiny_model, tmp_path, family):
    check_both_ways(tiny_model(family), tmp_path)


@pytest.mark.parametrize("layout", ["fused experts", "experts without a prefix", "transposed", "one key, three names"])
def test_so_is_a_layout_that_transformers_would_not_save(tiny_model, tmp_path, layout):
    source = shutil.copytree(tiny_model("qwen3_5_moe_text"), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    if layout == "fused experts":  # as Qwen3.5 is published
        weights = reference(source).state_dict()
        weights = {key.replace("model.", "model.language_model."): each for key, each in weights.items()}
    elif layout == "experts without a prefix":
        weights = {key.removeprefix("model."): each for key, each in weights.items()}
    elif layout == "transposed":  # as Qwen3-VL's experts are published
        given = families.MULTIMODAL["qwen3_vl"]
        text = tiny.SHAPE | given["text_config"] | {"num_experts": 4, "moe_intermediate_size": 12}
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model("qwen3_vl_moe", **given | {"text_config": text})
        )
        model.save_pretrained(source)
        weights = {
            key: (each.mT if ".experts." in key else each).contiguous() for key, each in model.state_dict().items()
        }
    else:
        weights = load_file(tiny.save(source, "hrm_text", head_dim=8, num_key_value_heads=4) / "model.safetensors")
        assert len(weights) < len(reference(source).state_dict())
    save_file(weights, source / "model.safetensors")
    check_both_ways(source, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_what_was_not_trained_is_exported_as_it_was_stored(tiny_model, tmp_path, family):
    source = shutil.copytree(tiny_model(family), tmp_path / "source")
    before = {key: each.bfloat16() for key, each in load_file(source / "model.safetensors").items()}
    before["mtp.fc.weight"] = torch.randn(3, 5).half()
    save_file(before, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["dtype"] = config["text_config"]["dtype"] = "bfloat16"
    config["text_config"]["rope_parameters"].get("full_attention", config["text_config"]["rope_parameters"]).update(
        rope_theta=123.0
    )
    (source / "config.json").write_text(json.dumps(config))
    for name in ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"):
        (source / name).write_text("{}")

    parameters = dict(load_network(source, torch.float32, "eager").named_parameters())
    trained = {name: each / 3 for name, each in parameters.items() if "language_model" in name or "lm_head" in name}
    target = export(source, trained, tmp_path / "export")
    after, exported = load_file(target / "model.safetensors"), reference(target)
    kept = [key for key in before if not ("language_model" in key or "lm_head" in key) or "layer_scalar" in key]
    assert_equal({key: after[key] for key in kept}, {key: before[key] for key in kept})
    assert_equal(exported.named_parameters(), parameters | trained)
    assert exported.config.text_config.rope_parameters == reference(source).config.text_config.rope_parameters
    assert json.loads((target / "config.json").read_text())["text_config"]["dtype"] == "float32"
    assert {file.name for file in target.iterdir()} == {file.name for file in source.iterdir()}


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_a_head_that_differs_from_the_embedding_is_untied_under_any_name(tiny_model, tmp_path, family):
    source = shutil.copytree(tiny_model(family), tmp_path / "source")
    key = "lm_head.weight" if family == "gpt2" else "language_model.lm_head.weight"
    save_file(load_file(source / "model.safetensors") | {key: torch.ones(64, 32)}, source / "model.safetensors")
    check_both_ways(source, tmp_path)
    assert json.loads((tmp_path / "export/config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoehybrid", "gemma4"])
def test_a_loaded_and_an_empty_network_agree_on_every_dtype(tiny_model, family):
    loaded, empty = (load(tiny_model(family), torch.bfloat16, "eager") for load in (load_network, empty_network))
    assert {each.dtype for network in (loaded, empty) for each in network.parameters()} == {torch.bfloat16}
    assert_equal(empty.named_buffers(), loaded.named_buffers())
    assert not loaded.training and not empty.training


def test_only_the_text_decoder_gets_the_attention_that_is_asked_for(tiny_model):
    for load in (load_network, empty_network):
        config = load(tiny_model("idefics3"), torch.float32, "eager").config
        assert (config.text_config._attn_implementation, config.vision_config._attn_implementation) == ("eager", "sdpa")
