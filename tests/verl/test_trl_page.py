"""The page for people who come from TRL names options that exist, on both sides."""

import importlib.util
import re
from pathlib import Path

import pytest

from tailrace.config import describe, load_settings

PAGE = (Path(__file__).parents[2] / "docs/trl.md").read_text()
ROWS = [row.split("|") for row in PAGE.partition("\n## Defaults")[0].splitlines() if row.startswith("| ")]


def quoted(column):
    return re.findall(r"`([^`]+)`", " ".join(row[column] for row in ROWS))


def test_tailraces_settings_exist_and_take_those_values():
    named = [word for word in quoted(2) if re.fullmatch(r"[a-z]+\.[\w.]+(=.*)?|algorithm=\w+", word)]
    assert len(named) > 70
    assert {word for word in named if "=" not in word} <= dict(describe()).keys()
    for word in (word for word in named if "=" in word):
        load_settings(word)


def test_trls_options_and_their_values_are_in_its_source():
    """It is read and not imported, which would take seconds."""
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("TRL is not installed")
    trainers = Path(trl.origin).with_name("trainer").glob("*.py")
    inherited = Path(importlib.util.find_spec("transformers").origin).with_name("training_args.py")
    source = "".join(file.read_text() for file in (*trainers, inherited))
    declared = set(re.findall(r"^(?:class | {4}| {8})(\w+)[:(]", source, re.MULTILINE))
    assert {word.partition("=")[0] for word in quoted(1)} - declared == set()
    assert [value for word in quoted(1) for value in re.findall('".*"', word) if value not in source] == []
