"""Reading the judge's reply. Only its very end counts, so that nothing which it quotes on the way is the verdict."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any

_NUMBER = r"-?[0-9]{1,9}(?:\.[0-9]+)?"
_SCORE_LINE = re.compile(rf"(?i)(?:final )?(?:score|rating): *({_NUMBER})(?: */ *({_NUMBER}))?\.?")
_THOUGHTS = re.compile(r"<think>.*</think>|\[THINK\].*\[/THINK\]", re.DOTALL)
_ESCAPE = re.compile(r'(\\["\\/n]|\\u[0-9a-fA-F]{4})|\\')
_MOST_OBJECTS = 200


class Unreadable(ValueError):
    """The reply has no verdict."""


class Copied(Unreadable):
    """What stands in the verdict's place was written by the model that is being judged."""


def read_score(reply: str, max_score: float, judged: Collection[str]) -> tuple[float, str]:
    """Return the score, from 0 to 1, and the reason. `judged` is the text that the judge was shown as responses."""
    said = _said(reply)
    before, _, last_line = said.replace("*", "").rpartition("\n")
    if verdict := _final_object(said, judged):
        score, reason = verdict.get("score"), _reason(verdict)
    elif line := _SCORE_LINE.fullmatch(last_line.strip()):
        _check_own_line(line[0], judged)
        if line[2] and float(line[2]) != max_score:
            raise Unreadable(f"it scores out of {line[2]}, and reward.judge.max_score is {max_score:g}")
        score, reason = line[1], before.strip()
    elif any(said == text.strip() for text in judged):
        raise Unreadable("it only repeats the response")
    else:
        score, reason = said, ""
    if isinstance(score, bool) or not re.fullmatch(_NUMBER, str(score)):
        raise Unreadable("it does not end with a score")
    if not 0 <= float(str(score)) <= max_score:
        raise Unreadable(f"its score is not between 0 and reward.judge.max_score ({max_score:g})")
    return float(str(score)) / max_score, reason


def read_ranking(reply: str, count: int, judged: Collection[str]) -> tuple[list[int], str]:
    """Return each response's place, with 0 for the best, and the reason."""
    verdict = _final_object(_said(reply), judged)
    if not isinstance(ranking := verdict.get("ranking"), list):
        raise Unreadable("it does not end with a ranking")
    ties = [entry if isinstance(entry, list) else [entry] for entry in ranking]
    entries = [(str(number), place) for place, tie in enumerate(ties) for number in tie]
    numbers, places = [str(number) for number in range(1, count + 1)], dict(entries)
    if len(entries) != count or places.keys() != set(numbers):
        raise Unreadable(f"its ranking does not have each of the {count} responses once")
    return [places[number] for number in numbers], _reason(verdict)


def _said(reply: str) -> str:
    """Only thoughts at the very start are the judge's own. If they never close, it was cut off before its verdict."""
    said = reply.strip()
    if thoughts := _THOUGHTS.match(said):
        said = said[thoughts.end() :]
    elif said.startswith(("<think>", "[THINK]")):
        return ""
    return said.removesuffix("```").strip()


def _final_object(said: str, judged: Collection[str]) -> dict[str, Any]:
    """Return the largest JSON object that the text ends with, or an empty one."""
    starts = [found.start() for found in re.finditer(r'\{\s*"', said)] if said.endswith("}") else []
    for start in starts[:1] + starts[1:][-_MOST_OBJECTS:]:
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            verdict = _loads(said[start:])
            _check_own(said[start:], judged)
            return verdict
    return {}


def _loads(text: str) -> dict[str, Any]:
    """A judge that writes LaTeX seldom doubles its backslashes."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)
    try:
        return dict(decoder.decode(text))
    except json.JSONDecodeError:
        return dict(decoder.decode(_ESCAPE.sub(lambda found: found[1] or "\\\\", text)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A quotation whose marks the judge did not escape could add a second score."""
    if len(dict(pairs)) < len(pairs):
        raise Unreadable("it gives a key twice")
    return dict(pairs)


def _check_own(verdict: str, judged: Collection[str]) -> None:
    if any(_bare(verdict) in _bare(text) for text in judged):
        raise Copied("its verdict is a copy of one in the response")


def _check_own_line(line: str, judged: Collection[str]) -> None:
    """`Score: 9` is no copy of `score: 95` or of `score: 9.5`."""
    spaced = r"[\s*\\]*".join(map(re.escape, _bare(line).removesuffix(".")))
    if any(re.search(rf"{spaced}(?![0-9]|\.0*[1-9])", text.casefold()) for text in judged):
        raise Copied("its verdict is a copy of one in the response")


def _bare(text: str) -> str:
    return re.sub(r"[\s*\\]", "", text).casefold()


def _reason(verdict: dict[str, Any]) -> str:
    return str(verdict.get("reason") or "")
