"""Rows for `algorithm=sft` and `algorithm=dpo`: which tokens are trained on, and in which context."""

import json
import re

import pytest

from tailrace.data import PromptSet, PromptStream
from tailrace.data.transcripts import TranscriptSet
from tailrace.errors import InputError
from tailrace.model.chat import end_of_turn_token
from tailrace.rollout.dataset import given_group
from tests import tiny
from tests.data.templates import GEMMA, LLAMA3, MISTRAL, QWEN3, R1, tokenizer_with

END = "<|im_end|>"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def asked(text):
    return f"<|im_start|>user\n{text}{END}\n<|im_start|>assistant\n"


@pytest.fixture
def opened(tmp_path):
    def open_rows(rows, template=tiny.CHATML, **options):
        (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        tokenizer = tokenizer_with(template)
        stops = {tokenizer.eos_token_id, end_of_turn_token(tokenizer, {})} - {None}
        usual = {"max_tokens": 2000, "max_response_tokens": 200, "require_answer": False, "stop_tokens": stops}
        return TranscriptSet([str(file)], tokenizer, **usual | options), tokenizer

    return open_rows


@pytest.fixture
def turns(opened):
    """The context and the text of each stretch of loss tokens, response by response."""

    def of(row, template=tiny.CHATML, **options):
        rows, tokenizer = opened([row], template, **options)
        group = given_group(rows.get(0), 0)
        texts = [tokenizer.decode(segment.tokens) for segment in group.segments]
        found = []
        for own in group.loss_segments():
            for index in own:
                if group.segments[index].parent in own:
                    found[-1] = found[-1][0], found[-1][1] + texts[index]
                else:
                    found.append(("".join(texts[each] for each in group.path(index)[:-1]), texts[index]))
        return found

    return of


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.CHATML, [f"A{END}", f"B{END}"]),
        (QWEN3, [f"<think>\n\n</think>\n\nA{END}", f"<think>\n\n</think>\n\nB{END}"]),
        (LLAMA3, ["A<|eot_id|>", "B<|eot_id|>"]),
        (GEMMA, ["A<end_of_turn>", "B<end_of_turn>"]),
        (MISTRAL, [" A</s>", " B</s>"]),
    ],
    ids=["chatml", "qwen3", "llama3", "gemma", "mistral"],
)
def test_each_turn_is_trained_after_the_prompt_that_would_ask_for_it(turns, template, expected):
    messages = chat("a", "A", "b", "B", "thanks", system="Be brief.")
    render = tokenizer_with(template).apply_chat_template
    contexts = [render(messages[:place], add_generation_prompt=True, tokenize=False) for place in (2, 4)]
    assert all("Be brief." in context for context in contexts)
    assert turns({"messages": messages}, template) == list(zip(contexts, expected, strict=True))


def test_a_transcript_is_a_chain_unless_the_template_rewrites_it(opened, turns):
    row = {"messages": chat("a", "<think>\nhm\n</think>\n\nA", "b", "<think>\nso\n</think>\n\nB")}
    assert [segment.parent for segment in opened([row])[0].get(0).segments] == [None, 0, 1, 2]
    assert [segment.parent for segment in opened([row], QWEN3)[0].get(0).segments] == [None, 0, 0, 2]
    assert turns(row, QWEN3) == [
        (asked("a"), f"<think>\nhm\n</think>\n\nA{END}"),
        (f"{asked('a')}A{END}\n{asked('b')}", f"<think>\nso\n</think>\n\nB{END}"),
    ]


def test_thoughts_fit_the_generation_prompt(turns):
    row = {"messages": chat("a", "<think>\nhm\n</think>\n\nA", "b", "B")}
    assert [text for _, text in turns(row, R1)] == ["hm\n</think>\n\nA<|endoftext|>", "\n</think>\n\nB<|endoftext|>"]
    off = {"enable_thinking": False}
    expected = [(f"{asked('b')}<think>\n\n</think>\n\n", f"B{END}")]
    assert turns({"messages": chat("b", "B")}, QWEN3, template_options=off) == expected
    with pytest.raises(InputError, match="has thoughts, but the generation prompt closes them"):
        turns(row, QWEN3, template_options=off)


def test_tool_calls_are_trained_and_results_are_not(turns):
    openai = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [*chat("a"), {"role": "assistant", "content": None, "tool_calls": [openai]}]
    messages += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "A"}]
    speakers = {"human": "a", "function_call": json.dumps(CALL["function"]), "observation": "2", "gpt": "A"}
    sharegpt = [{"from": speaker, "value": text} for speaker, text in speakers.items()]
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    for template, lead in ((QWEN3, "<think>\n\n</think>\n\n"), (tiny.CHATML, "")):  # the second knows no tools
        found = turns({"messages": messages, "tools": TOOLS}, template)
        assert [text for _, text in found] == [f"{lead}{call}{END}", f"{lead}A{END}"]
        assert '"add"' in found[0][0]
        assert re.search(f"{re.escape(call)}.*<tool_response>\\s*2", found[1][0], re.DOTALL)
        assert turns({"conversations": sharegpt, "tools": json.dumps(TOOLS)}, template) == found


def test_calls_that_the_template_would_drop_are_spelled(turns):
    messages = [*chat("a"), {"role": "assistant", "tool_calls": [CALL]}]
    ((_, text),) = turns({"messages": messages, "tools": TOOLS}, "{{ tools | tojson }}" + tiny.CHATML)
    assert text == f"<tool_call>{json.dumps(CALL['function'])}</tool_call>{END}"


def test_where_no_turn_is_closed_the_stop_token_that_opens_the_next_ends_it(turns):
    template = "{% for each in messages %}<|{{ each.role | title }}|>{{ each.content }}{% endfor %}"
    template += "{{ '<|Assistant|>' if add_generation_prompt }}"
    stops = tokenizer_with(None).convert_tokens_to_ids(["<|endoftext|>", "<|User|>"])
    found = turns({"messages": chat("a", "A", "b", "B")}, template, stop_tokens=stops)
    assert [text for _, text in found] == ["A<|User|>", "B<|User|>"]


def test_only_the_completion_is_trained(turns):
    assert turns({"prompt": "a", "completion": f"A{END}"}) == [(asked("a"), f"A{END}")]
    assert turns({"question": "a", "answer": 7}, prompt_key="question", completion_key="answer")[0][1] == f"7{END}"
    expected = [(f"{asked('a')}A{END}\n{asked('b')}", f"B{END}")]
    messages = chat("a", "A", "b", "B")
    assert turns({"prompt": messages[:3], "completion": messages[3:]}) == expected
    messages[1]["weight"] = 0
    assert turns({"messages": messages}) == expected


def test_a_base_model_takes_text_and_is_told_what_messages_need(turns):
    assert turns({"prompt": "2+2=", "completion": " 4\n"}, None) == [("2+2=", " 4\n<|endoftext|>")]
    with pytest.raises(InputError, match=r"no chat template.*data.template_options.chat_template"):
        turns({"messages": chat("a", "A")}, None)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "AB", "rejected": "AC"},
        {"prompt": chat("a"), "chosen": chat("a", "AB")[1:], "rejected": chat("a", "AC")[1:]},
        {"chosen": chat("a", "AB"), "rejected": chat("a", "AC")},
        {"prompt": "a", "chosen": chat("a", "AB"), "rejected": chat("a", "AC"), "messages": chat("a", "AB")},
        {"prompt": chat("a"), "chosen": {"from": "gpt", "value": "AB"}, "rejected": {"from": "gpt", "value": "AC"}},
    ],
)
def test_a_pair_shares_its_prompt(opened, turns, row):
    assert turns(row, pairs=True) == [(asked("a"), f"AB{END}"), (asked("a"), f"AC{END}")]
    prompt = opened([row], pairs=True)[0].get(0)
    assert [(segment.parent, segment.response) for segment in prompt.segments] == [(None, None), (0, 0), (0, 1)]
    assert prompt.responses == ["AB", "AC"]


def test_a_prompt_that_the_conversations_do_not_repeat_comes_before_them(turns):
    row = {"prompt": chat("a", "A"), "chosen": chat("b", "B"), "rejected": chat("b", "C")}
    assert {context for context, _ in turns(row, pairs=True)} == {f"{asked('a')}A{END}\n{asked('b')}"}


def test_texts_with_an_implicit_prompt_get_no_template(turns):
    found = turns({"chosen": "The sky is blue.", "rejected": "The sky is black."}, pairs=True)
    assert found == [("The sky is", f" blue.{END}"), ("The sky is", f" black.{END}")]


def test_rows_with_nothing_to_train_or_too_much_are_skipped_and_counted(opened):
    skipped = [chat("a"), chat("a", " "), chat("a", "A" * 200), chat("a" * 2000, "A"), chat("a", "A", "b" * 2000, "B")]
    rows, _ = opened([{"messages": messages} for messages in [*skipped, chat("a", "A" * 199)]])
    stream = PromptStream(rows, seed=0, shuffle=False, epochs=1)
    assert (stream.next()[0].row, stream.next(), stream.blank, stream.overlong) == (5, None, 2, 3)
    with pytest.raises(InputError, match=r"no row fits.*rollout.max_response_tokens=200"):
        opened([{"messages": skipped[2]}])
    with pytest.raises(InputError, match="no assistant turn"):
        opened([{"messages": chat("a")}])


LAYOUTS = {
    "preference pairs": {"prompt": "a", "chosen": "A", "rejected": "B"},
    "prompts and completions": {"prompt": "a", "completion": "A"},
    "chat transcripts": {"messages": chat("a", "A")},
    "ShareGPT's": {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "A"}]},
    "prompts with no responses": {"prompt": "a", "answer": "A"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_wrong_layout_is_refused_by_its_name(opened, tmp_path, name):
    for pairs in {"preference pairs": [False], "prompts with no responses": [False, True]}.get(name, [True]):
        with pytest.raises(InputError, match=f"algorithm={'dpo' if pairs else 'sft'} needs.*{name}"):
            opened([LAYOUTS[name]], pairs=pairs)
    if name != "prompts with no responses":
        with pytest.raises(InputError, match=name):
            PromptSet([str(tmp_path / "rows.jsonl")], tokenizer_with(None), max_tokens=100)


def test_a_stray_row_of_another_layout_is_refused(opened):
    with pytest.raises(InputError, match=r"line 3.*preference pairs"):
        opened([LAYOUTS["chat transcripts"]] * 2 + [LAYOUTS["preference pairs"]])


def test_a_sharegpt_turn_of_weight_0_is_only_context(turns):
    said = [("human", "a", None), ("gpt", "bad", 0), ("human", "b", None), ("gpt", "good", 1)]
    row = {"conversations": [{"from": who, "value": text, "weight": weight} for who, text, weight in said]}
    assert [text for _, text in turns(row)] == ["good" + END]


def test_a_completion_that_is_labelled_bad_is_refused(opened):
    with pytest.raises(InputError, match="line 2: its label is false"):
        opened([{"prompt": "a", "completion": "b", "label": label} for label in (True, False)])


def test_a_pair_is_never_trained_without_the_prompt_that_it_was_meant_to_have(opened):
    pair = {"chosen": "It is 18", "rejected": "It is 19"}
    with pytest.raises(InputError, match=r"no column 'questoin', which data\.prompt_key names"):
        opened([pair | {"question": "9+9?"}], pairs=True, prompt_key="questoin")
    rows, _ = opened([pair | {"prompt": text} for text in ("9+9?", "", "2*9?", "6*3?")] + [pair], pairs=True)
    assert [rows.get(row) is None for row in range(5)] == [False, True, False, False, True]


@pytest.mark.parametrize("cell", ["logo.png", "docker://python:3", {"id": 3}, None])
def test_for_a_model_of_text_a_column_image_that_holds_none_is_an_ordinary_one(tmp_path, cell):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a", "answer": 1, "image": cell}))
    assert PromptSet([str(file)], tokenizer_with(tiny.CHATML), max_tokens=99).get(0).extra_info == {"image": cell}
