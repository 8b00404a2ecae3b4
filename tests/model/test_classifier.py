"""Reward models against transformers on each conversation alone."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tailrace.errors import InputError
from tailrace.model.classifier import Classifier, fetch_classifier
from tests import tiny

TEXTS = ["a", "b c d e f g h", "", "yes </s>", "red blue <unk>", "1 2 3"]
CONVERSATIONS = [[{"role": "user", "content": "say 1"}, {"role": "assistant", "content": text}] for text in TEXTS]
OWN_HEAD = """
from transformers import LlamaForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

class LastPosition(LlamaForSequenceClassification):
    def forward(self, input_ids, attention_mask=None):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        return SequenceClassifierOutput(logits=self.score(hidden[:, -1]))
"""


def scores(folder, conversations=CONVERSATIONS, **options):
    """Returns the number of forward passes too."""
    classifier, passes = Classifier(fetch_classifier(str(folder), **options), torch.float32, tiny.CPU), []
    classifier._network.register_forward_pre_hook(lambda *_: passes.append(1))
    return classifier.score(list(map(classifier.reader.encode, conversations))), len(passes)


@pytest.mark.parametrize(("family", "pad"), [("llama", tiny.EOS), ("llama", None), ("qwen3", 0), ("bert", 0)])
def test_a_batch_scores_as_each_conversation_alone(tmp_path, family, pad):
    tiny.save_classifier(tmp_path, family, pad_token_id=pad)
    assert scores(tmp_path) == (pytest.approx(tiny.reference_scores(tmp_path, CONVERSATIONS), abs=1e-5), 1)


def test_with_no_chat_template_it_reads_a_pair(tmp_path):
    network = tiny.save_classifier(tmp_path, "bert", pad_token_id=0)
    (tmp_path / "chat_template.jinja").unlink()
    inputs = AutoTokenizer.from_pretrained(tmp_path)("say 1", "a", return_token_type_ids=True, return_tensors="pt")
    assert scores(tmp_path)[0][0] == pytest.approx(network(**inputs).logits.item(), abs=1e-5)


def test_a_long_conversation_loses_its_middle(tmp_path):
    tiny.save_classifier(tmp_path, max_position_embeddings=6)
    shortened = [CONVERSATIONS[1][0], {"role": "assistant", "content": "f g h"}]
    assert scores(tmp_path)[0][1] == pytest.approx(tiny.reference_scores(tmp_path, [shortened])[0], abs=1e-5)


def test_its_own_code_needs_trust_and_a_head_that_padding_would_change_gets_no_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    tiny.save_classifier(folder := tmp_path / "own", pad_token_id=None)
    expected = tiny.reference_scores(folder, CONVERSATIONS)
    (folder / "head.py").write_text(OWN_HEAD)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForSequenceClassification": "head.LastPosition"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="trust_remote_code"):
        scores(folder)
    assert scores(folder, trust_remote_code=True) == (pytest.approx(expected, abs=1e-5), len(TEXTS))


def test_other_models_are_refused(tmp_path, tiny_model):
    with pytest.raises(InputError, match=r"^reward\.model: .* LlamaForCausalLM, not a sequence classifier"):
        fetch_classifier(str(tiny_model()))
    tiny.save_classifier(tmp_path, num_labels=3)
    with pytest.raises(InputError, match="has 3 labels"):
        fetch_classifier(str(tmp_path))


def test_weights_that_were_cut_short_are_refused_by_name(tmp_path):
    tiny.save_classifier(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"^reward\.model: .* has a missing or damaged model\.safetensors"):
        fetch_classifier(str(tmp_path))
