import bz2
import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace.data import PromptStream
from tailrace.errors import InputError

JSONL = '{"prompt": "Café, two?\\nSay", "answer": 2}\n{"prompt": "Bond?", "answer": "007"}\n'
CSV = 'prompt,answer\n"Café, two?\nSay",2\nBond?,007\n'

SAVED = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "no-last-newline.ndjson": JSONL.strip(),
    "lines.json": JSONL,
    "list.json": "\ufeff\r\n[" + JSONL.strip().replace("\n", ",\r\n") + "]",
    "nan.jsonl": JSONL.replace("}", ', "tools": NaN, "data_source": NaN, "extra_info": NaN, "reward_model": NaN}'),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "members.jsonl.gz": b"".join(map(gzip.compress, JSONL.encode().splitlines(keepends=True))),
    "a.json.bz2": bz2.compress(JSONL.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "quoted.tsv": 'prompt\tanswer\n"Café, two?\nSay"\t2\nBond?\t007\n',
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "UPPER.CSV": CSV,
    "blank-rows.csv": '\n,\nprompt,answer\n\n"Café, two?\nSay",2\n,\nBond?,007\n\n',
    "semicolons.csv": 'prompt;answer\n"Café, two?\nSay";2\nBond?;007\n',
    "declared.csv": 'sep=|\r\nprompt|answer\n"Café, two?\nSay"|2\nBond?|007\n',
    "index-column.csv": ',prompt,answer\n0,"Café, two?\nSay",2\n1,Bond?,007\n',
    "trailing-separator.csv": 'prompt,answer,\n"Café, two?\nSay",2,\nBond?,007,,\n',
    "spaces.csv": 'answer, prompt\n2, "Café, two?\nSay"\n007, Bond?\n',
    "padded-header.csv": CSV.replace("prompt,answer", "prompt , answer"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_prompts(name, save, read):
    found = [(p.row, p.text, p.ground_truth, p.extra_info) for p in read(save(name, SAVED[name]))]
    assert found == [(0, "Café, two?\nSay", "2", {}), (1, "Bond?", "007", {})]


BROKEN = {
    "cut.jsonl": ('{"prompt": "a", "answer": 1}\n\n{"prompt": "b', "line 3: invalid JSON"),
    "open.jsonl": ('{"prompt": "a"\n{"prompt": "b"}\n', "line 1: invalid JSON at column 15"),
    "scalar.jsonl": ('{"prompt": "a", "answer": 1}\n7\n', "line 2: a row must be a JSON object, not 7"),
    "comma.json": ('[\n{"prompt": "a", "answer": 1}\n{"prompt": "b"}]', "line 3: invalid JSON"),
    "texts.json": ('["a", "b"]', "row 1: a row must be a JSON object"),
    "wide.csv": ('prompt,answer\n"a\nb",1\nc,1,200\n', "line 4: 3 cells, but the header .* has 2"),
    "narrow.csv": ("prompt,answer\na,1\nb\n", "line 3: 1 cells"),
    "quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: unbalanced quotes"),
    "decimal.csv": ("prompt;answer\na;1\nb;2,5\n", "line 3: '2,5' may have a decimal comma"),
    "decimal.tsv": ("prompt\tAnswer\na\t1\nb\t2,5\n", "line 3: '2,5' may have a decimal comma"),
    "stray.tsv": ('prompt\tanswer\n"a\t1\nb\t2\nc 5"\t3\n', "line 2: a quote opens here and closes on line 4"),
    "stray-last.tsv": ('answer\tprompt\n1\t"a\n\n2\tb"\n', "line 2: a quote opens here and closes on line 4"),
    "swapped.csv": ("prompt,answer\na,1\nanswer,prompt\n2,b\n", "line 3: the header is repeated with its columns in"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "cannot be decompressed"),
    "plain.jsonl.gz": (JSONL, "cannot be read: Not a gzipped file"),
    "plain.csv.xz": (CSV, "cannot be decompressed"),
    "plain.csv.zst": (CSV, "cannot be read"),
    "text.arrow": (JSONL, ""),
    "twice.parquet": (pa.table([["a"], ["b"]], ["prompt", "prompt"]), "it has the column 'prompt' more than once"),
    "long-number.jsonl": ('\n{"prompt": "a", "answer": ' + "1" * 5000 + "}", "line 2: .*4300 digits"),
    "twice.csv": ("prompt,answer,answer\na,1,2\n", "the header names the column 'answer' more than once"),
    "windows.csv": (CSV.encode("cp1252"), "line 2 is not UTF-8 text"),
    "utf16.jsonl": (JSONL.encode("utf-16"), "line 1 is not UTF-8 text"),
    "empty.jsonl": ("\n", "the file has no rows"),
    "empty.csv": ("", "the file has no rows"),
    "header.csv": ("prompt,answer\n", "the file has no rows"),
    "empty.parquet": (pa.table({"prompt": pa.array([], pa.string())}), "the file has no rows"),
    "text.parquet": (JSONL, ".*not a parquet file"),
    "sheet.xlsx": (b"PK", "unknown format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_the_cause(name, save, load):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}: {message}"):
        load(save(name, content))


def test_a_missing_file_is_refused(tmp_path, load):
    with pytest.raises(InputError, match=r"gone\.parquet: cannot be read: No such file"):
        load(str(tmp_path / "gone.parquet"))


def test_a_unicode_line_separator_does_not_end_a_row(save, read):
    assert read(save("a.jsonl", '{"prompt": "a\u2028b", "answer": 1}'))[0].text == "a\u2028b"


def test_a_csv_cell_may_be_very_long(save, read):
    assert len(read(save("a.csv", [{"prompt": "a", "answer": "x" * 200_000}]))[0].ground_truth) == 200_000


def test_a_csv_column_is_numbers_only_when_that_loses_nothing(save, read):
    prompts = read(save("a.csv", "prompt,answer,level,version\n12,18.0,3,1.10\n13,2.5,,2.0\n"))
    assert [(p.text, p.ground_truth, p.extra_info) for p in prompts] == [
        ("12", "18", {"level": 3, "version": "1.10"}),
        ("13", "2.5", {"version": "2.0"}),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt\tanswer\na 5" nail\t1\na 6" nail\t1,000\n', [('a 5" nail', "1"), ('a 6" nail', "1,000")]),
        ('answer\tprompt\n1\t"def f():\n\treturn 1"\n', [("def f():\n\treturn 1", "1")]),
        ("prompt\tanswer\tids\n2,5\t1\t3,4\n", [("2,5", "1")]),
        ("prompt\nyes, or no\n", [("yes, or no", None)]),
    ],
)
def test_a_tsv_that_is_not_ambiguous_is_read(text, expected, save, read):
    assert [(p.text, p.ground_truth) for p in read(save("a.tsv", text), require_answer=False)] == expected


@pytest.mark.parametrize("header", ["prompt,answer,level", '\ufeff"prompt","answer","level"', "Prompt, Answer, Level,"])
def test_a_repeated_header_is_skipped_and_keeps_its_number(header, save, load):
    prompts = load(save("a.csv", f"prompt,answer,level\na,1,5\n{header}\nb,2,6\n"))
    stream = PromptStream(prompts, seed=0, shuffle=False, epochs=1)
    found = [(p.row, p.text, p.extra_info) for p, _ in iter(stream.next, None)]
    assert found == [(0, "a", {"level": 5}), (2, "b", {"level": 6})]
    assert (stream.overlong, stream.blank) == (0, 0)


@pytest.mark.parametrize("depth", [101, 900, 100_000])
@pytest.mark.parametrize("column", ["prompt", "answer", "tools", "extra_info", "reward_model", "data_source", "other"])
def test_deep_json_is_refused_in_one_line(column, depth, save, load):
    deep = '[{"role": ' + "[" * depth + "]" * depth + "}]"
    row = {"prompt": "a", "answer": 1, column: "DEEP"}
    line = json.dumps(row).replace('"DEEP"', deep)
    paths = [save("a.jsonl", line), save("a.json", f"[{line}]")]
    if column in ("prompt", "tools", "extra_info", "reward_model"):  # which may be JSON text
        paths += [save(f"text.{suffix}", [row | {column: deep}]) for suffix in ("csv", "parquet")]
    for path in paths:
        with pytest.raises(
            InputError, match=r"^\S+: (line|row) [12]: lists and objects are nested more than 100 deep$"
        ):
            load(path)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "csv"])
def test_a_file_is_not_read_again_after_the_start(suffix, save, load):
    path = save(f"a.{suffix}", [{"prompt": "first", "answer": 1}])
    prompts = load(path)
    with Path(path).open("r+b") as file:  # in place, which a memory map would show
        size = len(file.read())
        file.seek(0)
        file.write(b"x" * size)
    assert prompts.get(0).text == "first"


def test_the_row_groups_of_a_parquet_file_stay_in_order(tmp_path, read):
    pq.write_table(pa.table({"prompt": ["a"] * 50, "answer": range(50)}), tmp_path / "a.parquet", row_group_size=3)
    assert [prompt.ground_truth for prompt in read(str(tmp_path / "a.parquet"))] == list(map(str, range(50)))
