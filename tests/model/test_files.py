import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tailrace import InputError
from tailrace.model.files import fetch_model, load_tokenizer, stop_tokens
from tailrace.model.loading import empty_network
from tailrace.model.stored import weight_files
from tailrace.model.tensors import Reader
from tests import tiny


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("gemma3_text"), tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("stored", ["head alone", "both alike", "both unlike"])
def test_a_tied_head_is_read_as_transformers_reads_it(folder, stored):
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + (stored == "both unlike")
    if stored == "head alone":
        del weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors")
    hollow = empty_network(folder, torch.float32, "eager").named_parameters()
    read = {name: Reader(folder).fill(name, torch.empty(each.shape)) for name, each in hollow}
    torch.testing.assert_close(read, dict(tiny.reference(folder).named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, r"is an encoder-decoder \(t5\)"),
        ({"model_type": "vit"}, "neither a causal language model nor an image-text model"),
        ({"model_type": "qwen99"}, "'qwen99', which the installed transformers does not know"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq, and only mxfp4 and fp8"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, change, message):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | change))
    with pytest.raises(InputError, match=message):
        fetch_model(str(folder))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "no readable config.json"),
        ("model.safetensors", "no model.safetensors"),
        ("tokenizer.json", "no tokenizer"),
    ],
)
def test_a_missing_file_is_named(folder, name, message):
    (folder / name).unlink()
    with pytest.raises(InputError, match=message):
        load_tokenizer(fetch_model(str(folder)))


def test_a_half_downloaded_file_is_named(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"damaged model\.safetensors"):
        fetch_model(str(folder))


def test_a_missing_shard_is_named(folder):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"missing or damaged model-2\.safetensors"):
        fetch_model(str(folder))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="nowhere is not a folder"):
        fetch_model(str(tmp_path / "nowhere"))


def test_missing_weights_are_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: w.clone() for name, w in weights.items() if name != "model.norm.weight"}, folder / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        tiny.ours(folder)


def test_every_listed_eos_id_stops(folder):
    edit(folder / "generation_config.json", eos_token_id=[2, 7])
    edit(folder / "config.json", eos_token_id=9)
    assert stop_tokens(folder, load_tokenizer(folder)) == {2, 7, 9}
    edit(folder / "generation_config.json", eos_token_id=["7", 8.0])
    assert stop_tokens(folder, load_tokenizer(folder)) == {2, 7, 8, 9}
    edit(folder / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(InputError, match=r"eos_token_id in generation_config\.json that is not a token's number"):
        stop_tokens(folder, load_tokenizer(folder))


def test_the_weights_are_those_that_transformers_would_read(folder):
    shutil.copy(folder / "model.safetensors", folder / "model_old.safetensors")
    assert weight_files(fetch_model(str(folder))) == [folder / "model.safetensors"]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "model_old.safetensors"}}))
    assert weight_files(fetch_model(str(folder))) == [folder / "model.safetensors"]


def test_an_adapter_is_refused_by_name_with_or_without_weights_beside_it(folder):
    get_peft_model(tiny.reference(folder), LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    with pytest.raises(InputError, match=r"has an adapter \(adapter_config\.json\) beside its weights"):
        fetch_model(str(folder))
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
    with pytest.raises(InputError, match=r"is a LoRA adapter .* merge it into its base model"):
        fetch_model(str(folder))


def test_rope_scaling_that_would_silently_reset_theta_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    edit(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=yarn)
    with pytest.raises(InputError, match=r"rope_theta 1e\+06 .* transformers reads 10000"):
        fetch_model(str(folder))
    edit(folder / "config.json", rope_theta=1e6)
    assert fetch_model(str(folder)) == folder


def test_a_multimodal_models_decoder_gives_the_stop_token_only_if_nothing_else_does(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3_5", eos_token_id=9), tmp_path / "model")
    edit(folder / "generation_config.json", eos_token_id=7)
    assert stop_tokens(folder, load_tokenizer(folder)) == {2, 7}
    (folder / "generation_config.json").unlink()
    assert stop_tokens(folder, load_tokenizer(folder)) == {2, 9}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.layers.1.block_sparse_moe.experts.3.w1.weight", None, r"lacks .* such as \S+\.experts\.3\.w1\.weight"),
        ("model.layers.1.block_sparse_moe.experts.4.w2.weight", torch.ones(32, 48), r"4\.w2\.weight has the shape"),
        ("model.norm.weight", torch.ones(31), r"model\.norm\.weight has the shape \[31\]"),
        ("norm.weight", torch.ones(32), r"both model\.norm\.weight and norm\.weight"),
        ("lm_head.weight", torch.ones(64, 32, dtype=torch.int8), r"lm_head\.weight is quantised \(I8\)"),
    ],
)
def test_files_that_could_not_be_exported_again_are_refused_at_once(tiny_model, tmp_path, key, value, message):
    folder = shutil.copytree(tiny_model("mixtral"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors") | {key: value}
    save_file({key: each for key, each in weights.items() if each is not None}, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        fetch_model(str(folder))
