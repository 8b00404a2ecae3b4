import gzip
import json

import pytest

from tailrace.data.locations import check_apart
from tailrace.errors import InputError


@pytest.fixture
def shards(save):
    """Save files of one row each, whose prompt is the file's name."""
    return lambda *names: [save(name, [{"prompt": name, "answer": 1}]) for name in names]


@pytest.fixture
def texts(read, tmp_path):
    return lambda entry, **options: [prompt.text for prompt in read(str(tmp_path / entry), **options)]


@pytest.fixture
def save_to_disk(shards, save):
    """Write what `Dataset.save_to_disk` of datasets 5.2 does, and the cache that a later `map` leaves there."""

    def save_to_disk(folder):
        names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
        shards(*(f"{folder}/{name}" for name in [*names, "cache-8d50d5263772bb29.arrow"]))
        save(
            f"{folder}/state.json", json.dumps({"_data_files": [{"filename": name} for name in names], "_split": None})
        )
        save(f"{folder}/dataset_info.json", "{}")
        return [f"{folder}/{name}" for name in names]

    return save_to_disk


@pytest.mark.parametrize("entry", ["d", "d/*.parquet", "d/*", "**/part-?.parquet", "d/**", "[d]"])
def test_a_folder_or_a_glob_is_its_files_in_order(entry, shards, save, texts, load, tmp_path):
    paths = shards("d/part-1.parquet", "d/part-0.parquet", "d/part-2.parquet")
    for other in ("d/README.md", "d/_SUCCESS", "d/._part-0.parquet", "d/.git/a.json", "d/dataset_infos.json"):
        save(other, "{}")
    assert texts(entry) == [f"d/part-{number}.parquet" for number in range(3)]
    assert load(str(tmp_path / entry)).fingerprint == load(*sorted(paths)).fingerprint


def test_a_file_whose_name_looks_like_a_glob_is_that_file(shards, texts):
    shards("a[1].jsonl", "a1.jsonl")
    assert texts("a[1].jsonl") == ["a[1].jsonl"]


def test_a_folder_may_have_subfolders_and_empty_and_compressed_shards(shards, save, texts):
    shards("d/more/b.csv")
    save("d/a.jsonl.gz", gzip.compress(b'{"prompt": "a", "answer": 1}'))
    save("d/empty.jsonl", "")
    assert texts("d") == ["a", "d/more/b.csv"]


@pytest.mark.parametrize("form", ["d/{}.parquet", "d/data/{}-00000-of-00001.parquet", "d/{}/0000.jsonl"])
def test_the_splits_of_a_folder_are_not_mixed(form, shards, texts):
    shards(form.format("train"), form.format("test"))
    assert (texts("d"), texts("d", training=False)) == ([form.format("train")], [form.format("test")])


def test_a_saved_dataset_is_read_without_its_caches(save_to_disk, texts):
    assert save_to_disk("d") == texts("d")


def test_a_saved_dataset_dict_gives_the_split_for_the_purpose(save_to_disk, save, texts):
    files = {split: save_to_disk(f"d/{split}") for split in ("test", "train", "validation")}
    save("d/dataset_dict.json", json.dumps({"splits": list(files)}))
    assert texts("d") == files["train"]
    assert texts("d", training=False) == files["validation"]
    assert texts("d/test", training=False) == files["test"]

    save("d/dataset_dict.json", json.dumps({"splits": ["easy", "hard"]}))
    with pytest.raises(InputError, match=r"\['easy', 'hard'\] is named for training; name .*d/SPLIT"):
        texts("d")
    save("d/dataset_dict.json", '{"more": ' + "[" * 100_000)
    with pytest.raises(InputError, match=r"dataset_dict\.json is not as save_to_disk writes it"):
        texts("d")


@pytest.mark.parametrize(
    ("names", "entry", "message"),
    [
        (["d/a.txt"], "d", "the folder has no file of data"),
        (["d/a.jsonl"], "d/*.parquet", "no file of data matches"),
        (["d/a.jsonl", "d/test.jsonl"], "d", r"test\.jsonl is named for a split, and a\.jsonl is not"),
        (["d/a.jsonl", "d/a.parquet"], "d", r"may hold the same rows; .*d/\*\.parquet"),
        (["d/data_source=x/a.parquet"], "d", "it is partitioned"),
    ],
)
def test_an_unclear_folder_is_refused(names, entry, message, shards, texts):
    shards(*names)
    with pytest.raises(InputError, match=message):
        texts(entry)


def test_a_folder_with_one_split_is_not_validated_on_in_silence(shards, tmp_path):
    shards("ds/train.jsonl")
    both = [str(tmp_path / "ds")]
    with pytest.raises(InputError, match="has no separate split for validation"):
        check_apart(both, both)
    shards("ds/test.jsonl")
    check_apart(both, both)
