"""Rows from Python, in the real libraries' own tables, against the same rows in a file."""

import io
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from tailrace.config import dump_settings, load_settings, public_settings
from tailrace.data.tables import open_entry
from tailrace.errors import InputError

ROWS = [
    {"prompt": [{"role": "user", "content": f"add {n}"}], "answer": n, "data_source": "ab"[n % 2]}
    | {"tests": [n, 1], "note": None if n == 1 else "fine", "meta": {"level": n / 4}}
    for n in range(4)
]
FORMS = {
    "list": lambda: ROWS,
    "arrow": lambda: pa.concat_tables([pa.Table.from_pylist(ROWS[-1:] + ROWS[:1]), pa.Table.from_pylist(ROWS[1:])])[1:],
    "pandas": lambda: pd.DataFrame(ROWS, index=[7, 7, 2, 1]),
    "pandas with arrays": lambda: pa.Table.from_pylist(ROWS).to_pandas(),
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "selection": lambda: datasets.Dataset.from_list(ROWS[::-1] * 2).select([3, 6, 1, 0]).with_format("numpy"),
}


def entries(value):
    return load_settings({"data": {"train": value}}).data.train


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_the_prompts_of_a_file_and_any_form_resumes_another(form, save, load, read):
    assert read(*entries(FORMS[form]())) == read(save("rows.jsonl", ROWS))
    assert load(*entries(FORMS[form]())).fingerprint == load(*entries(ROWS)).fingerprint
    assert load(*entries(ROWS[::-1])).fingerprint != load(*entries(ROWS)).fingerprint


def test_tables_and_files_mix(save, load):
    prompts = load(*entries([ROWS[:1], save("rows.jsonl", ROWS), pd.DataFrame(ROWS[:2])]))
    assert prompts.entry_rows == [range(1), range(1, 5), range(5, 7)]


def test_values_arrive_as_a_file_would_give_them(read):
    frame = pd.DataFrame({"prompt": ["a", "b"], "answer": [1, "x"], "share": np.float32([0.1, np.nan])})
    found = [(prompt.ground_truth, prompt.extra_info["share"]) for prompt in read(*entries(frame))]
    assert found == [("1", 0.1), ("x", None)]


def test_images_stay_as_they_are():
    image = Image.new("RGB", (3, 2), "teal")
    for table in ([{"image": image}], datasets.Dataset.from_list([{"image": image}])):
        (file,) = open_entry(*entries(table), "answer", training=True)
        assert Image.open(io.BytesIO(file.rows[0]["image"]["bytes"])).tobytes() == image.tobytes()


def test_the_rows_are_in_no_record_and_go_to_no_worker(tmp_path, load):
    settings, label = load_settings({"data": pd.DataFrame(ROWS)}), "<in memory: DataFrame of 4 rows>"
    assert public_settings(settings)["data"]["train"] == [label]
    assert b"pandas" not in pickle.dumps(settings)
    (tmp_path / "config.yaml").write_text(dump_settings(settings))
    with pytest.raises(InputError, match=f"data.train was {label}, .* give those rows again"):
        load(*load_settings(tmp_path / "config.yaml").data.train)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ROWS[0], "text"], "row 2: a row must be a mapping"),
        (lambda: [ROWS[0] | {"seen": {1}}], "row 1: a value of the type set is not supported"),
        (lambda: [{"question": "?", "answer": 1}], r"data\.train <in memory: list of 1 rows>: no column 'prompt'"),
        (lambda: pd.DataFrame([[1, 2]], columns=["prompt", "prompt"]), "'prompt' more than once"),
        (lambda: pd.DataFrame({"prompt": []}), "no rows"),
        (lambda: datasets.DatasetDict(train=FORMS["dataset"]()), "give one split"),
        (lambda: FORMS["dataset"]().to_iterable_dataset(), "should have a length"),
        (lambda: FORMS["dataset"]().with_transform(dict), r"apply that with map\(\)"),
    ],
)
def test_what_cannot_be_read_is_refused(make, message, load):
    with pytest.raises(InputError, match=message):
        load(*entries(make()))
