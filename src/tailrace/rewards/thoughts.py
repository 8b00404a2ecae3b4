"""Telling a reasoning model's thoughts from what it says."""

from contextvars import ContextVar

_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]"}

never_left_thoughts = ContextVar("never_left_thoughts", default=False)
"""Set while the user's function scores such a response, since any text that it derives has lost `StartsInThoughts`."""


class StartsInThoughts(str):
    """A response whose prompt had already opened the thoughts. Only the built-in scorers tell it from plain text."""

    __slots__ = ()


def opens_thoughts(prompt: str, prefill: str = "") -> bool:
    """Whether the response to a rendered prompt starts inside thoughts. The last few tokens of `prompt` are enough.

    `prefill` is the start of the assistant's message, if the prompt has one. A tag elsewhere is only an instruction.
    """
    return prompt.rstrip().endswith(tuple(_TAGS)) or _has_opening(prefill[_end_of_thoughts(prefill) :])


def after_thoughts(response: str) -> str:
    """Return what follows the last thoughts, which is nothing if they were never finished."""
    if type(response) is str and "<" not in response and "[" not in response:
        return response
    end = _end_of_thoughts(response)
    said = response[end:]
    if _has_opening(said) or (end == 0 and isinstance(response, StartsInThoughts)):
        return ""
    return said


def closes_thoughts(response: str) -> bool:
    return _end_of_thoughts(response) > 0


def _end_of_thoughts(text: str) -> int:
    return max((text.rfind(tag) + len(tag) for tag in _TAGS.values() if tag in text), default=0)


def _has_opening(text: str) -> bool:
    return any(tag in text for tag in _TAGS)
