"""The export is its source's folder, but for what training changed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tailrace import InputError
from tailrace.model.export import write_model
from tailrace.model.files import fetch_model
from tailrace.model.stored import INDEX
from tailrace.model.tensors import Reader
from tests import tiny
from tests.trainer.common import make_trainer

CHATML = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {{ m.content }} <|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)


@pytest.fixture
def source(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "source")


def export(source, model=None, **template_options):
    model, target = model or tiny.ours(source).network, source.with_name("export")
    target.mkdir()
    asked, shapes = [], {name: each.shape for name, each in model.named_parameters()}
    write_model(shapes, lambda name: asked.append(name) or model.get_parameter(name), source, target, template_options)
    assert asked == list(shapes)  # sharded trainers gather them in this order
    return target


def read(file):
    return json.loads(file.read_text())


def edit(file, **changes):
    file.write_text(json.dumps(read(file) | changes))


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_sources_files_are_carried_byte_for_byte_and_nothing_stale(source, tmp_path):
    model = tiny.ours(source).network
    edit(source / "generation_config.json", do_sample=False, temperature=0.6)  # which transformers refuses to save
    edit(source / "config.json", torch_dtype="bfloat16", dtype="bfloat16", own_key="é")
    carried = ["tokenizer.model", "merges.txt", "LICENSE", "modeling_own.py", "additional_chat_templates/rag.jinja"]
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "params.json", "q4.gguf"]
    stale += ["adapter_model.safetensors", "training_args.bin", "trainer_state.json", "tailrace.json", "README.md"]
    stale += [".git/config", ".env", "original/tokenizer.model", "checkpoint-5/config.json"]
    for name in carried + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(f"{name}\r\n")
    (source / "tokenizer.json").symlink_to((source / "tokenizer.json").rename(tmp_path / "blob"))  # as the hub's cache
    target = export(source, model)
    before, after = contents(source), contents(target)
    assert after.keys() == before.keys() - set(stale)
    assert {name for name in after if after[name] != before[name]} <= {"config.json", "model.safetensors"}
    assert read(target / "config.json") == read(source / "config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    assert not (target / "tokenizer.json").is_symlink()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_keeps_its_tensors_names(tiny_model, tmp_path, family):
    source = fetch_model(str(shutil.copytree(tiny_model(family), tmp_path / "source")))
    found, expected = (load_file(folder / "model.safetensors") for folder in (export(source), source))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("layout", ["head alone", "both alike", "both unlike", "no prefix", "more", "fused experts"])
def test_an_unusual_layout_is_kept_with_the_trained_values(tiny_model, tmp_path, layout):
    source = shutil.copytree(tiny_model("qwen3_moe" if layout == "fused experts" else "llama"), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    if layout == "head alone":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif layout.startswith("both"):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + (layout == "both unlike")
    elif layout == "no prefix":
        weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    elif layout == "more":
        weights |= {"a.odd": torch.ones(3, dtype=torch.int8), "a.scalar": torch.tensor(2.0, dtype=torch.float16)}
    else:
        weights = tiny.reference(source).state_dict()
    save_file(weights, source / "model.safetensors")
    model = tiny.ours(source).network
    for parameter in model.parameters():
        parameter.data *= 2
    target = export(source, model)
    expected = {name: tensor if name.startswith("a.") else 2 * tensor for name, tensor in weights.items()}
    torch.testing.assert_close(load_file(target / "model.safetensors"), expected, atol=0, rtol=0)
    assert read(target / "config.json")["tie_word_embeddings"] == (layout not in ("both unlike", "fused experts"))


@pytest.mark.parametrize("outside", [False, True])
def test_shards_are_kept_and_read_back_a_tensor_at_a_time(tiny_model, tmp_path, outside):
    source = shutil.copytree(tiny_model("qwen3_moe"), tmp_path / "source", ignore=shutil.ignore_patterns("model.*"))
    tiny.reference(tiny_model("qwen3_moe")).bfloat16().save_pretrained(source, max_shard_size="9KB")
    model, index = tiny.ours(source).network, read(source / INDEX)
    if outside:
        moved = (source / index["weight_map"]["lm_head.weight"]).rename(tmp_path / "elsewhere.safetensors")
        places = {key: name if (source / name).exists() else str(moved) for key, name in index["weight_map"].items()}
        edit(source / INDEX, weight_map=places)
    before = contents(tmp_path)
    target = export(source, model)
    assert before.items() <= contents(tmp_path).items()
    assert outside or read(target / INDEX)["weight_map"] == index["weight_map"]
    assert read(target / INDEX)["metadata"]["total_size"] == 2 * index["metadata"]["total_size"]
    assert len(list(fetch_model(str(target)).glob("model-*.safetensors"))) > 3

    expected, reader = dict(model.named_parameters()), Reader(target)
    torch.testing.assert_close(dict(tiny.reference(target).named_parameters()), expected, atol=0, rtol=0)
    found = {name: reader.fill(name, torch.empty(each.shape)) for name, each in expected.items()}
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    with pytest.raises(InputError, match=r"lacks some of its weights, such as model\.other\.weight"):
        reader.fill("model.other.weight", torch.empty(1))
    with pytest.raises(InputError, match=r"model\.norm\.weight has the shape \[32\]"):
        reader.fill("model.norm.weight", torch.empty(3, 32))


@pytest.mark.parametrize("given", ["é {{ messages[0].content }}", "brief"])
def test_the_template_that_was_trained_with_is_in_every_place_that_tools_read(source, given):
    template = "é {{ messages[0].content }}"
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (source / "additional_chat_templates/brief.jinja").write_text(template, encoding="utf-8")
    (source / "chat_template.json").write_text('{"chat_template": "old"}')
    edit(source / "tokenizer_config.json", chat_template="old")
    target = export(source, chat_template=given)
    assert AutoTokenizer.from_pretrained(target).chat_template == template
    assert (target / "chat_template.jinja").read_text(encoding="utf-8") == template
    assert read(target / "tokenizer_config.json") == read(source / "tokenizer_config.json") | {
        "chat_template": template
    }
    assert read(target / "chat_template.json") == {"chat_template": template}


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_generation_stops_where_training_stopped(source, has_generation_config):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(source)
    edit(source / "config.json", eos_token_id=7)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    target = export(source, chat_template=CHATML)
    expected = {tiny.EOS, 7, tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert set(tiny.reference(target).generation_config.eos_token_id) == expected
    assert set(read(target / "config.json")["eos_token_id"]) >= expected - {tiny.EOS}
    assert (target / "generation_config.json").exists() == has_generation_config


def test_an_adapter_names_a_local_model_so_that_it_is_found_from_anywhere(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    make_trainer(source, "lora=2", "model.path=source").policy.export(source, tmp_path / "model", tmp_path / "adapter")
    assert read(tmp_path / "adapter/adapter_config.json")["base_model_name_or_path"] == str(source)
