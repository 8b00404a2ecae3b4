"""Settings from YAML files, `key=value` words and mappings."""

import difflib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from tailrace.config.parsing import MOST_LEVELS, BadYaml, parse_yaml, too_deep
from tailrace.config.settings import Settings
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
    `usual` maps the names that other systems use to the settings that they are mistaken for.
    `texts` are lists of free text, to which a word may give one item as typed, as in `rollout.stop=####`."""

    def __init__(
        self,
        model: type[Model],
        main: Mapping[str, str] = {},
        usual: Mapping[str, str] = {},
        texts: Collection[str] = (),
    ) -> None:
        self._model, self._main, self._usual, self._texts = model, main, usual, texts
        self._fields = dict(describe(model))
        self._sections = {key.rpartition(".")[0] for key in self._fields if "." in key}
        self._mappings = tuple(f"{key}." for key, field in self._fields.items() if "dict[" in str(field.annotation))

    def load(self, *sources: Source) -> Model:
        """Merge the sources; a later one wins."""
        return self.validate(entry for source in sources for entry in self.flatten(self.read(source)))

    def validate(self, entries: Iterable[tuple[str, Any]]) -> Model:
        """Make the settings from dotted keys and their values; a later one wins."""
        tree: dict[str, Any] = {}
        for key, value in entries:
            *parents, name = key.split(".")
            if len(parents) > MOST_LEVELS or too_deep(value):
                raise InputError(
                    f"{self.setting_of(key)} contains itself, or is nested more than {MOST_LEVELS} levels deep"
                )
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

    def setting_of(self, key: str) -> str:
        """Return the setting that holds a dotted key, as `reward.kwargs` holds `reward.kwargs.scale`."""
        return next(setting for setting in self._fields if f"{key}.".startswith(f"{setting}."))

    def is_word(self, source: Source) -> bool:
        """Tell `key=value` from a path, even one such as runs/lr=1e-6/config.yaml."""
        if not isinstance(source, str) or "=" not in source:
            return False
        return "/" not in source.partition("=")[0] or source.startswith(self._mappings)

    def read(self, source: Source) -> Mapping[Any, Any]:
        if isinstance(source, Mapping):
            return source
        if self.is_word(source):
            key, _, text = str(source).partition("=")
            value = self._parse_word(key, text)
            if value is None and key in self._main:  # `distill=null` switches off, unlike an empty section in a file
                key = f"{key}.{self._main[key]}"
            return {key: value}
        try:
            with Path(source).expanduser().open("rb") as file:
                content = parse_yaml(file)
        except OSError as error:
            raise InputError(f"{source}: {error.strerror}. Give a YAML file of settings, or key=value.") from None
        except BadYaml as error:
            raise InputError(f"{source} cannot be read as YAML: {error}") from None
        if not isinstance(content, dict | None):
            raise InputError(f"{source} should hold settings, one `key: value` a line")
        return content or {}

    def _parse_word(self, key: str, text: str) -> Any:
        """YAML 1.2, in which 1e-6 is a number; but a text setting gets it as typed: `007`, `Say: hi # all`."""
        takes_text = key in self._fields and self._fields[key].annotation in (str, str | None)
        if takes_text and text != "null":
            return text
        if key in self._texts and text not in ("", "null") and not text.startswith(("[", '"', "'")):
            if r"\n" in text:
                raise InputError(rf"""{key}: for a new line write {key}='["\n"]', and for a backslash '["\\"]'""")
            return text
        if text.startswith("*"):  # a pattern of files, since an alias would have nothing to refer to
            return text
        if text.startswith("[") and not re.search("[&\"']", text):
            text = re.sub(r"(?<=[\[,])\s*(\*[^,\]]*)", lambda pattern: f"'{pattern[1].strip()}'", text)
        try:
            return parse_yaml(text)
        except BadYaml as error:
            raise InputError(f"{key}: cannot read the value; check its quotes and brackets ({error})") from None

    def flatten(self, given: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name, value in given.items():
            key = f"{prefix}{name}"
            if key in self._sections and isinstance(value, Mapping | None):
                yield from self.flatten(value or {}, f"{key}.")
            elif key in self._main:
                yield f"{key}.{self._main[key]}", value
            elif key in self._sections:
                raise InputError(f"{key} is a section, not a setting. It holds {', '.join(self._keys_in(key))}.")
            elif f"{key}.".startswith(self._mappings) and (joined := _joined_name(value)):
                raise InputError(f"{key}: write a colon and a space between {joined} and its value")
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
        key = self.setting_of(".".join(map(str, error["loc"])))
        reason = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        given = "that" if f"{key}." in self._mappings else f"{error['input']!r:.200}"  # a mapping may hold secrets
        return key, f"{key} cannot be {given}: {reason}. ({self._fields[key].description})"


def _joined_name(value: Any) -> str | None:
    """Return the `a` of `{a:1}` or `{a=1}`, which YAML reads as one long name with no value."""
    empty = [name for name, item in value.items() if item is None] if isinstance(value, Mapping) else []
    return next((joined[1] for name in empty if (joined := re.match(r"(\w+)[:=].", str(name)))), None)
