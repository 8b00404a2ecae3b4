"""Reading TransferQueue's nested configuration as settings."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tailrace.queue.settings import MooncakeSettings, Settings

log = logging.getLogger(__name__)

_BACKENDS = {"SimpleStorage": "units", "MooncakeStore": "mooncake", "RayStore": "ray"}
_RENAMED = {
    "controller.sampler": "sampler",
    "controller.polling_mode": "polling_mode",
    "backend.MooncakeStore.global_segment_size": "capacity_bytes",
}


def read_conf(conf: Mapping[str, Any]) -> Settings:
    """`conf` holds settings, TransferQueue's keys or both. One of those that has no meaning here is warned of."""
    own = {key: value for key, value in conf.items() if key not in ("controller", "metrics", "backend", "enable")}
    if isinstance(backend := conf.get("backend"), str):
        own["backend"] = backend
    theirs = dict(_flatten({key: conf.get(key) for key in ("controller", "metrics", "backend") if key not in own}))
    chosen = theirs.pop("backend.storage_backend", "SimpleStorage")
    if chosen not in _BACKENDS:
        raise ValueError(f"backend.storage_backend cannot be {chosen!r}; choose from {', '.join(_BACKENDS)}")
    mapped: dict[str, Any] = {"backend": _BACKENDS[chosen], "mooncake": {}}
    if expected := os.environ.get("TQ_PRE_ALLOC_SAMPLE_NUM"):
        mapped["expected_rows"] = expected
    port = theirs.pop("metrics.port", 0)
    if theirs.pop("metrics.enabled", False):
        mapped["metrics_port"] = port
    unused = []
    for key, value in theirs.items():
        if key.startswith("backend.") and not key.startswith(f"backend.{chosen}."):
            continue
        if key in _RENAMED:
            mapped[_RENAMED[key]] = value
        elif (name := key.removeprefix("backend.MooncakeStore.")) in MooncakeSettings.model_fields:
            mapped["mooncake"][name] = value
        elif value:
            unused.append(key)
    if unused:
        log.warning("these TransferQueue settings have no effect here: %s", ", ".join(unused))
    return Settings.model_validate(mapped | own)


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
