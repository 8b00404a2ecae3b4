"""A run's config.yaml, which records every setting."""

import io
from typing import Any

from ruamel.yaml import YAML

from tailrace.config import Settings


def dump_settings(settings: Settings) -> str:
    """Return YAML that `load_settings` reads back, secrets included."""
    yaml, text = YAML(), io.StringIO()
    yaml.dump(plain_settings(settings), text)
    return text.getvalue()


def plain_settings(settings: Settings) -> dict[str, Any]:
    """Return nested dictionaries, secrets included. Python objects, such as a reward function, appear by name."""
    return settings.model_dump(mode="json", fallback=_name_of)


def _name_of(value: object) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
