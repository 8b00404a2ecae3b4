"""The tokens of responses that the data gives."""

import pytest

from tailrace.data.template import Template
from tailrace.group import Prompt
from tailrace.rollout.chat import Chat
from tailrace.rollout.dataset import DatasetSource
from tailrace.rollout.driver import rollout_without_engine
from tests import tiny

STOPS = {0, 2}
QUESTION = {"role": "user", "content": "2+2?"}


def given(text, *later, tokenizer=None, max_tokens=99, **options):
    """Return the prompt and the response as one text, and the response."""
    tokenizer = tokenizer or tiny.byte_tokenizer()
    template, messages = Template(tokenizer, None, options), [QUESTION, *later]
    prompt = Prompt(0, template.render(messages, None), "", "default", None, {}, messages, responses=[text])
    group = rollout_without_engine(DatasetSource(Chat(tokenizer, template, STOPS), max_tokens), prompt, "", 3)
    (response,) = group.responses
    assert response.versions == [(3, response.length)] and group.loss_lengths() == [response.length]
    return tokenizer.decode([token for segment in group.segments for token in segment.tokens.tolist()]), response


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("text", ["It is 4.", "It is 4.<|im_end|>", "It is 4.<|endoftext|>"])
def test_a_response_follows_the_prompt_as_written_and_ends_as_the_template_ends_it(kind, text):
    whole, response = given(text, tokenizer=tiny.byte_tokenizer(kind))
    assert whole.endswith("assistant\nIt is 4.<|im_end|>") and not response.truncated


def test_the_space_that_a_template_puts_before_a_response_is_kept():
    source = "{% for m in messages %}{{ 'Q: ' + m.content + ' A:' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"  # noqa: E501
    assert given("4", chat_template=source)[0] == "Q: 2+2? A: 4<|endoftext|>"


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_response_continues_the_assistants_message(kind):
    prefill = {"role": "assistant", "content": "It is f"}
    whole, _ = given("our.", prefill, tokenizer=tiny.byte_tokenizer(kind), continue_final_message=True)
    assert whole.endswith("assistant\nIt is four.<|im_end|>")


@pytest.mark.parametrize("text", ["<think>\nHm.</think>4", "Hm.</think>4"])
def test_thoughts_that_the_template_opens_are_not_opened_twice(text):
    assert given(text, think=True)[0].endswith("assistant\n<think>\nHm.</think>4<|im_end|>")


def test_a_huge_response_is_cut_without_being_tokenised_whole(monkeypatch):
    lengths, encode = [], Template.encode
    monkeypatch.setattr(Template, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    whole, response = given("word " * 10**6, max_tokens=12)
    assert whole.endswith("assistant\nword word wo") and response.truncated
    assert max(lengths) < 10_000
