"""How the model's turns are written in tokens: where one ends, what it says, and what stands before the next."""

from collections.abc import Collection, Sequence
from typing import Any

from tailrace.data.decoder import Decoder
from tailrace.data.layout import Message
from tailrace.data.template import Template
from tailrace.engine.stops import StopStrings


class Chat:
    """A turn ends at a stop token, at one of the user's stop strings, or where it spells the template's end of turn.

    Its tokens stay as they were sampled. Its text ends with a user's stop string, and before the template's.
    """

    def __init__(
        self, tokenizer: Any, template: Template, stop_tokens: Collection[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.template = template
        self.stop_tokens = stop_tokens
        self.decode = Decoder(tokenizer, stop_tokens)
        self._tokenizer = tokenizer
        self._end_of_turn = template.spelled_end_of_turn
        strings = (*stop_strings, self._end_of_turn) if self._end_of_turn else tuple(stop_strings)
        self.stop_strings = StopStrings(strings, self.decode) if strings else None

    def surplus(self, turn: list[int]) -> str:
        """Return the end of a turn's decoded tokens that is no part of its text. Any thread may call it."""
        if self.stop_strings is None or turn[-1] in self.stop_tokens:
            return ""
        text = self.decode(turn)
        if (place := self.stop_strings.find(text)) is None:
            return ""
        start, end = place
        return text[start:] if text[start:end] == self._end_of_turn else text[end:]

    def text_of(self, turn: list[int]) -> str:
        return self.decode(turn).removesuffix(self.surplus(turn))

    def reply(self, turn: list[int], messages: list[Message]) -> list[int]:
        """Return the tokens between this turn and the next. They close the turn, if the model has not done so."""
        if turn[-1] in self.stop_tokens:
            return self.template.reply(messages, self.stop_tokens)
        return self.template.reply(messages, (), written=self.surplus(turn))

    def fitted(self, text: str, max_tokens: int) -> str:
        """Make text from outside harmless, and cut out its middle if it is too long."""
        text = self.template.harmless(text)
        if len(tokens := self.template.encode(text)) <= max_tokens:
            return text
        head, tail = tokens[: (max_tokens + 1) // 2], tokens[len(tokens) - max_tokens // 2 :]
        return f"{self._tokenizer.decode(head)} [...] {self._tokenizer.decode(tail)}"
