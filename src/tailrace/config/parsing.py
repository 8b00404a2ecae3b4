"""YAML within limits, with errors of one line that quote no value, since a value may be a secret."""

import re
from collections.abc import Mapping
from typing import IO, Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

MOST_LEVELS = 64
MOST_REPEATED = 1_000_000
"""Characters that aliases may add to a document."""

_TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
_NODE_CHARACTERS = 8  # about what a value takes besides its own text


class BadYaml(Exception):
    """Its text says what is wrong, and where."""


def parse_yaml(source: str | IO[bytes]) -> Any:
    yaml = YAML(typ="safe", pure=True)  # the C parser overflows its stack on deep nesting
    try:
        root = yaml.compose(source)
        if root is None:
            return None
        _Expansion().size(root)
        return yaml.constructor.construct_document(root)
    except RecursionError:
        raise BadYaml(_TOO_DEEP) from None
    except MarkedYAMLError as error:
        raise BadYaml(_explain(error)) from None
    except ReaderError as error:
        raise BadYaml(f"it is not plain UTF-8 text, at position {error.position}") from None
    except (ValueError, TypeError, KeyError, AssertionError):  # as from `2026-13-01`, `!!bool x` or `%YAML 1.9`
        raise BadYaml("a value looks like a date, a number or a tag, and is not one; put it in quotes") from None


def too_deep(value: Any) -> bool:
    """Tell whether plain data is nested beyond the limit, as it is if it contains itself."""
    level = [value]
    for _ in range(MOST_LEVELS):
        containers = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}
        level = [
            part for item in containers.values() for part in (item.values() if isinstance(item, Mapping) else item)
        ]
    return bool(level)


class _Expansion:
    """Measures a document as it would be with its aliases written out, without writing them out."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._open: set[int] = set()
        self._repeated = 0

    def size(self, node: Node) -> int:
        if id(node) in self._open:
            raise BadYaml(f"the value at line {node.start_mark.line + 1} contains itself, through an alias")
        if id(node) in self._sizes:
            self._repeated += self._sizes[id(node)]
            if self._repeated > MOST_REPEATED:
                raise BadYaml(f"its aliases repeat more than {MOST_REPEATED:,} characters")
            return self._sizes[id(node)]
        if len(self._open) > 2 * MOST_LEVELS:  # each setting's own depth is checked later, by name
            raise BadYaml(_TOO_DEEP)
        self._open.add(id(node))
        if isinstance(node, ScalarNode):
            content = len(node.value)
        elif isinstance(node, MappingNode):
            content = sum(self.size(key) + self.size(value) for key, value in node.value)
        else:
            content = sum(map(self.size, node.value))
        self._open.remove(id(node))
        self._sizes[id(node)] = content + _NODE_CHARACTERS
        return self._sizes[id(node)]


def _explain(error: MarkedYAMLError) -> str:
    problem = str(error.problem).partition(" with value")[0]  # a duplicate key comes with both its values
    problem = re.sub(r"(alias|the tag|tag handle) .*", r"\1; put a value that begins with * or ! in quotes", problem)
    mark = error.problem_mark or error.context_mark
    place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    context = f"{error.context}{place}" if error.context else place.strip()
    return " ".join(f"{context}: {problem}".split())
