"""Finding the final answer in a text. Each search takes linear time, and looks closely only at a short stretch."""

import re
from collections import deque

from tailrace.rewards.notation import DECIMAL, LONGEST, plain

_NEARBY = 2 * LONGEST  # characters; a number that this cuts in two is still too long to be read as one

# "12:30", "1 1/2" and "2^99" are taken whole, so that a part never passes for the answer. In "3-4" the dash is no sign.
_OPERAND = rf"(?:\{{-?{DECIMAL}\}}|-?{DECIMAL})"
_NUMBER = (
    rf"(?:(?<![\w)])-)?(?:(?:[0-9]{{1,9}} ?)?\\frac\{{-?{DECIMAL}\}}\{{{DECIMAL}\}}|[0-9]{{1,9}} [0-9]{{1,2}}/[0-9]+"
    rf"|{DECIMAL}(?: ?(?:\\times|\\cdot|\N{{MULTIPLICATION SIGN}}) ?10(?=\^))?(?:[/:^]{_OPERAND})*)"
)
# The digits of cm^2 and x_1 are matched too, so that they are passed over.
_NUMBER_OR_SCRIPT = re.compile(rf"(?=[-.0-9\\^_])(?:(?<=[a-zA-Z}}])[_^]\{{?[0-9]+|({_NUMBER}))")
_HASHED_NUMBER = re.compile(rf"\s*(?:\\(?:boxed|text|textbf|mathbf)\{{)?({_NUMBER})([^\n]*)")
# Each starts with a plain letter, which is several times faster to search for than one in any case.
_ANSWER_COLON = re.compile(r"[Aa](?i:nswer[\s*]*:)")
_ANSWER_IS = re.compile(r"[Aa](?i:nswer is\b:?)")
_STATEMENT = re.compile(r"[Aa](?i:nswer(?:[\s*]*:|(?<=final answer)(?: is\b:?|[*]* *\n)))")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;}]|\\[][() ,;]|\\q?quad|\\text\{|and|or|[a-zA-Z](?:_\{?\w\}?)? ?=)*")
# A closing dollar before a digit is money, as in "$5 and $6".
_FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$((?:\\\$|[^$\n])+)(?<!\\)\$(?![0-9])", flags=re.DOTALL
)


def last_number(text: str) -> str | None:
    r"""The last number, with the root or the fraction that it is part of: `3\sqrt{2}` is not 2."""
    digit = re.search("[0-9]", text[::-1])
    if digit is None:
        return None
    end = len(text) - digit.start()
    text = plain(text[max(0, end - _NEARBY) : end + 40])
    found = [match for match in _NUMBER_OR_SCRIPT.finditer(text) if match[1]]
    if not found:
        return None
    before, after = text[: found[-1].start()], text[found[-1].end() :]
    word = re.split(r"[\s=]", before[-100:])[-1] + found[-1][1] + re.split(r"(?! \\pi)\s", after, maxsplit=1)[0]
    return word.rstrip(",;") if re.search(r"\\sqrt|\\pi|\\frac|sqrt\(|\^\{|[√π]", word) else found[-1][1]


def hashed_number(text: str) -> str | None:
    """The number in the last `#### number` that is not a Markdown heading, such as `#### 2. Sell the eggs`."""
    end = len(text)
    for _ in range(100):  # no response has more headings than this after its answer
        start = text.rfind("####", 0, end)
        if start < 0:
            break
        line = plain(text[start + 4 : start + 4 + _NEARBY].lstrip().partition("\n")[0])
        if (match := _HASHED_NUMBER.match(line)) and not _is_heading(text, start, match[2]):
            return match[1]
        end = start
    return None


def _is_heading(text: str, start: int, after_number: str) -> bool:
    if text[max(0, start - 8) : start].rpartition("\n")[2].strip(" #"):
        return False
    if re.match(r"\\?[.):\N{EN DASH}\N{EM DASH}]\s*[^\W\d]|[.):] +\S| [-\N{EN DASH}] [A-Z]", after_number):
        return True
    has_body = "\n" in text[start + 4 : start + _NEARBY].strip()
    return has_body and bool(re.match(r"(?:st|nd|rd|th)? [A-Z]|(?:\.[0-9]+)+ ", after_number))


def hashed_line(text: str) -> str | None:
    """The rest of the line after the last `####`."""
    _, hashes, rest = text.rpartition("####")
    return rest.strip().partition("\n")[0] if hashes else None


def answer_line(text: str) -> str | None:
    """What follows the last `Answer:`: a box if there is one, else the rest of the line."""
    return _after_last(_ANSWER_COLON, text)


def stated_answer(text: str) -> str | None:
    """An answer that is marked in words or by tags: `<answer>`, `Answer:`, `the final answer is`."""
    if "answer" not in text.lower():
        return None
    _, opening, rest = text.rpartition("<answer>")
    if opening and "</answer>" in rest:
        return rest.partition("</answer>")[0].strip()
    # "The answer is" also introduces guesses, so it counts only in the last line.
    last_line = text.rstrip().rpartition("\n")[2].partition("I hope ")[0]
    return _after_last(_STATEMENT, text) or _after_last(_ANSWER_IS, last_line)


def _after_last(mark: re.Pattern[str], text: str) -> str | None:
    found = deque(mark.finditer(text), maxlen=1)
    if not found:
        return None
    rest = text[found[0].end() :]
    if box := last_box(rest):
        return box
    rest = rest[:_NEARBY].lstrip("* \n").strip()
    if rest.startswith(("$$", "\\[")) and (display := _FORMULA.match(rest)):
        return display[0]
    return rest.partition("\n")[0].partition(" I hope ")[0]


def without_prose(answer: str) -> str:
    """Of `it is $73$.`, the formula. `not $73$` and `$73$ or 74` stay whole."""
    formulas = list(_FORMULA.finditer(answer[:_NEARBY]))
    if len(formulas) != 1 or re.search(r"\b(?:or|not)\b", answer.replace(formulas[0][0], " ")):
        return answer
    return _content(formulas[0])


def last_formula(text: str) -> str | None:
    """The content of the last formula between dollars or LaTeX's brackets."""
    formulas = list(_FORMULA.finditer(text[-_NEARBY:]))
    return _content(formulas[-1]) if formulas else None


def _content(formula: re.Match[str]) -> str:
    return formula[formula.lastindex or 0].strip()


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{}`, or None if that is never closed."""
    start = _last_box_start(text, len(text))
    return _box_at(text, start)[0] if start >= 0 else None


def last_boxes(text: str) -> str | None:
    r"""The contents of the last run of boxes as one list: `\boxed{1} and \boxed{2}` gives `1, 2`."""
    contents: list[str] = []
    following = len(text)
    while len(contents) < 100 and (start := _last_box_start(text, following)) >= 0:
        content, end = _box_at(text, start)
        if content is None or (contents and not _BETWEEN_BOXES.fullmatch(text[end:following][:_NEARBY])):
            break
        contents.insert(0, content)
        following = start
    return ", ".join(dict.fromkeys(contents)) or None


def _last_box_start(text: str, end: int) -> int:
    start = text.rfind("\\boxed", 0, end)
    return max(start, text.rfind("\\fbox", max(start, 0), end))


def _box_at(text: str, start: int) -> tuple[str | None, int]:
    """The content of the box that begins at `start`, and where it ends."""
    command = _BOX.match(text, start)
    assert command is not None
    rest = text[command.end() : command.end() + _NEARBY]
    if not rest.startswith("{"):  # TeX also allows $\boxed 5$
        content = re.split(r"[\s$]", rest, maxsplit=1)[0]
        return content, command.end() + len(content)
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[1 : token.start()], command.end() + token.end()
    # A box that is too long to read is still the final answer, and a number inside it must not stand in for it.
    return rest if len(rest) == _NEARBY else None, len(text)
