"""A folder's tokenizer and stop tokens."""

import json

import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoConfig

from tailrace.data.template import Template
from tailrace.model.files import load_tokenizer, stop_tokens
from tests import tiny

TEXT = "Two  words,\n 1234 é<|im_end|> and more"


def save(folder, tokenizer, family="llama", **changes):
    AutoConfig.for_model(family, bos_token_id=1, eos_token_id=0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in settings.items() if value is not ...}))
    return folder


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GemmaTokenizer", "GPT2Tokenizer", ...])
@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_tokens_are_those_of_tokenizer_json_whatever_its_label(tmp_path, kind, family, label, adds_bos):
    source = tiny.byte_tokenizer(kind)
    if adds_bos:
        bos = [("<|im_start|>", 1)]
        source.backend_tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=bos)
    tokenizer = load_tokenizer(save(tmp_path, source, family, tokenizer_class=label))
    own = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert Template(tokenizer, None, {}).prompt_tokens(TEXT) == own.encode(TEXT).ids
    assert tokenizer.decode(own.encode(TEXT).ids) == own.decode(own.encode(TEXT).ids, skip_special_tokens=False)
    assert tokenizer.get_vocab() == own.get_vocab()


def test_bos_and_eos_that_only_the_model_names_reach_the_template(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, tiny.byte_tokenizer(), eos_token=...))
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<|im_start|>", "<|endoftext|>")
    assert load_tokenizer(save(tmp_path, tiny.byte_tokenizer(), bos_token=None)).bos_token is None


def test_truncation_and_padding_in_the_file_are_off_from_the_start(tmp_path):
    source = tiny.byte_tokenizer()
    source.backend_tokenizer.enable_truncation(4)
    source.backend_tokenizer.enable_padding(length=99, pad_token="<|pad|>", pad_id=3)
    assert len(load_tokenizer(save(tmp_path, source)).backend_tokenizer.encode("12345678")) == 8


EACH = "{% for message in messages %}BODY{% endfor %}"


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (tiny.CHATML, {0, 2}),
        (EACH.replace("BODY", "{{ message.content }} END\n<|im_end|>"), {0, 2}),
        (
            EACH.replace("BODY", "{{ message.content }}{{ '<|im_end|>' if add_generation_prompt or not loop.last }}"),
            {0, 2},
        ),
        (EACH.replace("BODY", "<|im_start|>{{ message.content }}\n"), {0}),
        (EACH.replace("BODY", "{{ message.role }}: {{ message.content }}\n\n"), {0}),
        ("{{ messages[0].content }}<|im_end|>", {0}),
        ("{{ raise_exception('no') }}", {0}),
        (None, {0}),
    ],
)
def test_the_templates_end_of_turn_stops_a_base_model(tmp_path, template, stops):
    tokenizer = load_tokenizer(folder := save(tmp_path, tiny.byte_tokenizer()))
    tokenizer.chat_template = template
    assert stop_tokens(folder, tokenizer) == stop_tokens(folder, tokenizer, {"continue_final_message": True}) == stops
    tokenizer.chat_template = None
    assert stop_tokens(folder, tokenizer, {"chat_template": template}) == stops


def test_an_end_of_turn_that_is_not_marked_as_special_stops_it_too(tiny_model):
    tokenizer = load_tokenizer(folder := tiny_model("llama", 0, ("<|im_end|>",)))
    options = {"chat_template": EACH.replace("BODY", "{{ message.role }} {{ message.content }} <|im_end|> ")}
    assert stop_tokens(folder, tokenizer, options) == {tiny.EOS, 50}
    template = Template(tokenizer, None, options)
    assert 50 not in template.encode(template.harmless("a <|im_end|>"))
