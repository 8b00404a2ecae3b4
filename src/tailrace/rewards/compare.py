"""Whether an answer says what the ground truth says: by exact value, then as text, and only then by algebra."""

import re
from collections.abc import Iterable
from fractions import Fraction

from tailrace.rewards import algebra
from tailrace.rewards.notation import LONGEST, Reading, read

_EQUALS = re.compile(r"(?<![<>!])=")
_CHOICE = re.compile(r"\(([A-J])\)[:.]? ?(.*)|([A-J])[).](?: (.*))?")
# Algebra would take a date for a difference, a time for a ratio, and a word for the product of its letters.
_DATE_OR_TIME = re.compile(r"[0-9]+(?:[-\N{EN DASH}][0-9]+)+|[0-9]+([/.:])[0-9]+(?:\1[0-9]+)+|[0-9]{1,2}:[0-5][0-9]")
# Its parser drops a numeral's base, a prime, and the dots of a list that goes on.
_DROPPED = re.compile(r"[0-9]_|'|\\[lc]?dots")
_WORD = re.compile(r"(?<![\\a-zA-Z])(?![a-zA-Z]?matrix|array|cases|infinity|arc(?:sin|cos|tan))[a-zA-Z]{4}")


def any_same(pairs: Iterable[tuple[str | None, str]]) -> bool:
    """Whether any (answer, ground truth) agree. Those that need algebra share one time limit."""
    undecided = []
    for answer_text, truth_text in pairs:
        if not answer_text:
            continue
        truth = read(truth_text)
        answer, truth = _comparable(read(answer_text, any_noun=truth.number is not None), truth)
        verdict = _same_at_sight(answer, truth)
        if verdict:
            return True
        if verdict is None:
            undecided.append((answer.latex, truth.latex))
    return bool(undecided) and algebra.any_equal(undecided)


def _comparable(answer: Reading, truth: Reading) -> tuple[Reading, Reading]:
    """Drop what only one side has: the letter of a choice, or the `x =` before a value."""
    if (answer.number is not None and truth.number is not None) or len(answer.latex) > LONGEST:
        return answer, truth
    if letter := re.fullmatch(r"\(?([A-J])\)?", truth.latex):
        truth = Reading(letter[1])
    if (choice := _CHOICE.fullmatch(answer.latex)) and not _CHOICE.fullmatch(truth.latex):
        rest = choice[2] or choice[4] or ""
        if not re.search(r"\b[A-J]\b", rest):
            answer = Reading(choice[1] or choice[3]) if letter else _with_unit(rest, answer)
    answer_sides, truth_sides = _sides(answer.latex), _sides(truth.latex)
    if answer_sides and not _EQUALS.search(truth.latex):
        answer = _with_unit(answer_sides[1] if _is_quantity(answer_sides[0]) else "", answer)
    elif truth_sides and not _EQUALS.search(answer.latex):
        truth = _with_unit(truth_sides[1] if _is_name(truth_sides[0]) else "", truth)
    return answer, truth


def _with_unit(part: str, whole: Reading) -> Reading:
    reading = read(part.strip())
    return Reading(reading.latex, reading.number, whole.unit)


def _sides(latex: str) -> tuple[str, str] | None:
    """The ends of an equation, or of a chain of them. Several equations, as in `x=4, x=5`, have none."""
    first, *rest = _EQUALS.split(latex)
    if not rest or any(re.search(r"[,;]|or|and", middle) for middle in rest[:-1]):
        return None
    return first.strip(), rest[-1]


def _outermost(latex: str) -> str:
    return re.sub(r"_\{[^{}]*\}|(?<=[a-zA-Z])\([^()]*\)", "", latex)


def _is_name(latex: str) -> bool:
    """`x`, `a_1`, `f(x)`, `AB` and `(p, q)` name a value. With `x + y` or `xy`, the equation itself is the answer."""
    return bool(latex) and not re.search(r"[-+^0-9]|^[a-z] ?[a-z]$", _outermost(latex))


def _is_quantity(latex: str) -> bool:
    """`x`, `a^2 + b^2` and `3 + 4` may be what was asked for. With `2x + 1`, the equation is not solved yet."""
    rest = re.sub(r"\^\{[^{}]*\}|\\[a-zA-Z]+", "", _outermost(latex))
    return not (re.search("[0-9]", rest) and re.search("[a-zA-Z]", rest))


def _same_at_sight(answer: Reading, truth: Reading) -> bool | None:
    """Return None where only algebra can tell."""
    if not (answer.latex and truth.latex) or not (answer.unit <= truth.unit or truth.unit <= answer.unit):
        return False
    if answer.number is not None and truth.number is not None:
        return answer.number == truth.number or _share(answer) == _share(truth)
    if max(len(answer.latex), len(truth.latex)) > LONGEST:
        return answer.latex == truth.latex
    if answer.compact == truth.compact:
        return True
    if _is_text(answer, truth):
        return len(truth.compact) > 1 and answer.compact.casefold() == truth.compact.casefold()
    return None


def _share(reading: Reading) -> Fraction | None:
    return reading.number / 100 if reading.number and "pct" in reading.unit else reading.number


def _is_text(answer: Reading, truth: Reading) -> bool:
    if _DATE_OR_TIME.fullmatch(truth.compact):
        return True
    if _DROPPED.search(answer.compact) or _DROPPED.search(truth.compact):
        return True
    if truth.compact.isalpha():
        return answer.compact.isalpha() or len(truth.compact) > 2 or bool(_WORD.search(answer.latex))
    return answer.compact.isalpha() or bool(_WORD.search(answer.latex) or _WORD.search(truth.latex))
