"""Hydra's override values. They look like YAML, but YAML misreads `{a:1}`, `[${a}]`, `007` and `'it\\'s'`."""

import re
from typing import Any

_DIGITS = r"[0-9](?:_?[0-9])*"
_WHOLE = r"(?:0|[1-9](?:_?[0-9])*)"
_FLOAT = rf"(?:{_WHOLE}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan"
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_PLAIN = r"""(?:\$\{[^}]*\}|\\.|[^,=\[\]{}'"\n])*"""
_CONSTANTS = {"null": None, "true": True, "false": False}


class Unfinished(ValueError):
    """A quote or bracket is open, so the value may go on in the next word."""


def parse_value(text: str) -> Any:
    """Raises ValueError, with the reason, if Hydra would not take the text as one value."""
    value, rest = _value(text)
    if rest.startswith(","):
        raise ValueError("commas outside brackets make a sweep; convert one run at a time, or quote the value")
    if rest:
        raise ValueError(f"cannot read the value from {rest[:20]!r} on; check its quotes and brackets")
    return value


def _value(text: str) -> tuple[Any, str]:
    text = text.lstrip()
    if text.startswith("["):
        items, rest = _items(text[1:], "]")
        return [item for _, item in items], rest
    if text.startswith("{"):
        items, rest = _items(text[1:], "}")
        return dict(items), rest
    if quoted := re.match(QUOTED, text, re.DOTALL):
        # A backslash is an escape only in a run that ends at a quote.
        escapes = rf"\\(?=\\*{text[0]})(.)"
        return re.sub(escapes, r"\1", quoted[0])[1:-1], text[quoted.end() :].lstrip()
    if text.startswith(("'", '"')):
        raise Unfinished("a quote is never closed")
    plain = re.match(_PLAIN, text)
    assert plain
    if re.search(r"(^|\s)#", plain[0]):
        raise ValueError("it has a comment inside; remove that, or quote the text")
    return _scalar(plain[0].rstrip()), text[plain.end() :].lstrip()


def _items(text: str, closer: str) -> tuple[list[tuple[str, Any]], str]:
    items = []
    while not (text := text.lstrip()).startswith(closer):
        name = ""
        if closer == "}" and text:
            named = re.match(r"""(['"]?)((?:\\.|[^:,{}'"\\])+)\1\s*:""", text)
            if not named:
                raise ValueError("a dictionary is written {name:value,name:value}")
            name, text = _unescape(named[2].strip()), text[named.end() :]
        item, text = _value(text)
        items.append((name, item))
        if not text:
            raise Unfinished(f"a {closer} is missing")
        if text[0] not in (",", closer):
            raise ValueError(f"expected a comma or {closer} at {text[:20]!r}")
        text = text.removeprefix(",")
    return items, text[1:].lstrip()


def _scalar(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if re.fullmatch(rf"[+-]?{_WHOLE}", text):
        return int(text)
    if re.fullmatch(rf"[+-]?(?:{_FLOAT})", text, re.IGNORECASE):
        return float(text)
    return _unescape(text)


def _unescape(text: str) -> str:
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)
