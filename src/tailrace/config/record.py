"""A run's config.yaml, which records every setting.

Some of its values were not chosen, and only follow from others: a preset's, or no step limit where epochs are given.
The file lists those under `derived`. Reading it leaves them out, so that they follow a later change of their cause.
"""

import datetime
import io
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML

from tailrace.config.settings import PRESETS, SUPERVISED, Settings
from tailrace.errors import InputError

DERIVED = "derived"

_CAUSES = ("algorithm.name", "algorithm.overlong_buffer", "train.epochs")
_DERIVABLE = (*dict.fromkeys(f"algorithm.{name}" for preset in PRESETS.values() for name in preset), "train.steps")
_DERIVABLE += tuple(f"{section}.{name}" for section, defaults in SUPERVISED["sft"].items() for name in defaults)
_DERIVABLE += ("train.epochs",)
# A file that spells out all of these is a run's own, even if it has no list. Nobody would choose each by hand.
_IN_EVERY_RECORD = {*_CAUSES, "algorithm.value_lr_factor", "distill.jsd_beta", "lora.alpha", "tools.max_concurrent"}
_EXPLANATION = "# These were not chosen. Unless you edit them above, they follow algorithm.name and the like.\n"


def dump_settings(settings: Settings) -> str:
    """Return YAML that `load_settings` reads back, secrets included."""
    values = {key: attrgetter(key)(settings) for key in (*_CAUSES, *_DERIVABLE)}
    unchosen = {key: value for key, value in _implied(values).items() if key not in settings.origins.layers}
    derived = {key: value for key, value in unchosen.items() if values[key] == value}
    return _yaml(_for_yaml(settings.model_dump())) + _EXPLANATION + _yaml({DERIVED: derived})


def plain_settings(settings: Settings) -> dict[str, Any]:
    """Return nested dictionaries, secrets included. Python objects, such as a reward function, appear by name."""
    return settings.model_dump(mode="json", fallback=_name_of)


def is_record(values: Mapping[str, Any], listed: object) -> bool:
    """Tell whether a source is a run's config.yaml, from its values by dotted key and what it has under `derived`."""
    return listed is not None or values.keys() >= _IN_EVERY_RECORD


def derived_keys(values: Mapping[str, Any], listed: object) -> set[str]:
    """Return the keys of a record that were not chosen. With no list, those are all whose values follow from others."""
    if listed is None:
        listed = _implied(values)
    if not isinstance(listed, Mapping):
        raise InputError(f"{DERIVED} is not a setting. A run's config.yaml lists under it the values of its preset.")
    return {key for key in _DERIVABLE if key in listed and key in values and values[key] == listed[key]}


def _implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the derivable settings would be if only their causes were given."""
    causes: dict[str, dict[str, Any]] = {}
    for key in _CAUSES:
        section, name = key.split(".")
        causes.setdefault(section, {})[name] = values[key]
    try:
        settings = Settings.model_validate(causes)
    except ValidationError:  # which the reader explains
        return {}
    # The epochs are a cause of the steps, and themselves follow from the algorithm alone.
    epochs = Settings.model_validate({"algorithm": causes["algorithm"]}).train.epochs
    return {key: attrgetter(key)(settings) for key in _DERIVABLE} | {"train.epochs": epochs}


def _for_yaml(value: Any) -> Any:
    """Keep what YAML has and JSON lacks, such as infinity or a number as a key, so that a resume gets it back."""
    if isinstance(value, dict):
        return {key if type(key) in (int, float, bool) else str(key): _for_yaml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_yaml(item) for item in value]
    if type(value) in (str, float, datetime.date, datetime.datetime):
        return value
    return to_jsonable_python(value, fallback=_name_of)


def _yaml(tree: dict[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(tree, text)
    return text.getvalue()


def _name_of(value: object) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
