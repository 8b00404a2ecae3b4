"""Settings from YAML files, `key=value` words and mappings."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tailrace.config import Settings
from tailrace.errors import InputError

Source = str | os.PathLike[str] | Mapping[str, Any]
Model = TypeVar("Model", bound=BaseModel)


def describe(section: type[BaseModel] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, under its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from describe(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def help_text(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f"One of {', '.join(f'`{choice}`' for choice in choices)}. " if choices else ""
    return f"{listed}{field.description}"


class Reader(Generic[Model]):
    """`main` names the setting that a section means when it is given one plain value, as in `model=Qwen/Qwen3-8B`.
    `usual` maps the names that other systems use to the settings that they are mistaken for."""

    def __init__(self, model: type[Model], main: Mapping[str, str] = {}, usual: Mapping[str, str] = {}) -> None:
        self._model, self._main, self._usual = model, main, usual
        self._fields = dict(describe(model))
        self._sections = {key.partition(".")[0] for key in self._fields if "." in key}
        self._mappings = tuple(f"{key}." for key, field in self._fields.items() if "dict[" in str(field.annotation))

    def load(self, *sources: Source) -> Model:
        """Merge the sources; a later one wins."""
        tree: dict[str, Any] = {}
        for source in sources:
            for key, value in self._flatten(self._read(source)):
                *parents, name = key.split(".")
                node = tree
                for parent in parents:
                    # A copy, so that `reward.kwargs.x=1` never writes into a caller's own dictionary.
                    node[parent] = dict(node[parent]) if isinstance(node.get(parent), Mapping) else {}
                    node = node[parent]
                node[name] = value
        try:
            return self._model.model_validate(tree)
        except ValidationError as error:
            raise InputError("\n".join(dict(map(self._explain, reversed(error.errors()))).values())) from None

    def _read(self, source: Source) -> Mapping[Any, Any]:
        if isinstance(source, Mapping):
            return source
        if isinstance(source, str) and "=" in source:
            key, _, text = source.partition("=")
            if "/" not in key or key.startswith(self._mappings):  # or it is a path, such as runs/lr=1e-6/config.yaml
                return {key: self._parse_word(key, text)}
        try:
            with Path(source).expanduser().open("rb") as file:
                content = YAML(typ="safe").load(file)
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}. Give a YAML file of settings, or key=value.") from None
        except (YAMLError, ValueError) as error:
            raise InputError(f"{source} is not valid YAML: {str(error).partition('To suppress')[0].strip()}") from None
        if not isinstance(content, dict | None):
            raise InputError(f"{source} should hold settings, one `key: value` a line")
        return content or {}

    def _parse_word(self, key: str, text: str) -> Any:
        """YAML 1.2, in which 1e-6 is a number; but a text setting gets it as typed: `007`, `Say: hi # all`."""
        takes_text = key in self._fields and self._fields[key].annotation in (str, str | None)
        if takes_text and text != "null":
            return text
        try:
            return YAML(typ="safe").load(text)
        except (YAMLError, ValueError):
            raise InputError(f"{key}: cannot read the value {text!r}; check its quotes and brackets") from None

    def _flatten(self, given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in given.items():
            key = f"{prefix}{name}"
            if key in self._sections and isinstance(value, Mapping | None):
                yield from self._flatten(value or {}, f"{key}.")
            elif key in self._main:
                yield f"{key}.{self._main[key]}", value
            elif key in self._sections:
                raise InputError(f"{key} is a section, not a setting. It holds {', '.join(self._keys_in(key))}.")
            elif key in self._fields or key.startswith(self._mappings):
                yield key, value
            else:
                raise InputError(f"{key} is not a setting. Did you mean {self._nearest(key)}?")

    def _keys_in(self, section: str) -> list[str]:
        return [key for key in self._fields if key.startswith(f"{section}.")]

    def _nearest(self, unknown: str) -> str:
        def likeness(key: str) -> float:
            whole = difflib.SequenceMatcher(None, unknown, key).ratio()
            return whole + difflib.SequenceMatcher(None, unknown.rpartition(".")[2], key.rpartition(".")[2]).ratio()

        return self._usual.get(unknown.rpartition(".")[2]) or max(
            [*self._fields, *sorted(self._sections)], key=likeness
        )

    def _explain(self, error: ErrorDetails) -> tuple[str, str]:
        path = ".".join(map(str, error["loc"]))
        key = next(key for key in self._fields if f"{path}.".startswith(f"{key}."))
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return key, f"{key} cannot be {error['input']!r}: {reason}. ({self._fields[key].description})"


load_settings = Reader(
    Settings,
    main={
        "model": "path",
        "lora": "rank",
        "data": "train",
        "reward": "function",
        "tools": "functions",
        "algorithm": "name",
        "distill": "teacher",
    },
    usual={"learning_rate": "train.lr", "batch_size": "train.groups_per_step", "n": "rollout.group_size"},
).load
