import json

import pytest
from msgspec.structs import replace

from tailrace.errors import InputError
from tailrace.group import Prompt

FORMATS = ["parquet", "jsonl", "json", "csv", "tsv"]
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": 'Say "hi",\nplease'}]


def verl_row(truth, **columns):
    reward_model = {"style": "rule", "ground_truth": truth}
    return {"data_source": "openai/gsm8k", "prompt": CHAT, "ability": "math", "reward_model": reward_model, **columns}


def understood(prompts):
    """Leaves out how each row was stored, which only a reward function in TRL's form is told."""
    return [replace(prompt, plain=False, columns={}) for prompt in prompts]


@pytest.mark.parametrize("suffix", FORMATS)
def test_verl_rows_are_the_same_in_every_format(suffix, save, read, tokenizer):
    rows = [verl_row("007", extra_info={"index": 0}), verl_row("18.0", extra_info={"split": "a"}), verl_row("3")]
    tokens = tokenizer.encode('s:Be brief|u:Say "hi",\nplease|a:')
    nulls = {"index": None, "split": None} if suffix == "parquet" else {}  # which gives each object all the keys
    assert understood(read(save(f"a.{suffix}", rows))) == [
        Prompt(0, tokens, 'Say "hi",\nplease', "openai/gsm8k", "007", nulls | {"index": 0}, CHAT),
        Prompt(1, tokens, 'Say "hi",\nplease', "openai/gsm8k", "18.0", nulls | {"split": "a"}, CHAT),
        Prompt(2, tokens, 'Say "hi",\nplease', "openai/gsm8k", "3", {}, CHAT),
    ]


@pytest.mark.parametrize("suffix", FORMATS)
def test_plain_rows_are_the_same_in_every_format(suffix, save, read, tokenizer):
    rows = [{"q": "9+9", "a": 18.0, "level": 1}, {"q": "5/2", "a": 2.5, "data_source": "sums"}]
    nulls = {"level": None} if suffix == "parquet" else {}
    assert understood(read(save(f"a.{suffix}", rows), prompt_key="q", answer_key="a")) == [
        Prompt(
            0, tokenizer.encode("u:9+9|a:"), "9+9", "default", "18", {"level": 1}, [{"role": "user", "content": "9+9"}]
        ),
        Prompt(1, tokenizer.encode("u:5/2|a:"), "5/2", "sums", "2.5", nulls, [{"role": "user", "content": "5/2"}]),
    ]


def test_plain_scalar_answers_become_text_and_verl_answers_stay(save, read):
    answers = [18, 18.0, "18", 0, 1200.0, 1e-7, 10**30, False, "[1, 2]", [1, 2], {"a": None}]
    plain = read(save("a.jsonl", [{"prompt": "a", "answer": answer} for answer in answers]), require_answer=False)
    expected = ["18", "18", "18", "0", "1200", "0.0000001", "1" + "0" * 30, "False", "[1, 2]", [1, 2], {"a": None}]
    assert [prompt.ground_truth for prompt in plain] == expected
    verl = read(save("b.jsonl", map(verl_row, answers)), require_answer=False)
    assert [prompt.ground_truth for prompt in verl] == answers


def test_a_named_answer_column_wins_over_reward_model(save, read):
    path = save("a.jsonl", [verl_row("1", answer="2", solution="3")])
    assert read(path)[0].ground_truth == "1"
    assert read(path, answer_key="solution")[0].ground_truth == "3"


def test_answers_may_be_optional(save, read):
    assert read(save("a.csv", "prompt\nhello\n"), require_answer=False)[0].ground_truth is None


@pytest.mark.parametrize(
    "text", ["[1, 2] is what?", '[{"a": 1}]', "[{x}] has which 'role': this?", '[{"from": "Rome", "value": 1}]']
)
def test_text_that_starts_like_json_is_still_text(text, save, read):
    assert read(save("a.csv", [{"prompt": text, "answer": 1}]))[0].text == text


def test_text_parts_are_joined_and_a_tool_call_needs_no_content(save, read, tokenizer):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "tool", "content": "c"},
    ]
    (prompt,) = read(save("a.jsonl", [{"prompt": messages, "answer": 1}]))
    assert (tokenizer.decode(prompt.tokens), prompt.text) == ("<s>u:ab|a:|t:c|a:", "ab")


def test_a_missing_column_lists_the_columns_and_names_the_setting(save, load):
    path = save("a.parquet", [{"question": "a", "solution": "b"}])
    with pytest.raises(InputError, match=r"a\.parquet: no column 'prompt'.*'question', 'solution'.*data\.prompt_key"):
        load(path)
    with pytest.raises(InputError, match=r"a\.parquet: no column 'answer'.*'question', 'solution'.*data\.answer_key"):
        load(path, prompt_key="question")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": None}, "no prompt in 'prompt'"),
        ({"prompt": " "}, "no prompt in 'prompt'"),
        ({"prompt": []}, "no prompt in 'prompt'"),
        ({"prompt": CHAT[1]}, "'prompt' must be text or a list of messages"),
        ({"prompt": ["a"]}, "a message needs a 'role'"),
        ({"prompt": [{"role": "user"}]}, "a message needs a 'role' and text"),
        ({"prompt": str(CHAT)}, "'prompt' is not valid JSON"),
        ({"prompt": "\ud83d"}, ".*surrogates not allowed"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "its messages have 1 empty image part"),
        ({"prompt": [{"role": "robot", "content": "a"}]}, "the chat template refuses it: unknown role"),
        ({"images": ["a.png"]}, "it has images"),
        ({"prompt": json.dumps(CHAT[1])}, "'prompt' must be text or a list of messages"),
        ({"prompt": json.dumps({"messages": CHAT})}, "'prompt' must be text or a list of messages"),
        ({"prompt": str([{"from": "human", "value": "a"}])}, "'prompt' is not valid JSON"),
        ({"prompt": [{"from": "narrator", "value": "a"}]}, "a ShareGPT turn must be from"),
        ({"answer": {"text": "a"}}, "a built-in scorer needs text, a number or a list"),
        ({"answer": [["a"]]}, "a built-in scorer needs text, a number or a list"),
        ({"answer": "\ud83d"}, ".*surrogates not allowed"),
        ({"extra_info": [1]}, "'extra_info' must be an object"),
    ],
)
def test_a_broken_row_is_refused_at_the_start(change, message, save, load):
    good = {"prompt": "a", "answer": 1}
    with pytest.raises(InputError, match=rf"b\.jsonl: line 2: {message}"):
        load(save("a.jsonl", [good]), save("b.jsonl", [good, good | change]))


@pytest.mark.parametrize(
    ("text", "extra_info"),
    [("PROMPT,Answer,Level\nask,7,1\n", {"Level": 1}), ("Answer,prompt,answer\n1,ask,7\n", {"Answer": 1})],
)
def test_capitals_in_the_header_make_no_difference(save, read, text, extra_info):
    (prompt,) = read(save("a.csv", text))
    assert (prompt.text, prompt.ground_truth, prompt.extra_info) == ("ask", "7", extra_info)


@pytest.mark.parametrize("require_answer", [True, False])
@pytest.mark.parametrize("row", [{"prompt": "a", "answer": 1}, verl_row("1")], ids=["plain", "verl"])
@pytest.mark.parametrize(
    ("named", "setting"),
    [
        ({"answer_key": "anwser"}, "data.answer_key"),
        ({"prompt_key": ["anwser", "qeustion"]}, "data.prompt_key"),
        ({"response_key": "anwser"}, "distill.response_key"),
    ],
)
def test_a_column_that_was_named_must_exist(named, setting, row, require_answer, save, load):
    with pytest.raises(InputError, match=rf"a\.jsonl: no column 'anwser'.*{setting}"):
        load(save("a.jsonl", [row]), require_answer=require_answer, **named)


def test_a_named_answer_must_be_in_each_plain_file_and_in_some_row(save, load):
    good = save("a.csv", "prompt,gold\na,1\n")
    with pytest.raises(InputError, match=r"b\.csv: no column 'gold'"):
        load(good, save("b.csv", "prompt,glod\na,1\n"), answer_key="gold", require_answer=False)
    with pytest.raises(InputError, match=r"c\.csv: the column 'gold' .* is blank in all rows"):
        load(good, save("c.csv", "prompt,gold\na,\n"), answer_key="gold", require_answer=False)


def test_a_named_column_may_be_in_the_other_files_of_the_run(save, read):
    verl, plain = save("a.jsonl", [verl_row("1")]), save("b.csv", "Question,gold\na,2\n")
    keys = {"prompt_key": ["prompt", "question"], "answer_key": "gold"}
    assert [prompt.ground_truth for prompt in read(verl, plain, **keys)] == ["1", "2"]
    assert read(verl, other_paths=[plain], **keys)[0].ground_truth == "1"


def test_the_names_of_a_list_are_alternatives(save, read):
    assert read(save("a.jsonl", [verl_row("1")]), prompt_key=["prompt", "question"])[0].ground_truth == "1"


def test_the_answer_may_be_the_prompts_own_column(save, read):
    assert read(save("a.csv", "prompt\ncopy\n"), answer_key="prompt", require_answer=False)[0].ground_truth == "copy"


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_null_key_of_extra_info_is_none(suffix, save, read):
    extra_info = {"hint": None, "more": {"deep": None}, "index": 1}
    assert read(save(f"a.{suffix}", [verl_row("1", extra_info=extra_info)]))[0].extra_info == extra_info


@pytest.mark.parametrize("suffix", FORMATS)
def test_sharegpt_turns_are_messages(suffix, save, read):
    turns = [{"from": "system", "value": "Be brief"}, {"value": CHAT[1]["content"], "from": "human"}]
    for prompt in (turns, json.dumps(turns)):
        assert read(save(f"a.{suffix}", [{"prompt": prompt, "answer": 1}]))[0].messages == CHAT


@pytest.mark.parametrize("last", [{"role": "assistant", "content": "It is"}, {"from": "gpt", "value": "It is"}])
def test_a_prompt_that_ends_with_the_assistant_is_refused_unless_it_is_continued(last, save, load):
    path = save("a.jsonl", [{"prompt": CHAT, "answer": 1}, {"prompt": [*CHAT, last], "answer": 1}])
    hints = r"data\.template_options\.continue_final_message.*distill\.response_key"
    with pytest.raises(InputError, match=rf"a\.jsonl: line 2: the last message .* is the assistant's.*{hints}"):
        load(path)
    prompt = load(path, template_options={"continue_final_message": True}).get(1)
    assert prompt.messages[-1] == {"role": "assistant", "content": "It is"}


def test_a_built_in_scorer_gets_the_accepted_answers_that_are_not_blank(save, read):
    rows = [verl_row(["Paris", "", None, 2]), {"prompt": "a", "answer": ["Paris"]}]
    assert [prompt.ground_truth for prompt in read(save("a.jsonl", rows))] == [["Paris", 2], ["Paris"]]
