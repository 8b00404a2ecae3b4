"""Reading a short answer: what it says once its typesetting and its unit are set aside."""

import re
from dataclasses import dataclass
from fractions import Fraction

DECIMAL = r"(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3}(?![0-9]))?"
LONGEST = 2000  # characters; longer answers are only compared as they stand, which bounds the work

_SIMPLE = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_QUOTIENT = re.compile(rf"([-+]?)(?:({DECIMAL})(?:/(-?{DECIMAL}))?|\\frac\{{(-?{DECIMAL})\}}\{{(-?{DECIMAL})\}})")
_MIXED = re.compile(r"(-?)([0-9]+)(?: ([0-9]+/[0-9]+)|(\\frac\{[0-9]+\}\{[0-9]+\}))")
_SPACED = re.compile(r"-?[0-9]{1,3}(?: [0-9]{3})+(?:\.[0-9]+)?")

_SIGNS = {
    "\N{MULTIPLICATION SIGN}": r"\times ", "·": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "π": r"\pi ", "∞": r"\infty ",
    "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "\N{UNION}": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ",
    "²": "^2", "³": "^3", "½": r"\frac12", "¼": r"\frac14", "¾": r"\frac34", "√": r"\sqrt", "~": " ",
    "€": "", "£": "", "¥": "", "₹": "",
}  # fmt: skip
_SPACING = [
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-z])|(?<!\\)\\[][()]|\\color\{\w*\}", ""),
    (r"(?<!\\)\\[;: ]|\\q?quad", " "),
    (r"\^\{?\\circ\}?|°|\\degree", " degree"),
    (r"\\?%", " percent"),
    (r"\s+", " "),
    (r"^[ *`\"]+|[ .*`\"]+$", ""),
]
_SPELLING = [
    (r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it)|boldsymbol|mbox|boxed) ?\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
    (r" +", " "),
    (r"(?<![a-z])\\?sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\(frac|sqrt) ?([0-9a-z])", r"\\\1{\2}"),
    (r"(\\frac\{[^{}]*\}) ?([0-9a-z])", r"\1{\2}"),
    (r"\*\*", "^"),
    (r"([_^])(-?[0-9]+(?:\.[0-9]+)?|[a-zA-Z])", r"\1{\2}"),
    (r"^ |[ .]+$", ""),
]

_UNITS = {
    "m": "meter metre", "cm": "centimeter centimetre", "mm": "millimeter millimetre", "km": "kilometer kilometre",
    "g": "gram", "kg": "kilogram", "mg": "milligram", "l": "liter litre", "ml": "milliliter millilitre",
    "in": "inch inche", "ft": "foot feet", "yd": "yard", "mi": "mile", "lb": "pound", "oz": "ounce",
    "s": "second sec", "min": "minute", "h": "hour hr", "usd": "dollar", "pct": "percent percentage", "deg": "degree",
    "day": "", "week": "", "month": "", "year": "", "cent": "", "mph": "", "unit": "", "point": "", "way": "",
}  # fmt: skip
_UNIT_NAMES = {name: short for short, names in _UNITS.items() for name in [short, *names.split()]}
# Outside \text{}, one letter after a number is a variable.
_KNOWN_UNIT = "|".join(name for name in _UNIT_NAMES if len(name) > 1)
_POWER = r"(?: ?\^\{?[23]\}?)?"
_UNIT_IN_TEXT = re.compile(rf"(?: ?/? ?\\(?:text(?:rm|normal|bf)?|mathrm|mbox) ?\{{[^{{}}0-9]*\}}{_POWER}){{1,3}}$")
_BARE_UNIT = re.compile(rf"(?<=[0-9}})]) ?(?:square |cubic |sq\.? )?(?:(?:{_KNOWN_UNIT})s?|k?m/[sh]){_POWER}$")
_ANY_NOUN = re.compile(r"(?<=[0-9}]) [a-zA-Z]{3,}(?: [a-zA-Z]+){0,4}$")
_CHANGES_THE_VALUE = re.compile(
    r"(?i)\b(?:dozen|hundred|thousand|[a-z]+illion|half|halve|third|quarter|fourth|fifth|tenth|squared|cubed|factorial"
    r"|sqrt|root|sin|cos|tan|log|plus|minus|over|not|or|and|pi|i|e|k)(?:th)?s?\b"
)


@dataclass(frozen=True)
class Reading:
    """An answer without its typesetting. `number` is its exact value, if it is a numeral or a fraction of two."""

    latex: str
    number: Fraction | None = None
    unit: frozenset[str] = frozenset()

    @property
    def compact(self) -> str:
        """A space between digits stays, since 1 1/2 is not 11/2."""
        return re.sub(r"(?<![0-9]) | (?![0-9])", "", self.latex)


def plain(text: str) -> str:
    """Remove the marks that may stand in or around a number without changing it."""
    text = re.sub(r"\*\*(?![0-9])|(?<![0-9a-z)])\*\*|\\?\$|\\! ?", "", text)  # bold, but not the power in 2**3
    text = re.sub(r"\\,(?=[0-9]{3})", "", text).replace("\\,", " ")
    return re.sub(r"\\[cdt]frac", r"\\frac", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")


def read(text: str, *, any_noun: bool = False) -> Reading:
    """With `any_noun`, words after a number are its unit even if they are not a known one, as in `18 eggs`."""
    if len(text) > LONGEST:
        return Reading(text.strip())
    if _SIMPLE.fullmatch(text):
        return Reading(text, Fraction(text))
    text = re.sub(r"√([0-9]+)", r"\\sqrt{\1}", plain(text)).translate(str.maketrans(_SIGNS))
    text, unit = _split_unit(_rewrite(text, _SPACING), _UNIT_IN_TEXT)
    text, bare_unit = _split_unit(_rewrite(text, _SPELLING), _BARE_UNIT)
    if any_noun and not bare_unit:
        text, bare_unit = _split_unit(text, _ANY_NOUN)
    # In a list, each member may have its own sign for degrees or percent.
    text = re.sub(r"(?<=[0-9}]) ?degree\b", "", text)
    is_list = ", " in text  # 1, 200 is not 1,200
    return Reading(text, None if is_list else _number(Reading(text).compact), unit | bare_unit)


def _rewrite(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _split_unit(text: str, pattern: re.Pattern[str]) -> tuple[str, frozenset[str]]:
    match = pattern.search(text)
    if not match or not re.search(r"[0-9]|\\pi", text[: match.start()]) or _CHANGES_THE_VALUE.search(match[0]):
        return text, frozenset()
    words = re.findall(r"[^\W\d]+", re.sub(r"\\[a-z]+|\.", "", match[0]).casefold())
    names = {_UNIT_NAMES.get(word) or _UNIT_NAMES.get(stem := word.removesuffix("s"), stem) for word in words}
    return text[: match.start()], frozenset(names - {"square", "sq", "cubic", "per", "unit"})


def _number(text: str) -> Fraction | None:
    if mixed := _MIXED.fullmatch(text):
        part = _number(mixed[3] or mixed[4])
        return None if part is None else (int(mixed[2]) + part) * (-1 if mixed[1] else 1)
    match = _QUOTIENT.fullmatch(text.replace(" ", "") if _SPACED.fullmatch(text) else text)
    if match is None:
        return None
    top, bottom = (Fraction(part.replace(",", "")) for part in (match[2] or match[4], match[3] or match[5] or "1"))
    if bottom == 0:
        return None
    return -top / bottom if match[1] == "-" else top / bottom
