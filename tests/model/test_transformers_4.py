"""Exports in transformers 4.57 and peft 0.17, which verl, vLLM and converters still use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tailrace.group import Segment
from tailrace.model.files import fetch_model, load_tokenizer
from tailrace.model.packed import PackedLayout
from tests import tiny
from tests.model import other_version
from tests.trainer.common import make_trainer, stale_groups

PACKAGES = Path(os.environ.get("TAILRACE_TRANSFORMERS_4") or Path(__file__).parents[2] / ".venv/transformers-4")

LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
CONFIGS = {
    "llama": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA_3}, "tie_word_embeddings": True},
    "mistral": {"rope_theta": 1e6, "sliding_window": 4},
    "qwen2": {"rope_theta": 1e6, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"rope_theta": 1e6, "rope_scaling": YARN},
    "qwen3_moe": {"rope_theta": 1e6, **tiny.FAMILIES["qwen3_moe"]},
    "gemma3_text": {
        "rope_theta": 2e5,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window": 4,
        "sliding_window_pattern": 2,
    },
}
TOKENIZERS = {"llama": "PreTrainedTokenizerFast", "mistral": "LlamaTokenizerFast", "gemma3_text": "GemmaTokenizerFast"}


@pytest.fixture(scope="module")
def old(request):
    """old(name, *arguments) calls that function of other_version.py under transformers 4.57."""
    if not (PACKAGES / "transformers").exists():
        give_up = pytest.fail if request.config.getoption("--all-backends") else pytest.skip
        give_up(f"transformers 4.57 is not in {PACKAGES}, where `make test` puts it")
    command, environment = [sys.executable, other_version.__file__], os.environ | {"PYTHONPATH": str(PACKAGES)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as child:

        def call(*arguments):
            print(json.dumps(arguments, default=str), file=child.stdin, flush=True)
            reply = json.loads(child.stdout.readline())
            assert "error" not in reply, reply["error"]
            return reply["result"]

        assert call("version").startswith("4.57.")
        yield call


def train_and_export(source, tmp_path, *words):
    """Returns the logits of the trainer's own model."""
    trainer = make_trainer(fetch_model(str(source)), *words)
    trainer.step(stale_groups(source), 1e-2)
    (tmp_path / "model").mkdir()
    trainer.policy.export(source, tmp_path / "model", tmp_path / "adapter" if trainer.policy._adapters else None)
    return own_logits(trainer.policy.model)


@torch.no_grad()
def own_logits(model):
    ids = torch.tensor(other_version.IDS)
    layout = PackedLayout([Segment(ids), Segment(ids[:1], 0)], tiny.CPU)  # a leaf's last token has no row
    return model.logits(model.hidden_states(layout))


def assert_same(logits, expected):
    torch.testing.assert_close(torch.as_tensor(logits), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("words", [[], ["lora=2"]], ids=["whole", "lora"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_export_of_a_source_from_4_57_is_the_trained_model_in_both_versions(old, tmp_path, family, words):
    source, model = tmp_path / "source", tmp_path / "model"
    old("write", source, family, CONFIGS[family], TOKENIZERS.get(family, "Qwen2TokenizerFast"))
    trained = train_and_export(source, tmp_path, *words)
    assert (trained - own_logits(tiny.ours(source))).abs().max() > 0.1
    assert_same(old("logits", model), trained)
    assert_same(other_version.logits(model), trained)
    if words:
        assert_same(old("logits", source, tmp_path / "adapter"), trained)
        assert_same(other_version.logits(source, tmp_path / "adapter"), trained)

    _, chat, ids = found = old("tokens", model)
    assert found == old("tokens", source)
    assert ids == load_tokenizer(source).encode(chat, add_special_tokens=False)
    assert [chat, ids] == other_version.tokens(model)[1:]
    assert {file.name for file in model.iterdir()} == {file.name for file in source.iterdir()}
    weight_maps = [
        json.loads((each / "model.safetensors.index.json").read_text())["weight_map"] for each in (model, source)
    ]
    assert weight_maps[0] == weight_maps[1]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_both_dialects_of_a_configuration_are_read_alike_and_exported_for_both(old, tmp_path, family):
    """4.57 cannot open a mixture that version 5 wrote, so it need not open that export either."""
    source = tmp_path / "source"
    old("write", source, family, CONFIGS[family], "PreTrainedTokenizerFast")
    expected = own_logits(tiny.ours(source))
    tiny.reference(source).config.save_pretrained(source)
    assert "rope_theta" not in json.loads((source / "config.json").read_text())
    assert_same(own_logits(tiny.ours(source)), expected)

    trained = train_and_export(source, tmp_path)
    assert_same(other_version.logits(tmp_path / "model"), trained)
    if family != "qwen3_moe":
        assert_same(old("logits", tmp_path / "model"), trained)


def test_the_template_that_was_trained_with_is_the_one_that_4_57_uses(old, tmp_path):
    old("write", tmp_path / "source", "qwen2", {}, "Qwen2TokenizerFast")
    train_and_export(
        tmp_path / "source", tmp_path, "data.template_options.chat_template='Q: {{ messages[0].content }}'"
    )
    assert old("tokens", tmp_path / "model")[1] == f"Q: {other_version.TEXT}"
