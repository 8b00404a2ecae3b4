"""The imports that contest sites and the data sets' own graders make for a program, which it may thus leave out."""

import builtins
import importlib
import re
from functools import cache

# Where two have the same name, the later one's is meant.
_STARRED = ("typing", "string", "copy", "operator", "functools", "collections", "itertools", "heapq", "bisect", "math")
_MODULES = (*_STARRED, "datetime", "io", "json", "random", "re", "statistics", "sys")


@cache
def importable() -> dict[str, str]:
    """Return the statement that imports each name."""
    statements = {name: f"import {name}" for name in _MODULES}
    for name in _STARRED:
        module = importlib.import_module(name)
        for member in getattr(module, "__all__", dir(module)):
            if not member.startswith("_") and not hasattr(builtins, member) and member not in _MODULES:
                statements[member] = f"from {name} import {member}"
    return statements


def preamble(source: str) -> str:
    """Return imports for only those names that `source` mentions, since each takes time."""
    words = dict.fromkeys(re.findall(r"(?<![\w.])[A-Za-z]\w*", source))
    return "\n".join(importable()[word] for word in words if word in importable())
