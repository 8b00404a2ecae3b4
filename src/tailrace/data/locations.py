"""Find the files that an entry of `data.train` or `data.val` stands for, in the order in which they are read."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from tailrace.data import hub
from tailrace.data.files import NAMING, format_of, without_compression
from tailrace.errors import InputError

# In order of preference.
_TRAINING_SPLITS = ("train", "training")
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_METADATA = {"dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"}

_Index = TypeVar("_Index")


class _DataFile(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    """This is the state.json of `Dataset.save_to_disk`. Other Arrow files in its folder are caches of `map`."""

    files: list[_DataFile] = msgspec.field(name="_data_files")


class _SavedSplits(msgspec.Struct):
    """This is the dataset_dict.json of `DatasetDict.save_to_disk`."""

    splits: list[str]


def locate(entry: str, *, training: bool) -> list[tuple[str, Path]]:
    """Return each file's name for messages, and its local path. `training` chooses among the splits of a folder."""
    if entry.startswith(hub.SCHEME):
        return hub.download(entry)
    path = Path(os.path.expanduser(entry))  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        if path.is_dir():
            files = _in_folder(path, training)
        elif re.search(r"[*?\[]", entry) and not path.exists():
            files = _matching(str(path), training)
        else:
            return [(entry, path)]
    except OSError as error:
        raise InputError(f"{entry}: cannot read {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{entry}: {error}") from error
    return [(str(file), file) for file in files]


def check_apart(train: Sequence[str], val: Sequence[str]) -> None:
    """Refuse a folder that is given for both, and has no split of its own for each."""
    for entry in set(train) & set(val):
        is_folder = Path(os.path.expanduser(entry)).is_dir()  # noqa: PTH111
        if is_folder and locate(entry, training=True) == locate(entry, training=False):
            raise InputError(
                f"{entry} is both data.train and data.val, and has no separate split for validation. To validate on "
                "the training data all the same, name its files, as with a glob"
            )


def _matching(pattern: str, training: bool) -> list[Path]:
    files = []
    for path in map(Path, sorted(glob.glob(pattern, recursive=True))):  # noqa: PTH207 (Path's takes no absolute one)
        if not path.is_dir():
            if _is_data(path):
                files.append(path)
        elif "**" not in pattern:  # which matches a folder's files as well
            files += _in_folder(path, training)
    if not files:
        raise ValueError(f"no file of data matches; a name must {NAMING}")
    return files


def _in_folder(folder: Path, training: bool) -> list[Path]:
    if (index := folder / "dataset_dict.json").exists():
        splits = _read_index(index, _SavedSplits).splits
        return _in_folder(folder / _choose_split(splits, training, f"{folder}/SPLIT"), training)
    if (saved := _saved_files(folder)) is not None:
        return saved

    names = sorted(_walk(folder, Path()))
    if not names:
        raise ValueError(f"the folder has no file of data; a name must {NAMING}")
    by_split: dict[str, list[Path]] = {}
    for name in names:
        by_split.setdefault(_split_in(name), []).append(name)
    if len(by_split) > 1 and "" in by_split:
        named = next(name for name in names if _split_in(name))
        raise ValueError(f"{named} is named for a split, and {by_split[''][0]} is not; name the files to read")
    names = by_split[_choose_split(list(by_split), training, "the files to read")]

    stems: dict[Path, Path] = {}
    for name in names:
        if (twin := stems.setdefault(without_compression(name).with_suffix(""), name)) != name:
            example = folder / name.parent / f"*{name.suffix}"
            raise ValueError(f"{twin} and {name} may hold the same rows; name the files to read, as in {example}")
    return [folder / name for name in names]


def _saved_files(folder: Path) -> list[Path] | None:
    """Return the files of a folder that `Dataset.save_to_disk` wrote, or None for any other folder."""
    if not ((folder / "state.json").exists() and (folder / "dataset_info.json").exists()):
        return None
    return [folder / file.filename for file in _read_index(folder / "state.json", _SavedDataset).files]


def _walk(root: Path, below: Path) -> list[Path]:
    """List the files of data under `root / below`, relative to `root`."""
    names = []
    for path in (root / below).iterdir():
        name = below / path.name
        if path.name.startswith((".", "_")):  # such as .git, and Spark's _temporary
            continue
        if not path.is_dir():
            if _is_data(path):
                names.append(name)
        elif "=" in path.name:
            raise ValueError(
                f"it is partitioned, and the column in {name} is not in the files; to read them without it, "
                f"write {root}/**/*"
            )
        elif (saved := _saved_files(path)) is not None:
            names += [file.relative_to(root) for file in saved]
        else:
            names += _walk(root, name)
    return names


def _is_data(path: Path) -> bool:
    return format_of(path) is not None and path.name not in _METADATA


def _split_in(name: Path) -> str:
    """Return the split that a word of the name stands for, as in data/train-00000.parquet, or an empty string."""
    words = reversed(re.findall(r"[a-z]+", str(name).lower()))
    return next((word for word in words if word in _TRAINING_SPLITS + _VALIDATION_SPLITS), "")


def _choose_split(splits: list[str], training: bool, otherwise: str) -> str:
    if len(splits) == 1:
        return splits[0]
    for split in _TRAINING_SPLITS if training else _VALIDATION_SPLITS:
        if split in splits:
            return split
    purpose = "training" if training else "validation"
    raise ValueError(f"none of its splits {splits} is named for {purpose}; name {otherwise}")


def _read_index(path: Path, kind: type[_Index]) -> _Index:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{path.name} is not as save_to_disk writes it: {error}") from error
