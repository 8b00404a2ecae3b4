"""Stop strings: finding them in the text that sampled tokens spell, one token at a time."""

from collections.abc import Callable
from dataclasses import dataclass

Decode = Callable[[list[int]], str]

_INCOMPLETE = "\ufffd"  # what a decoder writes for a character of which some bytes are still to come
_CONTEXT_TOKENS = 4  # enough to hold the bytes of any one character
_WINDOW_TOKENS = 16


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    decode: Decode

    def scanner(self, context: list[int]) -> "Scanner":
        """Return a scanner for what is sampled after these tokens. No part of their own text counts."""
        return Scanner(self, context)

    def find(self, text: str) -> tuple[int, int] | None:
        """Return the start and end of the stop string that is complete first, and of the longest such one."""
        places = [(start + len(string), start) for string in self.strings if (start := text.find(string)) >= 0]
        if not places:
            return None
        end, start = min(places)
        return start, end


class Scanner:
    """It decodes only a short window of the latest tokens, so a token costs the same however many came before it.

    A token cannot be decoded alone: it may hold part of a character, and SentencePiece drops a leading space.
    """

    def __init__(self, stops: StopStrings, context: list[int]) -> None:
        self._strings, self._decode = stops.strings, stops.decode
        self._longest = max(map(len, stops.strings))
        self._recent = ""  # the end of the text so far, in which a stop string may have begun
        self._window: list[int] = []
        self._text = ""  # what the window spells
        self._read = 0  # how many of those characters have been looked at
        self._restart(context)

    def stops_at(self, token: int) -> bool:
        """Take the next token, and return whether it completes a stop string."""
        text = self._decode([*self._window, token])
        if text == self._text and not self._decode([token]):
            return False  # it spells nothing, and would only push the context out of the window
        self._window.append(token)
        self._text = text
        whole = text.rstrip(_INCOMPLETE)
        self._recent = self._recent[-self._longest :] + whole[self._read :]
        self._read = max(self._read, len(whole))
        if len(self._window) >= (_WINDOW_TOKENS if whole == text else 2 * _WINDOW_TOKENS):
            self._restart(self._window)
        return any(string in self._recent for string in self._strings)

    def _restart(self, tokens: list[int]) -> None:
        """Keep the last few tokens, from the start of a character if one is near.

        SentencePiece would spoil a whole run of bytes that began inside a character.
        """
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):
            self._window = tokens[-count:]
            self._text = self._decode(self._window)
            if not self._text.startswith(_INCOMPLETE):
                break
        self._read = len(self._text.rstrip(_INCOMPLETE))
