import subprocess
import sys

import pyarrow as pa
import pytest
from tokenizers import normalizers

from tailrace.config.settings import Settings
from tailrace.data import PromptStream, prompts
from tailrace.errors import InputError
from tailrace.run.prompts import choose_validation_prompts

TOOLS = [{"name": "add"}]  # 17 tokens


@pytest.mark.parametrize(("column", "options"), [(TOOLS, None), (None, {"tools": TOOLS})])
def test_the_limit_counts_the_whole_template_and_the_tools(column, options, save, load):
    path = save("a.parquet", [{"prompt": "x" * size, "answer": 1, "tools": column} for size in (8, 9, 10)])
    stream = PromptStream(load(path, max_tokens=32, template_options=options), seed=0, shuffle=False, epochs=1)
    assert [len(prompt.tokens) for prompt, _ in iter(stream.next, None)] == [31, 32]
    assert stream.overlong == 1
    with pytest.raises(InputError, match=r"a\.parquet: .*data\.max_prompt_tokens=30; the shortest has 31 tokens"):
        load(path, max_tokens=30, template_options=options)


def test_one_fitting_row_is_enough(save, read):
    found = read(save("a.jsonl", [{"prompt": text, "answer": 1} for text in ("long", "longer", "a")]), max_tokens=7)
    assert [prompt and prompt.row for prompt in found] == [None, None, 2]


def test_files_with_different_schemas_are_numbered_in_order(save, load):
    verl = {"prompt": [{"role": "user", "content": "a"}], "data_source": "x", "reward_model": {"ground_truth": [1]}}
    found = load(
        save("a.parquet", [verl, verl | {"data_source": "y"}]),
        save("b.parquet", [{"prompt": "b", "answer": 2}]),
        save("c.csv", "answer,prompt,data_source\n\n3,c,z\n"),
    )
    assert [(p.row, p.text, p.data_source, p.ground_truth) for p in map(found.get, range(len(found)))] == [
        (0, "a", "x", [1]),
        (1, "a", "y", [1]),
        (2, "b", "default", "2"),
        (3, "c", "z", "3"),
    ]
    assert found.sources == {"x", "y", "z", "default"}
    with pytest.raises(IndexError):
        found.get(-1)


def test_a_large_file_of_one_repeated_prompt_is_read_as_it_is_needed(save, load, tokenizer, monkeypatch):
    size = prompts.CHECK_ALL_ROWS + 1
    columns = {
        "prompt": ["same"] * (size - 1) + [None],
        "answer": range(size),
        "data_source": ["a"] * (size - 1) + ["b"],
    }
    path = save("big.parquet", pa.table(columns))
    calls, apply = [], tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(a) or apply(*a, **k))

    found = load(path)
    assert (len(found), found.sources, len(calls)) == (size, {"a", "b"}, 2)
    assert [(p.row, p.ground_truth) for p in map(found.get, (70_000, 3))] == [(70_000, "70000"), (3, "3")]
    with pytest.raises(InputError, match=rf"big\.parquet: row {size}: no prompt"):
        found.get(size - 1)

    monkeypatch.setattr(prompts, "FIT_ROWS", 10)
    with pytest.raises(InputError, match="the shortest of 10 evenly spaced rows has 10 tokens"):
        load(path, max_tokens=9)


def test_the_fingerprint_follows_content_and_order_but_not_names(save, load):
    a, b = save("a.csv", "prompt,answer\na,1\n"), save("b.csv", "prompt,answer\na,2\n")
    assert load(a).fingerprint == load(save("moved.csv", "prompt,answer\na,1\n")).fingerprint
    assert len({load(*paths).fingerprint for paths in ([a], [b], [a, b], [b, a])}) == 4


def test_changing_a_prompt_does_not_change_the_set(save, load):
    found = load(save("a.jsonl", [{"prompt": "a", "answer": [1]}]))
    found.get(0).ground_truth.append(2)
    assert found.get(0).ground_truth == [1]


def test_importing_loads_neither_torch_nor_transformers():
    code = "import sys, tailrace.data; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


BLANKS = [{"answer": blank} for blank in (None, "", " ", float("nan"), [], [""])]
BLANKS += [{}, {"reward_model": {"style": "rule"}}, {"reward_model": {"ground_truth": ""}}]


def test_blank_answers_are_skipped_and_counted(save, load, caplog):
    rows = [*BLANKS, *[{"answer": 0}] * 10, {"prompt": "long" * 99, "answer": 1}]
    found = load(save("a.jsonl", [{"prompt": "a"} | row for row in rows]))
    stream = PromptStream(found, seed=0, shuffle=False, epochs=1)
    assert [prompt.row for prompt, _ in iter(stream.next, None)] == list(range(9, 19))
    assert (stream.blank, stream.overlong) == (9, 1)

    assert [prompt.row for prompt in choose_validation_prompts(Settings(), found)] == list(range(9, 19))
    assert "9 of 20 validation prompts have a blank answer" in caplog.text
    assert "1 of 20 validation prompts exceed" in caplog.text


def test_blank_responses_are_skipped(save, read):
    rows = [{"prompt": "a", "said": said} for said in ("b", "", ["c", None])]
    found = read(save("a.jsonl", rows), response_key="said", require_answer=False)
    assert [prompt and prompt.responses for prompt in found] == [["b"], None, ["c"]]


def test_data_with_mostly_blank_answers_is_refused(save, load):
    good = save("good.csv", "prompt,answer\n" + "a,1\n" * 9)
    with pytest.raises(InputError, match=r"a\.csv: line 3: no answer in 'answer'.* 2 of 3 rows of .*a\.csv are blank"):
        load(good, save("a.csv", "prompt,answer\na,1\nb,\nc,\n"))


def test_the_blank_answers_of_a_large_file_are_sampled_from_all_of_it(save, load, monkeypatch):
    monkeypatch.setattr(prompts, "CHECK_ALL_ROWS", 20)
    monkeypatch.setattr(prompts, "CHECK_FIRST_ROWS", 20)
    assert len(load(save("a.csv", "prompt,answer\n" + "a,\n" * 20 + "a,1\n" * 180))) == 200
    with pytest.raises(InputError, match="of 20 sampled rows"):
        load(save("b.csv", "prompt,answer\n" + "a,1\n" * 20 + "a,\n" * 180))


@pytest.mark.parametrize("size", [300_000, 20_000_000])
def test_a_huge_prompt_is_skipped_without_being_tokenised(size, save, read, tokenizer, monkeypatch):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k))
    found = read(save("a.jsonl", [{"prompt": text, "answer": 1} for text in ("x" * size, "a")]))
    assert [prompt and prompt.text for prompt in found] == [None, "a"]
    assert max(lengths) <= 2**17


def test_a_prompt_of_many_characters_that_fits_is_kept(save, read, tokenizer):
    tokenizer.add_tokens(["=" * 500])
    path = save("a.jsonl", [{"prompt": "=" * 500 * count, "answer": 1} for count in (994, 995)])
    assert [prompt and len(prompt.tokens) for prompt in read(path, max_tokens=1000)] == [1000, None]

    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    assert len(read(save("b.jsonl", [{"prompt": "a" + " " * 300_000, "answer": 1}]), max_tokens=7)[0].tokens) == 7

    trims = {"chat_template": "{{ messages[0].content | trim }}"}
    assert read(save("c.jsonl", [{"prompt": "a" + "\n" * 10**7, "answer": 1}]), template_options=trims)[0]


def test_the_fingerprint_is_that_of_the_first_release(save, load):
    found = load(save("a.csv", "prompt,answer\na,1\nprompt,answer\n"), save("b.jsonl", '{"prompt": "b", "answer": 2}'))
    assert (len(found), found.fingerprint) == (3, "28955aa77470f456151954286e935b6f5b7bb6a07b9e5a142c194d8855752435")
