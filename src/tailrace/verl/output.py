"""The shortest YAML that gives a set of settings."""

import io
import json
import re
import shlex
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter

from tailrace.config import describe
from tailrace.config.settings import PRESETS

_DEFAULTS: dict[str, Any] = {
    key: list(field.default) if isinstance(field.default, tuple) else field.default for key, field in describe()
}
_WORDS = ("device", "launcher", "rollout.engine")


def essentials(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The nearest preset and what differs from it or from the defaults, in the order of the settings page."""
    wanted = {key: value for key, value in _DEFAULTS.items() if key.startswith("algorithm.")} | dict(settings)
    # Left out, the buffer follows the limit when the user changes that.
    if wanted["algorithm.overlong_buffer"] == wanted.get("rollout.max_response_tokens", 0) // 5:
        wanted["algorithm.overlong_buffer"] = None
    if not wanted["algorithm.overlong_penalty"]:
        wanted["algorithm.overlong_buffer"] = None

    def beyond(preset: str) -> dict[str, Any]:
        implied = _DEFAULTS | {f"algorithm.{name}": value for name, value in PRESETS[preset].items()}
        if wanted["algorithm.overlong_buffer"]:
            implied["algorithm.overlong_penalty"] = 1.0
        if wanted.get("train.epochs"):
            implied["train.steps"] = None
        differing = {key: value for key, value in wanted.items() if key not in implied or value != implied[key]}
        return differing | {"algorithm.name": preset}

    def distance(written: dict[str, Any]) -> tuple[int, int]:
        return len({"algorithm.advantage", "algorithm.loss"} & {*written}), len(written)

    written = min(map(beyond, PRESETS), key=distance)
    return {key: written[key] for known in _DEFAULTS for key in written if f"{key}.".startswith(f"{known}.")}


class _Representer(RoundTripRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def _float(self, number: float) -> Any:
        """1.0e-06, since readers of YAML 1.1 take 1e-06 for text."""
        node = self.represent_float(number)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node


_Representer.add_representer(float, _Representer._float)


def to_yaml(written: Mapping[str, Any]) -> str:
    tree: dict[str, Any] = {}
    for key, value in written.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node[parent] = dict(node[parent]) if isinstance(node.get(parent), dict) else {}
            node = node[parent]
        node[name] = value
    yaml, text = YAML(), io.StringIO()
    yaml.Representer, yaml.width = _Representer, 4096
    yaml.dump(tree, text)
    return text.getvalue()


def as_words(written: Mapping[str, Any]) -> str:
    """For a shell, on one line."""
    values = (value if key in _WORDS else json.dumps(value) for key, value in written.items())
    return shlex.join(f"{key}={value}" for key, value in zip(written, values, strict=True))
