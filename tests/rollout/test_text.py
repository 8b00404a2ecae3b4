"""The text of a finished group, and which version wrote each part of it."""

import random
from concurrent.futures import ThreadPoolExecutor
from os.path import commonprefix

import pytest
import torch

from tailrace.data.decoder import Decoder
from tailrace.data.template import Template
from tailrace.group import Group, Prompt, Response
from tailrace.rollout.chat import Chat
from tailrace.rollout.text import fill_in_text
from tailrace.rollout.trajectory import Trajectory, as_group
from tests import tiny

STOPS = {0, 2}
KINDS = ["byte-level", "sentencepiece"]


def response(tokenizer, tokens, versions, prompt=(9,), prefill="", stop=()):
    """A token whose version is None is a tool's."""
    own = [version for version in versions if version is not None]
    trajectory = Trajectory(None, tokens, [version is not None for version in versions], [0.0] * len(own), own)
    messages = [{"role": "assistant", "content": prefill}]
    group = as_group(Prompt(0, list(prompt), messages=messages), list(prompt), [trajectory])
    fill_in_text(group, Chat(tokenizer, Template(tokenizer, None, {"continue_final_message": True}), STOPS, stop))
    return group.responses[0]


def test_the_text_ends_with_the_stop_string_and_the_loss_has_its_whole_token():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["> and more"])
    shown = response(tokenizer, tokenizer.encode("</a>7</a> and more"), [None] * 4 + [1] * 4 + [2], stop=["</a>"])
    assert (shown.text, shown.spans) == ("</a>7</a>", [(None, 4), (1, 4), (2, 1)])
    assert (shown.length, shown.versions) == (9, [(1, 4), (2, 1)])


def test_a_response_that_forked_shows_its_last_branch_with_that_branchs_versions():
    tokenizer = tiny.byte_tokenizer()
    group = Group(Prompt(0, [9], messages=[{"role": "user", "content": ""}]), [Response(versions=[(1, 3), (2, 2)])])
    root = group.add_segment(torch.tensor([9]))
    for text in ("abc", "de"):
        group.add_segment(torch.tensor(tokenizer.encode(text)), root, response=0)
    fill_in_text(group, Chat(tokenizer, Template(tokenizer, None, {}), STOPS, ()))
    assert (group.responses[0].text, group.responses[0].spans) == ("de", [(2, 2)])


def test_each_character_has_the_version_that_completed_it():
    tokenizer = tiny.byte_tokenizer()
    tokens, versions = [*tokenizer.encode("aé[t]€"), 0], [1, 1, 2, None, None, None, 2, 3, 3, 4]
    shown = response(tokenizer, tokens, versions)
    assert (shown.text, shown.spans) == ("aé[t]€", [(1, 1), (2, 1), (None, 3), (3, 1)])
    assert shown.versions == [(1, 2), (2, 2), (3, 2), (4, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_are_those_of_decoding_each_prefix(kind):
    tokenizer, draw = tiny.byte_tokenizer(kind), random.Random(0)
    decode = Decoder(tokenizer, STOPS)
    for _ in range(200):
        tokens = tokenizer.encode("".join(draw.choices(["a", " ", "é", "b€c", "d😀e", "<|im_end|>", "<think>"], k=12)))
        ends, text = sorted(draw.sample(range(1, len(tokens)), 5)), decode(tokens)
        # SentencePiece's decoder spoils a whole run of bytes that ends inside a character, so look further back too.
        expected = [max(len(commonprefix([decode(tokens[:n]), text])) for n in range(end + 1)) for end in ends]  # noqa: RUF071
        offsets = decode.offsets(tokens, text, ends)
        for offset, right, end in zip(offsets, expected, ends, strict=True):
            assert offset == right or (kind == "sentencepiece" and decode(tokens[:end]).endswith("\ufffd"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_spans_of_any_tokens_cover_the_text(kind):
    tokenizer, draw = tiny.byte_tokenizer(kind), random.Random(0)
    for _ in range(200):
        tokens = draw.choices(range(len(tokenizer) + 20), k=30)
        shown = response(tokenizer, tokens, sorted(draw.choices(range(9), k=30)), stop=["a"])
        assert sum(length for _, length in shown.spans) == len(shown.text)


def test_a_response_of_many_turns_is_decoded_in_linear_time(monkeypatch):
    decoded, decode = [], Decoder.__call__
    monkeypatch.setattr(Decoder, "__call__", lambda self, tokens: decoded.append(len(tokens)) or decode(self, tokens))
    tokenizer = tiny.byte_tokenizer()
    tokens = tokenizer.encode("é€ text" * 3200)
    assert len(tokens) == 32_000
    assert response(tokenizer, tokens, ([None] * 320 + [1] * 320) * 50).spans == [(None, 224), (1, 224)] * 50
    assert sum(decoded) <= 4 * len(tokens)


def test_only_stop_and_padding_tokens_are_left_out():
    tokenizer = tiny.byte_tokenizer()
    tokens = [*tokenizer.encode("<think>a , b n't</think><|pad|>c<|im_end|><|im_start|>d<|endoftext|>"), 999]
    assert Decoder(tokenizer, STOPS)(tokens) == "<think>a , b n't</think>c<|im_start|>d"


@pytest.mark.parametrize(
    ("prompt", "prefill", "thinking"),
    [
        ("assistant\n<think>\n", "", True),
        ("Use <think> tags.<|im_end|>\n<|im_start|>assistant\n", "", False),
        ("<think>\n\n</think>\n\n", "", False),
        ("<think>First I will consider each case", "<think>First I will consider each case", True),
    ],
)
def test_a_sample_says_whether_the_prompt_opened_the_thoughts(prompt, prefill, thinking):
    tokenizer = tiny.byte_tokenizer()
    assert response(tokenizer, [9], [0], tokenizer.encode(prompt), prefill).starts_in_thoughts == thinking


def test_one_thread_decodes_while_another_encodes():
    tokenizer = tiny.byte_tokenizer()
    decode, text = Decoder(tokenizer, STOPS), "é text" * 300
    tokens = tokenizer.encode(text)
    with ThreadPoolExecutor(1) as thread:
        decoded = [thread.submit(decode, tokens) for _ in range(200)]
        while not decoded[-1].done():
            assert tokenizer.encode(text) == tokens
    assert {future.result() for future in decoded} == {text}
